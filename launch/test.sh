#!/usr/bin/env bash
# Runs setup.sh and then the tests, two files at a time. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
EXTRAS=dev launch/setup.sh
export PATH="${VENV:-$PWD/.venv}/bin:$PATH"
exec pytest --numprocesses 2 --dist loadfile "$@"
