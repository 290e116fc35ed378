#!/usr/bin/env bash
# Host discovery from Slurm: the nodes of this job, and of your running jobs with a given name.
# Submit further jobs of that name, which need only sleep, to lend their nodes to the run.
#
#   hvdclip launch --host-discovery-script "launch/discovery/slurm.sh [JOB_NAME]" --slots 8 ...
set -euo pipefail

# Discovery runs every second, which is too often to query slurmctld.
cache="${TMPDIR:-/tmp}/hvdclip-hosts-$(id -u)-${SLURM_JOB_ID:-$PPID}"
if [ ! -O "$cache" ] || [ $(($(date +%s) - $(stat -c %Y "$cache"))) -ge 20 ]; then
  which=(--jobs "${SLURM_JOB_ID:-}")
  [ $# = 0 ] || which=(--me --name "$1")
  lists=$(squeue --noheader --states RUNNING --format %N "${which[@]}")
  fresh=$(mktemp "$cache.XXXXXX")
  while read -r list; do
    [ -z "$list" ] || scontrol show hostnames "$list"
  done <<<"$lists" | sort -u >"$fresh"
  mv "$fresh" "$cache"
fi
cat "$cache"
