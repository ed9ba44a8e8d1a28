"""The error that means "the user can fix this"."""


class UserError(Exception):
    """A fault in the user's flags, data or files.

    Scripts print its message once, without a traceback, and exit with status 2. So the message says what is
    wrong, where, and what to do about it.
    """
