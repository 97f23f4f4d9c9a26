defaults:
  - sleap_unet

max_stride: 32
