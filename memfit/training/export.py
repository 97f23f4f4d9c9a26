"""Writes a trained model in the forms that other programs load."""

import json
import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from memfit.autoscale.state.batch import tensors_in
from memfit.data.geometry import shown
from memfit.data.preprocessing import Preprocessing
from memfit.errors import UserError
from memfit.files import OUTPUT_FORMAT, replacing
from memfit.importing import import_extra
from memfit.task.base import Model

SUFFIXES = (".onnx", ".safetensors")
RUN_KEY = "memfit_run"
"""Under this key, a safetensors file has what `memfit.load` needs beside the weights."""
_LARGEST_ERROR = 1e-3
_APPLIED = "mean", "std", "bgr", "normalisation"
"""An ONNX model applies these itself. If it listed them, its users might do so again."""


def _metadata(model: Model) -> dict[str, str]:
    exportable = model.task.exportable(model)
    preprocessing = exportable.preprocessing
    items = exportable.notes | {
        "class_names": model.metadata.class_names,
        "memfit_format": OUTPUT_FORMAT,
        "stride": model.workload.stride,
        "channels": preprocessing.chosen,
        "window": preprocessing.window,
        "mean": preprocessing.mean,
        "std": preprocessing.std,
        "bgr": preprocessing.bgr,
        "normalisation": model.metadata.normalisation,
    }
    return {key: json.dumps(value) for key, value in items.items()}


def _write_safetensors(path: Path, model: Model) -> str:
    library = import_extra("safetensors.torch", "export", "Exporting weights")
    state = model.workload.network.state_dict()
    tensors = {key: t.clone(memory_format=torch.contiguous_format) for key, t in state.items()}
    recipe = model.task.config.stored(with_paths=False)
    for section in (recipe[name] for name in ("data", "loss", "optim") if name in recipe):
        section |= {"_target_": None, "args": {}} if "_target_" in section else {}
    run = {"config": recipe, "data": model.metadata.plain(), "companions": list(model.companions)}
    notes = _metadata(model) | {"format": "pt", RUN_KEY: json.dumps(run)}
    with replacing(path, "output") as file:
        file.write(library.save(tensors, notes))
    return f"{len(tensors)} tensors"


class _Deployed(nn.Module):
    """Takes pixels from 0 to 1, in the file's channel order."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: nn.Module, preprocessing: Preprocessing, sides: int) -> None:
        super().__init__()
        self.model, self.bgr = model, preprocessing.bgr
        self.register_buffer("mean", torch.tensor(preprocessing.mean).view(-1, *[1] * sides))
        self.register_buffer("std", torch.tensor(preprocessing.std).view(-1, *[1] * sides))

    def forward(self, images: Tensor) -> Any:
        images = (images - self.mean) / self.std
        return self.model(images.flip(1) if self.bgr else images)


def _write_onnx(path: Path, model: Model) -> str:
    """Write it only once onnxruntime has given torch's outputs, at a size that was not traced."""
    import_extra("onnxscript", "export", "ONNX export")
    runtime = import_extra("onnxruntime", "export", "ONNX export")
    exportable, stride = model.task.exportable(model), model.workload.stride
    deployed = (
        _Deployed(exportable.module, exportable.preprocessing, exportable.sides).float().eval()
    )
    channels = exportable.preprocessing.channels
    cells = max(2, 128 // stride) if exportable.sides == 2 else 2
    sides = [cells, cells + 2, cells][: exportable.sides]
    traced, other = (
        torch.rand(batch, channels, *((side + more) * stride for side in sides))
        for batch, more in ((2, 0), (1, 1))
    )
    try:
        content, remark = _verified(model, deployed, traced, other, runtime)
    except _ExportError:
        size = [-(-side // stride) * stride for side in model.workload.crop]
        traced, other = (torch.rand(batch, channels, *size) for batch in (2, 1))
        try:
            content, remark = _verified(model, deployed, traced, other, runtime)
        except _ExportError as error:
            raise UserError(
                f"This model cannot be exported to ONNX ({error}). Export its weights with "
                "output=FILE.safetensors."
            ) from None
        remark += f". This network is traced for one size, so the file takes only {shown(size)}"
    with replacing(path, "output") as file:
        file.write(content)
    return remark


class _ExportError(Exception):
    pass


def _verified(
    model: Model, deployed: _Deployed, traced: Tensor, other: Tensor, runtime: Any
) -> tuple[bytes, str]:
    """Return the file and a remark. The axes in which the two inputs differ are free."""
    free = {i: torch.export.Dim.DYNAMIC for i, n in enumerate(other.shape) if n != traced.shape[i]}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    names: Any = dict(input_names=["images"], output_names=model.task.exportable(model).outputs)
    try:
        # A fused attention kernel's result has other strides than what the exporter makes of it.
        with warnings.catch_warnings(action="ignore"), sdpa_kernel(SDPBackend.MATH):
            program: Any = torch.onnx.export(
                deployed, (traced,), dynamic_shapes=(free,), verbose=False, **names
            )
        proto = program.model_proto
        for key, value in _metadata(model).items():
            if key not in _APPLIED:
                proto.metadata_props.add(key=key, value=value)
        content = proto.SerializeToString()
        session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
        actual = session.run(None, {"images": other.numpy()})
    except Exception as error:  # The exporter and the runtime raise types of their own.
        raise _ExportError(str(error.__cause__ or error).strip().partition("\n")[0]) from None
    with torch.no_grad():
        expected = [output.numpy() for output in tensors_in(deployed(other))]
    pairs = zip(actual, expected, strict=True)
    difference = np.max([np.abs(a - b).max() / max(1, np.abs(b).max()) for a, b in pairs])
    if not difference <= _LARGEST_ERROR:
        raise _ExportError(f"onnxruntime's outputs differ from torch's by {difference:.1e}")
    return content, f"onnxruntime agrees with torch to {difference:.0e}"


def write_model(path: Path, model: Model) -> str:
    """Write the format of the path's suffix, and return a remark on the result."""
    suffix = path.suffix.lower()
    if suffix in SUFFIXES:
        return _write_onnx(path, model) if suffix == ".onnx" else _write_safetensors(path, model)
    content = model.task.exportable(model).own_formats[suffix]()
    with replacing(path, "output") as file:
        file.write(content)
    return f"{len(content):,} bytes"
