#!/bin/bash
# Megatron jobs are started by a script like this one.
export CUDA_DEVICE_MAX_CONNECTIONS=1
torchrun --nproc-per-node 2 --master-port 29511 "$(dirname "$0")/tensor_parallel.py"
echo "training has ended"
