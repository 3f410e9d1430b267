#!/usr/bin/env bash
# Submit to Slurm. Shortly before its time limit a job saves, and queues itself again.
#   launch/slurm.sh [--dry-run] prepare CLIP... --out DATASET [OPTIONS]     an array of SHARDS jobs, one GPU each
#   launch/slurm.sh [--dry-run] pretrain DATASET... --out RUN [OPTIONS]     NODES nodes, one task for each GPU
# Settings: SHARDS=16 NODES=1 GPUS=4 (a node; 0 for none) CPUS=8 (a task) TIME=4:00:00 GRACE_S=300
# sbatch reads its own too, such as SBATCH_PARTITION, SBATCH_ACCOUNT and SBATCH_MEM_PER_NODE.
source "$(dirname "$0")/common.sh"

: "${SHARDS:=16}" "${NODES:=1}" "${GPUS:=4}" "${CPUS:=8}" "${TIME:=4:00:00}" "${GRACE_S:=300}"
job=(--job-name "hyperframes-$action" --cpus-per-task "$CPUS" --time "$TIME")
job+=(--requeue --signal "TERM@$GRACE_S" --open-mode append)
case $action in
prepare)
    job+=(--array "0-$((SHARDS - 1))" --ntasks 1)
    if ((GPUS)); then job+=(--gres gpu:1); fi
    command=(prepare "$SHARDS")
    ;;
pretrain)
    job+=(--nodes "$NODES" --ntasks-per-node "$((GPUS ? GPUS : 1))")
    if ((GPUS)); then job+=(--gres "gpu:$GPUS"); fi
    command=(pretrain --set "$(loader_workers "$CPUS")" --distributed --resume)
    ;;
*) usage ;;
esac
run sbatch "${job[@]}" "$(dirname "$0")/slurm_job.sh" "${command[@]}" "$@"
