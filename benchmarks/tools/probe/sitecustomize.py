"""Measures a tool from inside, in the same way with and without memfit, of which it knows nothing.

It appends a line of JSON to PROBE_FOLDER/log for each step, update and prediction.
"""

import gc
import json
import os
import re
import time
from pathlib import Path

import torch
from torch import nn
from torch.optim import optimizer as optimizers

_FOLDER, _MODE = Path(os.environ["PROBE_FOLDER"]), os.environ["PROBE_MODE"]
_call, _backward = nn.Module.__call__, torch.Tensor.backward


def _status(key):
    return 1024 * int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _held_bytes():
    """Count the weights, gradients and optimiser state of the whole process, each once."""
    tensors = []
    for each in gc.get_objects():
        if issubclass(type(each), nn.Parameter):
            tensors += [each, each.grad]
        elif issubclass(type(each), optimizers.Optimizer):
            tensors += [value for state in each.state.values() for value in state.values()]
    real = (t for t in tensors if isinstance(t, torch.Tensor) and t.is_cpu)
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in real}.values())


class _Window:
    """Its peak is what was held when it opened, and the growth of the process since then."""

    def __init__(self):
        if _MODE == "memory":
            gc.collect()
            self._zero = -_held_bytes() + _status("VmRSS")
            Path("/proc/self/clear_refs").write_text("5")
        self._start = time.perf_counter()

    def close(self, kind, **more):
        more["seconds"] = time.perf_counter() - self._start
        more["peak"] = _status("VmHWM") - self._zero if _MODE == "memory" else None
        with (_FOLDER / "log").open("a") as log:
            print(json.dumps({"kind": kind, **more}), file=log)


class _Probe:
    depth, window, model = 0, None, None

    def call(self, module, *args, **kwargs):
        if self.depth or next(module.parameters(), None) is None:
            return _call(module, *args, **kwargs)
        self.depth += 1
        try:
            if not torch.is_grad_enabled():
                window, output = _Window(), _call(module, *args, **kwargs)
                window.close("prediction")
                return output
            if module is not self.model:
                self.model = module
                self._before_its_first_step()
            self.window = _Window()
            return _call(module, *args, **kwargs)
        finally:
            self.depth -= 1

    def backward(self, loss, *args, **kwargs):
        window, self.window = self.window, None
        _backward(loss, *args, **kwargs)
        if window:
            window.close("step", loss=loss.item())

    def before_update(self, optimizer, *args):
        self.update = _Window()

    def after_update(self, optimizer, *args):
        if not self.depth:
            self.update.close("update")
            self._save("last")

    def _before_its_first_step(self):
        if _MODE == "rounded":  # Each weight moves by about one unit in its last place.
            generator = torch.Generator().manual_seed(0)
            for weight in filter(lambda weight: weight.requires_grad, self.model.parameters()):
                weight.data.mul_(1 + 1e-7 * torch.randn(weight.shape, generator=generator))
        self._save("first")

    def _save(self, name):
        if _MODE != "time":
            weights = [weight.detach().flatten() for weight in self.model.parameters()]
            torch.cat(weights).numpy().tofile(_FOLDER / name)


_probe = _Probe()
nn.Module.__call__ = lambda module, /, *args, **kwargs: _probe.call(module, *args, **kwargs)
torch.Tensor.backward = lambda loss, *args, **kwargs: _probe.backward(loss, *args, **kwargs)
optimizers.register_optimizer_step_pre_hook(_probe.before_update)
optimizers.register_optimizer_step_post_hook(_probe.after_update)
