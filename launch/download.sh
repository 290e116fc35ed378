#!/usr/bin/env bash
# Fills a folder with all that `WHEELS=FOLDER launch/setup.sh` needs on a machine without a network.
#
#   launch/download.sh FOLDER [further requirements, such as torch==2.9.1]
#
# Run it with that machine's version of Python, which PYTHON names. EXTRAS is as for setup.sh.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
folder=${1:?give the folder to fill}
shift
download=("${PYTHON:-python3}" -m pip download --quiet --dest "$folder")

"${download[@]}" "$root${EXTRAS:+[$EXTRAS]}" "$@"
"${download[@]}" --no-deps --no-binary horovod horovod==0.28.1
