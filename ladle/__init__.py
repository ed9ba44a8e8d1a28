"""Ladle's front door: the Python functions, the `ladle` command and its reports."""
