"""The process behind `device.call`. Loader processes import this module again, so it is small."""

import importlib
import json
import sys
from pathlib import Path

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    module, name, arguments = json.loads((folder / "call.json").read_text())
    answer = getattr(importlib.import_module(module), name)(*arguments)
    (folder / "answer.json").write_text(json.dumps(answer))
