# Untested: this has not run on GPUs. One machine, with a copy of the model on each of its 8.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
machine_rank: 0
num_processes: 8
gpu_ids: all
mixed_precision: bf16
use_cpu: false
