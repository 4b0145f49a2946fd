#!/usr/bin/env bash
# Submit from the folder that holds configs/ and launch/, with the virtual environment active:
#
#   sbatch --nodes 8 --gpus-per-node 8 --time 24:00:00 launch/slurm.sbatch ACCELERATE_CONFIG [TRAINER OPTIONS]
#
# It takes all of each node's cores and memory. With MODULE=sharded_sf.check in front, it checks the job.
# Ten minutes before its time runs out, or when it is preempted, the job saves and puts itself back in the queue.
#
#SBATCH --job-name=pretrain
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --signal=B:USR1@600
#SBATCH --open-mode=append
set -euo pipefail

mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
export NODES=${#hosts[@]}
export MAIN_ADDRESS=${MAIN_ADDRESS:-${hosts[0]}}
export MAIN_PORT=${MAIN_PORT:-$((20000 + SLURM_JOB_ID % 10000))}

# --wait ends the other nodes when one has been gone for two minutes.
srun --ntasks "$NODES" --cpu-bind none --wait 120 launch/node.sh "$@" &
step=$!

# srun passes SIGUSR1 on to the nodes. SIGTERM would make it kill them before they have saved.
trap 'kill -USR1 "$step" 2>/dev/null || true; woken=1' USR1 TERM
woken=1
while ((woken)); do # a trap ends `wait` early
    woken=0
    wait "$step" && status=0 || status=$?
done

# A job that was cancelled, or that Slurm requeues by itself, is no longer RUNNING.
if ((status == 143 || status == 138)) && [[ $(squeue --noheader --jobs "$SLURM_JOB_ID" --format %T) == RUNNING ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
