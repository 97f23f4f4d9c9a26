"""Reads the `weights` that a run starts from."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from memfit.config.upgrade import upgrade
from memfit.errors import UserError
from memfit.importing import import_extra
from memfit.models import kraken_files
from memfit.models.transfer import Pretrained
from memfit.training.run_folder import RunFolder

_CONTAINERS = ("model_state", "state_dict", "model_state_dict", "model", "net")
# Other training scripts store their best score as one of NumPy's numbers.
_SCALAR = np.float64(0).__reduce__()[0]
_NUMBERS: list[Any] = [
    *((_SCALAR, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
    np.dtype,
    *(type(np.dtype(kind)) for kind in (np.float32, np.float64, np.int64)),
]


def read_pretrained(path: Path, stage: str = "") -> Pretrained:
    """Read a run's folder or a file. No code in the file is run."""
    file = RunFolder(path).checkpoint("best") if path.is_dir() else path
    if file is None or not file.is_file():
        raise UserError(f"weights: {path} is neither a file nor a run with a checkpoint. Check it.")
    try:
        if file.suffix.lower() == ".mlmodel":
            return kraken_files.read_coreml(file)
        is_safetensors = file.suffix.lower() == ".safetensors"
        return _safetensors(file) if is_safetensors else _pickled(file, stage)
    except UserError:
        raise
    except Exception as error:  # A damaged or foreign file raises almost any type.
        cause = str(error).strip().partition("\n")[0][:100]
        raise UserError(
            f"weights: {file} is damaged, or holds more than tensors and numbers ({cause}). Save "
            "the model's state_dict() alone."
        ) from None


def _safetensors(file: Path) -> Pretrained:
    with import_extra("safetensors", "export", f"Reading {file}").safe_open(file, "pt") as opened:
        notes = opened.metadata() or {}
        tensors = {key: opened.get_tensor(key) for key in opened.offset_keys()}
    if "kraken_meta" in notes:
        return kraken_files.read_safetensors(file, tensors, notes["kraken_meta"])
    if "memfit_format" not in notes:
        return Pretrained(str(file), tensors)
    metadata = {key: json.loads(text) for key, text in notes.items() if key != "format"}
    return Pretrained(str(file), tensors, metadata["class_names"], metadata["bgr"], metadata)


def _pickled(file: Path, stage: str) -> Pretrained:
    with torch.serialization.safe_globals(_NUMBERS):
        content = torch.load(file, map_location="cpu", weights_only=True)
    if {"format", "model", "config", "data"} <= content.keys():
        content = upgrade(content, file)
        content = content["companions"].get(stage, content)
        names, bgr = content["data"]["class_names"], content["config"]["data"].get("bgr", False)
        return Pretrained(str(file), content["model"], names, bgr, content["data"])
    state = next((content[k] for k in _CONTAINERS if isinstance(content.get(k), Mapping)), content)
    return Pretrained(str(file), {k: v for k, v in state.items() if isinstance(v, Tensor)})
