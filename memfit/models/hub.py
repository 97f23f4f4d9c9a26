"""Builds segmentation models of the transformers library."""

import copy
from typing import Any

from torch import nn

from memfit.errors import UserError, first_of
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
        args = copy.deepcopy(args)
        if arch:
            config = library.AutoConfig.for_model(arch, **args)
        else:
            config, unknown = library.AutoConfig.from_pretrained(
                repo, return_unused_kwargs=True, **args
            )
            if strangers := unknown.keys() & args.keys():
                raise UserError(f"model.args: {repo} has no {first_of(strangers)}. Leave it out.")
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


def _loaded(library: Any, repo: str, config: Any) -> Any:
    kind = library.AutoModelForSemanticSegmentation
    options = dict(ignore_mismatched_sizes=True, output_loading_info=True)
    if library.AutoConfig.from_pretrained(repo).model_type == config.model_type:
        model, report = kind.from_pretrained(repo, config=config, **options)
    else:
        model = kind.from_config(config)
        backbone = type(model.backbone)
        model.backbone, report = backbone.from_pretrained(
            repo, config=model.backbone.config, **options
        )
    names = (key if isinstance(key, str) else key[0] for key in report["mismatched_keys"])
    misfits = sorted(name for name in names if "classifier" not in name)
    if len(misfits) > 1:  # The first convolution may have other channels.
        raise UserError(
            f"model.repo={repo} has other sizes than this network, at {first_of(misfits, 3)}. To "
            "take its own, set model.arch=null"
        )
    return model


def _keep(head: nn.Module, inputs: Any, logits: Any) -> None:
    head.__dict__[_KEPT] = logits


def _with_auxiliary(model: Any, inputs: Any, output: Any) -> dict[str, Any]:
    """transformers uses these logits for its own loss, and does not return them."""
    auxiliary = model.auxiliary_head.__dict__.pop(_KEPT, None)
    return {"logits": output.logits} | ({} if auxiliary is None else {"auxiliary head": auxiliary})
