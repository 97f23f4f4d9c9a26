"""Starts `python -m memfit COMMAND [conf=RECIPE] key=value ...`"""

import gc
import os
import sys
from collections.abc import Callable, Sequence

_HELP = {"-h", "--help"}


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        return _run(*(sys.argv[1:] if arguments is None else arguments) or ["--help"])
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # Whoever was reading, such as `head`, has had enough.
        return 0
    finally:
        _flush()


def _run(command: str, *rest: str) -> int:
    """Each branch loads only what it needs."""
    if command == "run":
        from memfit.run import launcher

        return launcher.main(rest)

    from memfit.cli.usage import COMMANDS, usage, usage_of

    if command in _HELP:
        print(usage())
        return 0
    if command not in COMMANDS:
        print(f"Error: {command!r} is not a command.\n\n{usage()}", file=sys.stderr)
        return 2
    if _HELP & set(rest):
        print(usage_of(command))
        return 0

    return _launcher()(command, rest)


def _launcher() -> Callable[[str, Sequence[str]], int]:
    """Load torch and keep the collector off its modules, which it would search for a second.

    Triton loads later and stays unfrozen, or it would report leaks.
    """
    is_a_fresh_process = "torch" not in sys.modules
    gc.disable()
    from memfit.cli.launch import launch

    if is_a_fresh_process:  # Else the caller's own garbage would be kept for ever.
        gc.freeze()
    gc.enable()
    return launch


def _flush() -> None:
    """Python would complain of a closed pipe when it flushes at its exit."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
