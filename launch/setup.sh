#!/usr/bin/env bash
# Installs hvdclip and Horovod into .venv beside this folder. A second run takes a moment.
#
#   launch/setup.sh [flags of `hvdclip install-horovod`]
#
# PYTHON names the interpreter, VENV another place for the environment, and EXTRAS the package's
# extras, such as "dev" or "s3,video".
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${VENV:-$root/.venv}
extras=${EXTRAS:-}

if [ ! -x "$venv/bin/pip" ]; then
  "${PYTHON:-python3}" -m venv "$venv" || {
    echo "setup.sh: cannot create $venv. On Debian or Ubuntu: apt install python3-venv" >&2
    exit 2
  }
fi

stamp="$venv/.hvdclip-$( (cat "$root/setup.py"; echo "$root $extras") | cksum | cut -d' ' -f1)"
if [ ! -e "$stamp" ]; then
  echo "Installing hvdclip and its requirements into $venv" >&2
  "$venv/bin/pip" install --quiet --editable "$root${extras:+[$extras]}"
  touch "$stamp"
fi

"$venv/bin/hvdclip" install-horovod "$@"
