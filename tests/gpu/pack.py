"""Downloads what `run.sh --wheels DIR` needs on a machine that has the usual libraries.

python tests/gpu/pack.py DIR [--python-version 3.12] [--machine x86_64]
"""

import argparse
import email
import platform
import subprocess
import sys
import zipfile
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

# With their own requirements, these are most of the bytes, and a GPU machine has them already.
THERE = {"torch", "torchvision", "transformers", "scikit-learn", "pyarrow"}
THERE |= {"numpy", "scipy", "pillow", "huggingface-hub", "safetensors", "regex", "pyyaml"}


def requirements_of(wheel, python_version):
    with zipfile.ZipFile(wheel) as archive:
        name = next(x for x in archive.namelist() if x.split("/")[1:] == ["METADATA"])
        lines = email.message_from_bytes(archive.read(name)).get_all("Requires-Dist", [])
    target = {"python_version": python_version, "python_full_version": f"{python_version}.0"}
    requirements = map(Requirement, lines)
    return [x for x in requirements if not x.marker or x.marker.evaluate(target | {"extra": ""})]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--python-version", default=".".join(platform.python_version_tuple()[:2]))
    parser.add_argument("--machine", default=platform.machine())
    options = parser.parse_args()
    download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", options.folder]
    target = ["--only-binary", ":all:", "--python-version", options.python_version]
    for tag in ("manylinux_2_28", "manylinux_2_27", "manylinux_2_17", "manylinux2014"):
        target += ["--platform", f"{tag}_{options.machine}"]
    lines = Path(__file__).with_name("requirements.txt").read_text().splitlines()
    wanted, done = [Requirement(x) for x in lines if not x.startswith("#")], set(THERE)
    while wanted := [x for x in wanted if canonicalize_name(x.name) not in done]:
        names = [f"{x.name}{x.specifier}" for x in wanted]
        subprocess.run([*download, *target, *names], check=True)
        done |= {canonicalize_name(x.name) for x in wanted}
        wheels = options.folder.glob("*.whl")
        wanted = [x for wheel in wheels for x in requirements_of(wheel, options.python_version)]
    subprocess.run([*download, "--no-binary", "horovod", "horovod==0.28.1"], check=True)
    megabytes = sum(x.stat().st_size for x in options.folder.iterdir()) / 1e6
    print(f"{options.folder} holds {megabytes:.1f} MB.")


if __name__ == "__main__":
    main()
