"""Records what a release offers, and runs that it begins on its defaults.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/releases/record.py tests/samples/release-NAME

The folder must hold `runs.json`, and the models and the data that it names.
"""

import argparse
import inspect
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import hvdclip
from hvdclip.cli.main import COMMANDS, main


class _Parsed(Exception):
    pass


def flags_of(command):
    """For each spelling, how many values it takes and, if they are listed, which."""
    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True) as parse:
        parse.side_effect = _Parsed
        try:
            main([command, "--help"])
        except _Parsed:
            actions = parse.call_args.args[0]._actions
    return {
        spelling: [str(x.nargs), *(x.metavar or "").split("|")]
        for x in actions
        for spelling in x.option_strings or [x.dest]
    }


def arguments_of(function):
    """In order, as `name`, `name=default` and `*name`, after the kind of each."""
    parameters = inspect.signature(function).parameters.values()
    return [f"{x.kind.name} {x.replace(annotation=x.empty)}" for x in parameters]


def callables_of(name):
    thing = getattr(hvdclip, name)
    if not inspect.isclass(thing):
        return {name: arguments_of(thing)}
    own = [x for x in reversed(thing.__mro__) if x.__module__.startswith("hvdclip.")]
    methods = {k: x for kind in own for k, x in vars(kind).items() if inspect.isfunction(x)}
    public = {k for k in methods if not k.startswith("_") or k in ("__init__", "__call__")}
    return {name: []} | {f"{name}.{k}": arguments_of(methods[k]) for k in sorted(public)}


def surface():
    names = {k: x for name in hvdclip.__all__ for k, x in callables_of(name).items()}
    return {"commands": {x: flags_of(x) for x in COMMANDS}, "names": names}


def record_run(name, flags):
    """Stops after two steps. `reached` holds the weights after all of them."""
    words = ["train", *flags.split(), "--logs"]
    main([*words, f"begun/{name}", "--stop-at-step", "2"])
    with tempfile.TemporaryDirectory() as logs:
        main([*words, logs])
        weights = max(Path(logs).glob("*/checkpoints/step_*/model.safetensors"))
        shutil.copy(weights, f"reached/{name}.safetensors")
    for path in Path("begun", name).glob("*/*"):
        if path.name in ("lease", "tensorboard"):  # They name this machine.
            shutil.rmtree(path)
        elif path.name == "events.jsonl":
            path.write_text("".join(x for x in path.open() if '"host"' not in x))


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    lines = (
        f"{json.dumps(kind)}: {{\n"
        + ",\n".join(f"  {json.dumps(k)}: {json.dumps(x)}" for k, x in part.items())
        + "\n}"
        for kind, part in surface().items()
    )
    Path("surface.json").write_text("{" + ", ".join(lines) + "}\n")
    os.makedirs("reached", exist_ok=True)
    for name, flags in json.loads(Path("runs.json").read_text()).items():
        record_run(name, flags)
