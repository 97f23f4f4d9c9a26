"""Networks. They are plain modules and know nothing of memory plans."""

from memfit.models.hardnet import FCHarDNet70
from memfit.models.hardnet_unet import HarDNetUNet
from memfit.models.unet import UNet

__all__ = ["FCHarDNet70", "HarDNetUNet", "UNet"]
