# @package _global_
# kraken 7's baseline recipe: the same network, with AdamW and a Dice term. Give data.root.
defaults:
  - seg_pages
  - _self_

optim:
  name: adamw
pages:
  dice_weight: 0.5
