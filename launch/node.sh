#!/usr/bin/env bash
# Start one node's ranks. Run it on every node, from the folder that holds configs/ and launch/:
#
#   NODES=8 NODE_RANK=0 MAIN_ADDRESS=node0 launch/node.sh ACCELERATE_CONFIG [TRAINER OPTIONS]
#
# With MODULE=sharded_sf.check, it checks the job in place of training.
# It exits with 0 when the run has finished, with 143 or 138 when it was interrupted and can be resumed,
# and with anything else when it has failed. docs/clusters.md lists the variables.
set -euo pipefail

accelerate_config=${1:?usage: launch/node.sh ACCELERATE_CONFIG [TRAINER OPTIONS]}
shift

nodes=${NODES:-1}
if ((nodes > 1)); then
    : "${MAIN_ADDRESS:?set it to the name or address of node 0}"
    node_rank=${NODE_RANK:-${SLURM_NODEID:?set NODE_RANK to the number of this node, from 0}}
fi
if [[ -z ${RANKS_PER_NODE:-} ]]; then
    RANKS_PER_NODE=$(python -c 'import torch; print(max(1, torch.cuda.device_count()))')
fi

# Compilers lock and rewrite their caches, which is slow and unsafe on a shared file system.
cache=${LOCAL_CACHE:-${TMPDIR:-/tmp}/sharded-sf-$UID}
mkdir -p "$cache"
export TRITON_CACHE_DIR=${TRITON_CACHE_DIR:-$cache/triton}
export TORCHINDUCTOR_CACHE_DIR=${TORCHINDUCTOR_CACHE_DIR:-$cache/inductor}
export TORCH_EXTENSIONS_DIR=${TORCH_EXTENSIONS_DIR:-$cache/extensions}
export NUMBA_CACHE_DIR=${NUMBA_CACHE_DIR:-$cache/numba}

# By default the launcher dies of SIGUSR1, and gives the ranks only 30 seconds to save after SIGTERM.
export PET_SIGNALS_TO_HANDLE=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${SAVE_SECONDS:-900}

# Node 0's launcher holds a socket for every rank of the job.
ulimit -Sn "$(ulimit -Hn)" || true

module=${MODULE:-sharded_sf.pretrain}
if [[ $module == sharded_sf.check ]]; then
    MAX_RESTARTS=0 # a failed check is an answer
fi

exec accelerate launch --quiet \
    --config_file "$accelerate_config" \
    --num_machines "$nodes" \
    --num_processes "$((nodes * RANKS_PER_NODE))" \
    --machine_rank "${node_rank:-0}" \
    --main_process_ip "${MAIN_ADDRESS:-127.0.0.1}" \
    --main_process_port "${MAIN_PORT:-29500}" \
    --rdzv_backend static \
    --deepspeed_multinode_launcher standard \
    --max_restarts "${MAX_RESTARTS:-3}" \
    -m "$module" "$@"
