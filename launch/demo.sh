#!/usr/bin/env bash
# Runs setup.sh, then trains on digits with two elastic workers and kills one on the way.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
"$root/launch/setup.sh"
exec "${VENV:-$root/.venv}/bin/hvdclip" demo "$@"
