# Every key has its type and its default in the schema. docs/configuration.md describes them.
defaults:
  - task: segmentation
  - model: unet
  - _self_
  - conf: demo
  - override hydra/job_logging: none

hydra:
  run:
    # To the microsecond, so that runs started together do not share a folder.
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  hydra_logging: # Else every library's progress notes come out under Hydra's name.
    root: {level: WARNING}
    loggers:
      hydra: {level: INFO}
      hydra_plugins: {level: INFO}
