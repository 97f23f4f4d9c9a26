"""Every Python that the command starts loads this file, and torch's import then loads memfit.

That Python may be too old for the rest of memfit, so this file keeps to what Python 3.6 has.
"""

import os
import sys

TYPE_CHECKING = False  # Importing `typing` would slow every start.
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType

_OLDEST_PYTHON, _OLDEST_TORCH = (3, 11), (2, 6)
_HERE = os.path.dirname(os.path.abspath(__file__))
_SETTINGS = {key: os.environ.get("MEMFIT_RUN_" + key) for key in ("EVENTS", "BUDGET", "OFFLOAD")}


def _append(line: str) -> None:
    """One write appends it, so the lines of several processes do not mix."""
    try:
        file = os.open(_SETTINGS["EVENTS"] or "", os.O_WRONLY | os.O_APPEND)
        try:
            os.write(file, (line + "\n").encode("ascii"))
        finally:
            os.close(file)
    except OSError:  # The launcher has gone, or the disk is full. Training goes on.
        pass


def _send(event: str, **details: object) -> None:
    import json

    _append(json.dumps(dict(details, event=event)))


def _torch_is_loaded(torch: "ModuleType") -> None:
    python, version = sys.version_info[:2], str(getattr(torch, "__version__", "0.0"))
    if python < _OLDEST_PYTHON:
        _too_old("Python", sys.version.split()[0], _OLDEST_PYTHON)
    elif tuple(map(int, version.split(".")[:2])) < _OLDEST_TORCH:
        _too_old("torch", version, _OLDEST_TORCH)
    else:
        from memfit.run.process import Process

        Process(_SETTINGS["BUDGET"] or "auto", bool(_SETTINGS["OFFLOAD"]), _send).take_over()
        _send("torch")


def _too_old(name: str, version: str, oldest: "tuple[int, int]") -> None:
    needed = ".".join(map(str, oldest))
    _send("too old", name=name, version=version, needed=needed, program=sys.executable)


class _Finder:
    """Finds memfit without putting its neighbours on the path, and hears of torch's import."""

    def find_spec(self, name: str, path: None = None, target: None = None) -> "ModuleSpec | None":
        if name == "memfit":
            from importlib.machinery import PathFinder

            return PathFinder.find_spec(name, [os.path.abspath(os.path.join(_HERE, *[".."] * 3))])
        if name != "torch":
            return None
        others = (f for f in sys.meta_path if hasattr(f, "find_spec") and id(f) != id(self))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec and spec.loader:
            load = spec.loader.exec_module

            def exec_module(module: "ModuleType") -> None:
                load(module)
                if module.__name__ == "torch":
                    _torch_is_loaded(module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def _load_the_users_own() -> None:
    """This file hides any other `sitecustomize`, which must still run."""
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    if _SETTINGS["EVENTS"]:
        _append('{"event": "python"}')
        sys.meta_path.insert(0, _Finder())  # type: ignore[arg-type]
        if "torch" in sys.modules:
            _torch_is_loaded(sys.modules["torch"])
    _load_the_users_own()
