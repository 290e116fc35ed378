#!/usr/bin/env bash
# Makes a virtual environment that sees every package of another Python, such as a cluster's own
# with its torch. Installing into the new environment leaves that Python unchanged.
#
#   launch/overlay.sh PYTHON FOLDER
#
# `venv --system-site-packages` does not work if that Python is a virtual environment itself.
set -euo pipefail
python=${1:?give a Python and a folder} folder=${2:?give a Python and a folder}

if "$python" -c 'import pip' 2>/dev/null; then
  "$python" -m venv --without-pip "$folder"
else
  "$python" -m venv "$folder"
fi
packages=$("$folder/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
"$python" - "$packages" >"$packages/underlay.pth" <<'PYTHON'
import sys

# Environment modules use PYTHONPATH, which would hide what is installed here.
print(f"import sys; sys.path.insert(0, {sys.argv[1]!r})")
for path in sys.path:
    if path.endswith("-packages"):
        print(f"import site; site.addsitedir({path!r})")
PYTHON
