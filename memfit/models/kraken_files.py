"""Reads and writes kraken's CoreML files, and reads its version 7's safetensors."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from memfit.errors import UserError
from memfit.files import OUTPUT_FORMAT
from memfit.importing import import_extra
from memfit.models.transfer import Pretrained, Tensors
from memfit.models.vgsl import Spec, VGSLNetwork

SEPARATORS = ["start separator", "end separator"]
_GROUPS = {"baselines": "line", "regions": "region"}
_POSITIONS = {False: "base", True: "top", None: "centre"}
_GATES = ("inputGate", "forgetGate", "blockInput", "outputGate")
"""They are in torch's order."""
_LSTM_TENSORS = dict(weight_ih="WeightMatrix", weight_hh="RecursionMatrix", bias_hh="BiasVector")


def _empty_model() -> Any:
    logging.getLogger("coremltools").setLevel(logging.ERROR)  # It lists all that only a Mac has.
    return import_extra("coremltools.proto.Model_pb2", "kraken", "A kraken model file").Model()


def _described(file: Path, text: str, meta: dict[str, Any]) -> tuple[Spec, Pretrained]:
    """Return what a file's notes say of its model. The numbers of its `maps` may have gaps."""
    if not (mapping := meta.get("class_mapping")):
        raise UserError(
            f"weights: {file} is not a segmentation model, and gives no map of the page."
        )
    names = dict(enumerate(SEPARATORS))
    for group, prefix in _GROUPS.items():
        for name, index in mapping.get(group, {}).items():
            names.setdefault(index, f"{prefix}:{name}")
    padding = (meta.get("hyper_params") or {}).get("padding") or (0, 0)
    padding = [padding] * 2 if isinstance(padding, int) else [padding[0], padding[-1]]
    position = _POSITIONS[meta.get("topline", False)]
    metadata = {"spec": text, "line_position": position, "padding": padding, "maps": sorted(names)}
    return Spec.parse(text), Pretrained(
        str(file), {}, [names[i] for i in sorted(names)], False, metadata
    )


def read_safetensors(file: Path, tensors: Tensors, notes: str) -> Pretrained:
    models = json.loads(notes)
    prefix = next(
        (key for key, meta in models.items() if meta.get("class_mapping")), next(iter(models))
    )
    spec, given = _described(file, models[prefix].get("vgsl", ""), models[prefix])
    places = {
        b.name: f"{i}." + {"C": "0.", "L": "lstm."}.get(b.kind[0], "")
        for i, b in enumerate(spec.blocks)
    }
    places[spec.output_name] = f"{len(spec.blocks)}."
    for key, tensor in tensors.items():
        if key.startswith(f"{prefix}."):
            *_, name, _, leaf = key.split(".")
            given.tensors[places[name] + leaf] = tensor
    return _with_named_maps(spec, given)


def _with_named_maps(spec: Spec, given: Pretrained) -> Pretrained:
    for key in (f"{len(spec.blocks)}.{leaf}" for leaf in ("weight", "bias")):
        given.tensors[key] = given.tensors[key][given.metadata["maps"]]
    return given


def _slots(spec: Spec, layers: dict[str, Any]) -> Iterator[tuple[str, list[Any]]]:
    """Yield each of our tensors, with the lists of numbers that hold its rows in the file."""
    for index, block in enumerate(spec.blocks):
        if block.kind[0] == "C":
            conv = layers[f"{block.name}_conv"].convolution
            yield from ((f"{index}.0.weight", [conv.weights]), (f"{index}.0.bias", [conv.bias]))
        elif block.kind == "Gn":
            weight, bias = layers[block.name].custom.weights
            yield from ((f"{index}.weight", [weight]), (f"{index}.bias", [bias]))
        elif block.kind[0] == "L":
            layer = layers[f"{block.name}_transposed" if block.kind[2] == "y" else block.name]
            both = block.kind[1] == "b"
            ways = (
                layer.biDirectionalLSTM.weightParams
                if both
                else [layer.uniDirectionalLSTM.weightParams]
            )
            for way, suffix in zip(ways, ("l0", "l0_reverse"), strict=False):
                for ours, theirs in _LSTM_TENSORS.items():
                    gates = [getattr(way, gate + theirs) for gate in _GATES]
                    yield f"{index}.lstm.{ours}_{suffix}", gates
    conv, index = layers[f"{spec.output_name}_conv"].convolution, len(spec.blocks)
    yield from ((f"{index}.weight", [conv.weights]), (f"{index}.bias", [conv.bias]))


def read_coreml(file: Path) -> Pretrained:
    model = _empty_model()
    model.ParseFromString(file.read_bytes())
    notes = model.description.metadata.userDefined
    meta = json.loads(notes["kraken_meta"] or "{}")
    spec, given = _described(file, notes["vgsl"] or meta.get("vgsl", ""), meta)
    with torch.random.fork_rng(devices=[]):
        like = VGSLNetwork(spec, given.metadata["maps"][-1] + 1, spec.channels).state_dict()
    given.tensors.update({key: torch.zeros_like(tensor) for key, tensor in like.items()})
    for key, parts in _slots(spec, {layer.name: layer for layer in model.neuralNetwork.layers}):
        rows = [list(part.floatValue) for part in parts]
        given.tensors[key] = torch.tensor(rows).view_as(like[key])
    return _with_named_maps(spec, given)


def _add_layers(layers: Any, spec: Spec, state: dict[str, Tensor]) -> None:
    """Add the layers with their shapes, and without their weights."""

    def add_convolution(name: str, weight: Tensor) -> None:
        conv = layers.add(name=f"{name}_conv").convolution
        conv.outputChannels, conv.kernelChannels, *conv.kernelSize[:] = weight.shape

    for index, block in enumerate(spec.blocks):
        if block.kind[0] == "C":
            add_convolution(block.name, state[f"{index}.0.weight"])
        elif block.kind == "Gn":
            custom = layers.add(name=block.name).custom
            custom.className = "groupnorm"
            custom.parameters["in_channels"].intValue = len(state[f"{index}.weight"])
            for _ in ("weight", "bias"):
                custom.weights.add()
        elif block.kind[0] == "L":
            name = f"{block.name}_transposed" if block.kind[2] == "y" else block.name
            both = block.kind[1] == "b"
            if name != block.name:
                layers.add(name=block.name, output=[name]).permute.axis[:] = 0, 1, 3, 2
            layer = layers.add(name=name, input=[name])
            lstm = layer.biDirectionalLSTM if both else layer.uniDirectionalLSTM
            lstm.inputVectorSize = state[f"{index}.lstm.weight_ih_l0"].shape[1]
            lstm.outputVectorSize = int(block.numbers[0])
            for _ in range(2 if both else 0):
                lstm.weightParams.add()
    add_convolution(spec.output_name, state[f"{len(spec.blocks)}.weight"])


def coreml_bytes(spec: Spec, state: dict[str, Tensor], metadata: dict[str, Any]) -> bytes:
    """It holds what kraken reads, and is not a network that CoreML itself could run."""
    model, names = _empty_model(), metadata["class_names"]
    model.specificationVersion = 2
    layers = model.neuralNetwork.layers
    _add_layers(layers, spec, state)
    for key, parts in _slots(spec, {layer.name: layer for layer in layers}):
        tensor = state[key] + (state[key.replace("bias_hh", "bias_ih")] if "bias_hh" in key else 0)
        for part, rows in zip(parts, tensor.chunk(len(parts)), strict=True):
            part.floatValue.extend(rows.flatten().tolist())

    mapping = {"aux": {"_start_separator": 0, "_end_separator": 1}} | {
        group: {n.partition(":")[2]: i for i, n in enumerate(names) if n.startswith(f"{prefix}:")}
        for group, prefix in _GROUPS.items()
    }
    meta: dict[str, Any] = {
        "model_type": "segmentation",
        "class_mapping": mapping,
        "topline": next(
            key for key, word in _POSITIONS.items() if word == metadata["line_position"]
        ),
        "hyper_params": {"padding": metadata["padding"]},
        "one_channel_mode": None,
        "seg_type": None,
        "accuracy": [],
        "metrics": [],
        "memfit_format": OUTPUT_FORMAT,
    }
    notes = {"vgsl": spec.text(metadata["height"], len(names)), "kraken_meta": json.dumps(meta)}
    model.description.metadata.userDefined.update(notes)
    content: bytes = model.SerializeToString()
    return content
