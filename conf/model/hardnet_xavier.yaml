# FC-HarDNet-70 with its authors' first weights.
defaults:
  - hardnet

xavier: true
