# @package _global_
# SLEAP's bottom-up model, which finds all parts at once and then groups them. Give data.root.
defaults:
  - pose_single
  - override /model: sleap_unet_deep

pose:
  method: bottomup
  output_stride: 4
  paf_stride: 8
