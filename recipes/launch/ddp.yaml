# DDP through `accelerate launch`. Under torchrun, which `--nproc_per_node N` uses, DDP needs no file.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
machine_rank: 0
num_processes: 2
mixed_precision: "no"  # The recipe's bf16 or fp16 decides.
use_cpu: false
