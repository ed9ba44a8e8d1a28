from ladle.commands import main

main()
