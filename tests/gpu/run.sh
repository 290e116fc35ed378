#!/usr/bin/env bash
# The whole check of a GPU machine. docs/gpus.md describes it, and --help lists its flags.
#
#   tests/gpu/run.sh [--wheels DIR] [--output DIR] [--device cpu] [--part NAME ...]
#
# It uses the torch of PYTHON: by default python3's, or else that of .venv.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)

for python in ${PYTHON:+"$PYTHON"} python3 "$root/.venv/bin/python"; do
  if "$python" -c 'import importlib.util as u; exit(not u.find_spec("torch"))' 2>/dev/null; then
    exec "$python" "$root/tests/gpu/check.py" "$@"
  fi
  [ -z "${PYTHON:-}" ] || break
done
echo "run.sh: ${PYTHON:-python3} has no torch. Set PYTHON to a Python that has." >&2
exit 2
