"""The `ladle` command: list, run, chat, export, new, doctor and report."""

from libs.cli.commands import main

__all__ = ["main"]
