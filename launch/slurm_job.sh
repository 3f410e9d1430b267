#!/usr/bin/env bash
# What slurm.sh submits. Its arguments are those of `hyperframes`, but for the count of shards after `prepare`.
if [[ $1 == prepare ]]; then set -- prepare --shard "$SLURM_ARRAY_TASK_ID" "${@:2}"; fi

srun --cpus-per-task "$SLURM_CPUS_PER_TASK" --kill-on-bad-exit hyperframes "$@"
status=$?
if ((status == 143)); then  # stopped by SIGTERM, and saved
    scontrol requeue "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}"
fi
exit "$status"
