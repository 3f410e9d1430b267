# Shared by the launch scripts, whose arguments are: [--dry-run] ACTION [ARGUMENTS...]
set -euo pipefail

dry=false
if [[ ${1-} == --dry-run ]]; then dry=true && shift; fi
action=${1-}
shift || true

# The words as one line that a shell reads back unchanged.
quoted() { printf '%q ' "$@"; }

run() { if $dry; then quoted "$@" && echo; else "$@"; fi; }

# Print the comment at the top of the script.
usage() { sed -n '2,/^[^#]/s/^# \?//p' "$0" >&2 && exit 2; }

# For a process with this many cores. Two are left to the training loop.
loader_workers() { echo "loader_workers=$(($1 < 4 ? 0 : $1 > 18 ? 16 : $1 - 2))"; }
