"""The networks are plain modules, and know nothing of memory plans."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from memfit.models.hardnet import FCHarDNet70
    from memfit.models.hardnet_unet import HarDNetUNet
    from memfit.models.unet import UNet

__all__ = ["FCHarDNet70", "HarDNetUNet", "UNet"]
_HOMES = {"FCHarDNet70": "hardnet", "HarDNetUNet": "hardnet_unet", "UNet": "unet"}


def __getattr__(name: str) -> Any:
    """A network is loaded when it is used, so that the models' keys can be read without torch."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
