"""Talk to a model in the terminal. This is the same as `ladle chat`.

Type a message and press Enter. An empty line starts a new conversation, and Ctrl-D exits.
"""

from libs.finetuning import TalkFlags, run_chat
from libs.training import main


def chat(flags: TalkFlags) -> None:
    run_chat(flags)


if __name__ == "__main__":
    main(chat, TalkFlags)
