#!/usr/bin/env bash
# On this machine's GPUs. The same command again goes on from where it stopped.
#   launch/local.sh [--dry-run] prepare CLIP... --out DATASET [OPTIONS]     one process for each GPU
#   launch/local.sh [--dry-run] pretrain DATASET... --out RUN [OPTIONS]     one process for all of them
# GPUS lists them, as in GPUS=0,1; by default CUDA_VISIBLE_DEVICES, or else all.
source "$(dirname "$0")/common.sh"

[[ $action == prepare || $action == pretrain ]] || usage
gpus=${GPUS:-${CUDA_VISIBLE_DEVICES:-$(nvidia-smi --query-gpu=index --format=csv,noheader | paste -sd,)}}

if [[ $action == pretrain ]]; then
    # exec, so that a signal to this script reaches the run.
    run exec env "CUDA_VISIBLE_DEVICES=$gpus" hyperframes pretrain --set "$(loader_workers "$(nproc)")" --resume "$@"
    exit
fi
IFS=, read -ra each <<<"$gpus"
shards=() status=0
for index in "${!each[@]}"; do
    run exec env "CUDA_VISIBLE_DEVICES=${each[index]}" hyperframes prepare --shard "$index" "${#each[@]}" "$@" &
    if $dry; then wait; else shards+=($!); fi
done
trap 'kill "${shards[@]}" 2>/dev/null; wait; exit 143' INT TERM
for shard in "${shards[@]}"; do wait "$shard" || status=$?; done
exit "$status"
