#!/bin/bash
# From the checkout:  sbatch --nodes 16 projects/gpt/train.slurm configs/gpt_175B.yaml -o ...
# Ten minutes before its time limit the job saves and requeues itself, until the run is finished.
#SBATCH --job-name=fleetx
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# Each rank is a task of Slurm's, so it gets the signal itself. Paddle's launcher would kill the
# ranks 30 seconds after a signal, in the middle of a large save. These are its variables.
port=${MASTER_PORT:-8090}
endpoints=()
for node in $(scontrol show hostnames "$SLURM_JOB_NODELIST"); do
    address=$(getent ahostsv4 "$node" | awk 'NR == 1 {print $1}')
    for ((local = 0; local < SLURM_NTASKS_PER_NODE; local++)); do
        endpoints+=("$address:$((port + ${#endpoints[@]}))")
    done
done
PADDLE_TRAINER_ENDPOINTS=$(IFS=,; echo "${endpoints[*]}")
export PADDLE_TRAINER_ENDPOINTS PADDLE_MASTER=${endpoints[0]}
export PADDLE_TRAINERS_NUM=${#endpoints[@]} PADDLE_LOCAL_SIZE=$SLURM_NTASKS_PER_NODE

# The inner shell reads each task's own variables. --wait ends a rank that outlasts the others.
status=0
srun --wait=120 --kill-on-bad-exit=0 --distribution=block --label bash -c '
    IFS=, read -ra endpoints <<< "$PADDLE_TRAINER_ENDPOINTS"
    export PADDLE_TRAINER_ID=$SLURM_PROCID PADDLE_CURRENT_ENDPOINT=${endpoints[SLURM_PROCID]}
    export PADDLE_LOCAL_RANK=$SLURM_LOCALID FLAGS_selected_gpus=$SLURM_LOCALID
    exec python -u tools/train.py -c "$@"' rank "$@" || status=$?

if ((status == 128 + $(kill -l USR1))); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
