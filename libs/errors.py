"""`UserError`, for problems that the user can fix, and how errors and users' text are shown in a terminal."""

import os
import re
import sys
import traceback
from pathlib import Path

__all__ = ["UserError", "check_format_version", "printable"]

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # All but the tab and the newline.


class UserError(Exception):
    """A problem in the user's flags, data or files.

    A script prints only the message, once, and exits with status 2. So the message must say what is wrong, where, and
    what to do about it. To see the traceback as well, set the environment variable LADLE_TRACEBACK=1.
    """


def check_format_version(found: object, known: int, file: Path) -> None:
    """Raise a `UserError` if a newer version of Ladle wrote `file`, so that it is never misread."""
    if not str(found).isdecimal():
        raise UserError(f"{file}: has no format version. It is damaged, or Ladle did not write it.")
    if int(str(found)) > known:
        raise UserError(f"{file}: has format version {found}, and this Ladle reads up to {known}. Upgrade Ladle.")


def printable(text: str) -> str:
    r"""`text` with its control characters spelled out: ESC becomes the four characters `\x1b`. Tabs and newlines stay.

    Use it when you print text from a data file or a model. A terminal would treat the raw characters as commands.
    """
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


def first_line(error: Exception) -> str:
    """The start of another library's error message, which may run to pages."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def explain(error: BaseException) -> tuple[str, int] | None:
    """The message and the exit status for an error that needs no traceback."""
    if isinstance(error, KeyboardInterrupt):
        return "interrupted", 130
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return f"error: {error.filename or 'a file'}: {error.strerror}.", 2
    return (f"error: {error}", 2) if isinstance(error, UserError) else None


def error_report(message: str) -> str:
    """What to print for the exception being handled: `message`, after the traceback if LADLE_TRACEBACK is set."""
    error = sys.exception()
    if error is None or os.environ.get("LADLE_TRACEBACK", "").lower() in ("", "0", "false"):
        return printable(message)
    # `raise ... from None` hides the original exception, which is often the one that the user is looking for.
    cause: BaseException | None = error
    while cause is not None:
        cause.__suppress_context__ = False
        cause = cause.__context__
    return printable("".join(traceback.format_exception(error)) + message)
