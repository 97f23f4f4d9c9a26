defaults:
  - unet

width: 12
depth: 3
