"""The error that means "the user can fix this"."""

from pathlib import Path

__all__ = ["UserError", "check_format_version"]


class UserError(Exception):
    """A fault in the user's flags, data or files.

    Scripts print its message once, without a traceback, and exit with status 2. So the message says what is
    wrong, where, and what to do about it.
    """


def check_format_version(found: object, known: int, file: Path) -> None:
    """Refuses a stored file that a later Ladle wrote, before any of it is misread."""
    if not str(found).isdecimal():
        raise UserError(f"{file}: has no format version. It is damaged, or Ladle did not write it.")
    if int(str(found)) > known:
        raise UserError(f"{file}: has format version {found}, and this Ladle reads up to {known}. Upgrade Ladle.")
