#!/usr/bin/env bash
# Host discovery from a file of HOST or HOST:SLOTS lines, which you edit while the job runs.
#
#   horovodrun -np 8 --min-np 2 --host-discovery-script "launch/discovery/file.sh hosts.txt" ...
#
# `hvdclip launch --hostfile hosts.txt` reads such a file by itself.
set -euo pipefail
sed -e '1s/^\xef\xbb\xbf//' -e 's/#.*//' -e 's/[[:space:]]\+slots=/:/' -e 's/[[:space:]]//g' \
  -e '/^$/d' "${1:?give the file of hosts}"
