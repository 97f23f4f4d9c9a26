defaults:
  - hardnet

xavier: true
