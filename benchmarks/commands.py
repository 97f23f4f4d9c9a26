"""Runs memfit's commands as a user does."""

import subprocess
import sys


def memfit(*arguments: object) -> None:
    """It prints nothing unless it fails."""
    command = [sys.executable, "-m", "memfit", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
