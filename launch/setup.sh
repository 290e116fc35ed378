#!/usr/bin/env bash
# Installs hvdclip and Horovod into .venv beside this folder. A second run takes a moment.
#
#   launch/setup.sh [flags of `hvdclip install-horovod`]
#
# PYTHON names the interpreter, VENV another place for the environment, and EXTRAS the package's
# extras, such as "dev" or "s3,video". WHEELS names a folder from launch/download.sh, for a machine
# without a network. A torch that the environment already has is kept.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${VENV:-$root/.venv}
extras=${EXTRAS:-}

if ! "$venv/bin/python" -c 'import pip' 2>/dev/null; then
  "${PYTHON:-python3}" -m venv "$venv" || {
    echo "setup.sh: cannot create $venv. On Debian or Ubuntu: apt install python3-venv" >&2
    exit 2
  }
fi

if [ -n "${WHEELS:-}" ]; then
  [ -d "$WHEELS" ] || { echo "setup.sh: WHEELS is $WHEELS, which is no folder." >&2; exit 2; }
  wheels=$(realpath "$WHEELS")
  export PIP_NO_INDEX=1 PIP_FIND_LINKS=file://${wheels// /%20} # pip splits its value at spaces.
fi

stamp="$venv/.hvdclip-$( (cat "$root/setup.py"; echo "$root $extras") | cksum | cut -d' ' -f1)"
if [ ! -e "$stamp" ]; then
  echo "Installing hvdclip and its requirements into $venv" >&2
  # Otherwise pip would replace torch with the one that the newest torchvision asks for.
  torch=$("$venv/bin/python" -m pip list --format freeze 2>/dev/null | grep '^torch==' || true)
  "$venv/bin/python" -m pip install --quiet --editable "$root${extras:+[$extras]}" ${torch:+"$torch"}
  touch "$stamp"
fi

"$venv/bin/hvdclip" install-horovod "$@"
