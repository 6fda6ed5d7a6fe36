#!/usr/bin/env bash
# Runs an unchanged program as one rank of torchrun's. NCCL accepts several ranks on one GPU only if it takes each for a host.
export NCCL_HOSTID=host-$RANK LOCAL_RANK=0 GROUP_RANK=$RANK LOCAL_WORLD_SIZE=1 HF_HUB_OFFLINE=1 HF_HOME=$PWD/hf-$RANK
exec "$@"
