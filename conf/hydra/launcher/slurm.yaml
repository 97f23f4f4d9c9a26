# One Slurm job for each job of a sweep. Needs the slurm extra:
#   memfit train -m hydra/launcher=slurm hydra.launcher.partition=gpu resume=true ...
defaults:
  - submitit_slurm

timeout_min: 1440
gpus_per_node: 1
cpus_per_task: 8
mem_gb: 32
# A job that reaches its time limit is queued again, and with resume=true goes on from last.pt.
max_num_timeout: 10
