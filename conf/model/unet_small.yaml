# A UNet of width 12 and depth 3.
defaults:
  - unet

width: 12
depth: 3
