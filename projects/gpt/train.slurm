#!/bin/bash
# From the checkout:  sbatch --nodes 16 projects/gpt/train.slurm configs/gpt_175B.yaml -o ...
# Submit it again to resume, also with another number of nodes.
#SBATCH --job-name=fleetx
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@300
set -euo pipefail

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
FIRST_ADDRESS=$(getent ahostsv4 "$first" | awk 'NR == 1 {print $1}')
export FIRST_ADDRESS

# One launcher per node starts a rank per GPU. The inner shell reads each node's own variables.
srun bash -c 'exec python -m paddle.distributed.launch \
    --nnodes "$SLURM_NNODES" --master "$FIRST_ADDRESS:8090" \
    --log_dir "log/$SLURM_JOB_ID/$SLURM_NODEID" \
    tools/train.py -c "$@"' launch "$@"
