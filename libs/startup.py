"""Importing this prints a first line at once, so that a script is not silent for the seconds that torch takes to load.

A script imports it before anything else. Of several ranks, and of a process and its children, only one prints.
"""

import os
import sys

from libs.arguments import HELP_FLAGS

_PRINTED = "LADLE_STARTED"

if "torch" not in sys.modules and not HELP_FLAGS & set(sys.argv):
    if _PRINTED not in os.environ and os.environ.get("RANK", "0") == "0":
        print("Loading PyTorch...", file=sys.stderr, flush=True)
    os.environ[_PRINTED] = "1"
