# SLEAP's UNet with a stride of 32.
defaults:
  - sleap_unet

max_stride: 32
