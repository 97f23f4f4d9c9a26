"""Builds segmentation models of the transformers library."""

import copy
from typing import Any

import numpy as np
from torch import nn

from memfit.errors import UserError, first_of
from memfit.files import Record
from memfit.importing import import_extra

_KEPT = "memfit_auxiliary_logits"


def build(
    repo: str | None,
    arch: str | None,
    args: dict[str, Any],
    classes: int,
    channels: int,
    load: bool,
) -> nn.Module:
    """With `arch`, the network comes from `args` alone, and `repo` gives only weights."""
    library = import_extra("transformers", "hf", "model=hf")
    try:
        if arch:
            config = library.AutoConfig.for_model(arch, **copy.deepcopy(args))
        else:
            config = configuration(repo, args)
        config.num_labels = classes
        (getattr(config, "backbone_config", None) or config).num_channels = channels
        kind = library.AutoModelForSemanticSegmentation
        model = _loaded(library, repo, config) if repo and load else kind.from_config(config)
    except UserError:
        raise
    except Exception as error:  # The hub's clients raise types of their own.
        cause = str(error).strip().partition("\n")[0][:200]
        offline = (
            ", or set model.pretrained=false if the hub is unreachable" if arch and load else ""
        )
        raise UserError(
            f"model.repo={repo} with model.arch={arch} cannot be built ({type(error).__name__}: "
            f"{cause}). Name a model for semantic segmentation, or a folder with one{offline}."
        ) from None
    if getattr(model, "auxiliary_head", None) is not None:
        model.auxiliary_head.register_forward_hook(_keep)
        model.register_forward_hook(_with_auxiliary)
    network: nn.Module = model.float().train()
    return network


def configuration(repo: str | None, args: dict[str, Any]) -> Any:
    library = import_extra("transformers", "hf", "model=hf")
    config, unknown = library.AutoConfig.from_pretrained(
        repo, return_unused_kwargs=True, **{"trust_remote_code": False} | copy.deepcopy(args)
    )
    if strangers := unknown.keys() & args.keys():
        raise UserError(f"model.args: {repo} has no {first_of(strangers)}. Leave it out.")
    return config


def _loaded(library: Any, repo: str, config: Any) -> Any:
    """Return the network with the repository's weights, and with a new classifier."""
    theirs = library.AutoConfig.from_pretrained(repo, trust_remote_code=False)
    model = library.AutoModelForSemanticSegmentation.from_config(config)
    part = model if theirs.model_type == config.model_type else getattr(model, "backbone", model)
    if part.config.model_type != theirs.model_type:
        raise UserError(
            f"model.repo={repo} holds a {theirs.model_type}, which is no part of this network: it "
            f"needs a {part.config.model_type}. Name one, or set model.pretrained=false"
        )
    # With another count of classes, no row of the repository's classifier fits the wrong class.
    wider = copy.deepcopy(part.config)
    wider.num_labels = config.num_labels + theirs.num_labels
    donor, report = type(part).from_pretrained(
        repo, config=wider, output_loading_info=True, ignore_mismatched_sizes=True
    )
    own = part.state_dict()
    fitting = {key: t for key, t in donor.state_dict().items() if t.shape == own[key].shape}
    names = (key if isinstance(key, str) else key[0] for key in report["mismatched_keys"])
    if len(misfits := sorted(fitting.keys() & set(names))) > 1:  # The first may have other inputs.
        raise UserError(
            f"model.repo={repo} has other sizes than this network, at {first_of(misfits, 3)}. To "
            "take its own, set model.arch=null"
        )
    if not any(fitting[key].ndim > 1 for key in fitting.keys() - set(report["missing_keys"])):
        raise UserError(
            f"model.repo={repo} has no weights for this network. Name another, or set "
            "model.pretrained=false"
        )
    part.load_state_dict(fitting, strict=False)
    return model


def normalisation(repo: str) -> Record | None:
    """Return what the repository's image processor does to pixels from 0 to 1, if it has one."""
    library = import_extra("transformers", "hf", "model=hf")
    try:
        processor = library.AutoImageProcessor.from_pretrained(repo, trust_remote_code=False)
    except OSError:
        return None
    mean, std = 0.0, 1.0
    if getattr(processor, "do_normalize", None):
        mean, std = processor.image_mean, processor.image_std
    factor = 255 * (processor.rescale_factor if processor.do_rescale else 1)
    record = {k: (np.ones(3) * v / factor).tolist() for k, v in (("mean", mean), ("std", std))}
    return record | {"bgr": bool(getattr(processor, "do_flip_channel_order", False))}


def _keep(head: nn.Module, inputs: Any, logits: Any) -> None:
    head.__dict__[_KEPT] = logits


def _with_auxiliary(model: Any, inputs: Any, output: Any) -> dict[str, Any]:
    """transformers uses these logits for its own loss, and does not return them."""
    auxiliary = model.auxiliary_head.__dict__.pop(_KEPT, None)
    return {"logits": output.logits} | ({} if auxiliary is None else {"auxiliary head": auxiliary})
