"""`python -m tokenmill` is the same as the `tokenmill` command."""

import os
import sys
from contextlib import suppress

with suppress(OSError):
    if sys.path[0] == os.getcwd():  # In a corpus of code, its `json.py` would be run in place of Python's.
        del sys.path[0]

from tokenmill.cli import main

main()
