#!/usr/bin/env bash
# On a Cloud TPU slice, through gcloud. These commands have never run against Google Cloud.
#   launch/tpu.sh [--dry-run] create
#   launch/tpu.sh [--dry-run] install                                       this checkout's last commit, on every host
#   launch/tpu.sh [--dry-run] pretrain gs://DATASET... --out gs://RUN [OPTIONS]     starts it, and returns
#   launch/tpu.sh [--dry-run] log | stop | delete                           stop saves first
# Settings: ZONE (required) TPU=hyperframes ACCELERATOR=v5litepod-16 RUNTIME=v2-alpha-tpuv5-lite
source "$(dirname "$0")/common.sh"

[[ $action =~ ^(create|install|pretrain|log|stop|delete)$ && -n ${ZONE-} ]] || usage
: "${TPU:=hyperframes}" "${ACCELERATOR:=v5litepod-16}" "${RUNTIME:=v2-alpha-tpuv5-lite}"
tpu() { run gcloud compute tpus tpu-vm "$@" "--zone=$ZONE"; }
on_hosts() { tpu ssh "$TPU" "--worker=$1" "--command=$2"; }

case $action in
create) tpu create "$TPU" "--accelerator-type=$ACCELERATOR" "--version=$RUNTIME" ;;
install)
    archive=$(mktemp -u --suffix .tar)
    run git -C "$(dirname "$0")/.." archive --output "$archive" HEAD
    tpu scp "$archive" "$TPU:hyperframes.tar" --worker=all
    run rm "$archive"
    # The hosts' own Python may be too old, so uv fetches one.
    on_hosts all "mkdir -p hyperframes && cd hyperframes && tar xf ../hyperframes.tar && python3 -m pip install uv \
&& python3 -m uv venv --clear --python 3.14 && python3 -m uv pip install --no-config --python .venv '.[tpu]'"
    ;;
pretrain)
    command=$(quoted .venv/bin/hyperframes pretrain --set loader_workers=16 --distributed --resume "$@")
    on_hosts all "cd hyperframes && { nohup $command>>pretrain.log 2>&1 </dev/null & echo \$! >pretrain.pid; }"
    ;;
log) on_hosts 0 "tail -n 40 -f hyperframes/pretrain.log" ;;
stop) on_hosts 0 "xargs kill <hyperframes/pretrain.pid" ;;
delete) tpu delete "$TPU" ;;
esac
