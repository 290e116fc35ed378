#!/usr/bin/env bash
# Host discovery from Slurm: the nodes of this job, and of your running jobs with a given name.
# Submit further jobs of that name, which need only sleep, to lend their nodes to the run.
#
#   horovodrun --host-discovery-script "launch/discovery/slurm.sh [JOB_NAME]" --slots-per-host 8 ...
#
# That needs ssh between the nodes. `hvdclip launch --backend slurm` needs neither it nor this.
set -euo pipefail

# Discovery runs every second, which is too often to query slurmctld.
cache="${TMPDIR:-/tmp}/hvdclip-hosts-$(id -u)-${SLURM_JOB_ID:-$PPID}"
if [ ! -O "$cache" ] || [ $(($(date +%s) - $(stat -c %Y "$cache"))) -ge 20 ]; then
  lists=$(
    nodes() { squeue --noheader --states RUNNING --format %N "$@"; }
    if [ -n "${SLURM_JOB_ID:-}" ]; then nodes --jobs "$SLURM_JOB_ID" || exit; fi
    if [ $# != 0 ]; then nodes --me --name "$1"; fi
  )
  fresh=$(mktemp "$cache.XXXXXX")
  while read -r list; do
    [ -z "$list" ] || scontrol show hostnames "$list"
  done <<<"$lists" | sort -u >"$fresh"
  mv "$fresh" "$cache"
fi
cat "$cache"
