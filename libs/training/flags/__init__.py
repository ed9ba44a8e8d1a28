"""A script's settings: the command line, YAML files, `--help` and the entry point."""
