"""Datasets on the Hugging Face Hub, as `hf:OWNER/NAME[@REVISION][:CONFIG]`, and their cards."""

from __future__ import annotations

import glob
import re
from typing import Any

import yaml

from hvdclip.data.formats import splits
from hvdclip.data.io.retries import NoSuchData
from hvdclip.errors import UserError

_NAME = re.compile(r"hf:([\w.-]+(?:/[\w.-]+)?)(?:@([^:]+))?(?::(.+))?")
_FRONT_MATTER = re.compile(r"\s*---\n(.*?)\n---", re.DOTALL)


def is_hub_name(spec: str) -> bool:
    return bool(_NAME.fullmatch(spec))


def download(spec: str, split: str | None) -> tuple[str, list[str]]:
    """The local copy's folder, and the paths in it of what is to be read."""
    name, revision, config = _NAME.findall(spec)[0]
    folder = _fetch(name, revision, ["README.md"])
    try:
        with open(f"{folder}/README.md", encoding="utf-8", errors="replace") as card:
            configs = configs_in(card.read())
    except FileNotFoundError:
        configs = {}
    if not configs and not config:
        folder = _fetch(name, revision, None)
        return folder, [folder]
    patterns = _patterns(_choose(configs, config, spec), split, spec)
    folder = _fetch(name, revision, patterns)
    found = (glob.glob(f"{glob.escape(folder)}/{x}", recursive=True) for x in patterns)
    if not (paths := list(dict.fromkeys(path for each in found for path in sorted(each)))):
        raise UserError(
            f"{spec} has no file {patterns[0]}, which its card names. Download it yourself."
        )
    return folder, paths


def configs_in(card: str) -> dict[str, dict[str, Any]]:
    """The variants that a dataset's README.md lists, by name."""
    try:
        front = _FRONT_MATTER.match(card)
        return (
            {str(x["config_name"]): x for x in yaml.safe_load(front[1])["configs"]} if front else {}
        )
    except (yaml.YAMLError, KeyError, TypeError):
        return {}


def _choose(configs: dict[str, dict[str, Any]], wanted: str, spec: str) -> dict[str, Any]:
    usual = [x for name, x in configs.items() if name == "default" or x.get("default")]
    if wanted in configs or (not wanted and (usual or len(configs) == 1)):
        return configs[wanted] if wanted else (usual or list(configs.values()))[0]
    start = spec.removesuffix(f":{wanted}")
    choices = ", ".join(f"{start}:{x}" for x in list(configs)[:10]) or start
    problem = f"has no config {wanted!r}" if wanted else "has several configs"
    raise UserError(f"{start} {problem}. Give one of {choices}.")


def _patterns(config: dict[str, Any], split: str | None, spec: str) -> list[str]:
    folder = f"{config['data_dir']}/" if "data_dir" in config else ""
    entries = _listed(config.get("data_files", "**"))
    named = {str(x["split"]): x["path"] for x in entries if isinstance(x, dict)}
    if len(named) > 1:
        known = {name: x for name in named if (x := splits.split_of_row(name))}
        chosen = splits.chosen(known.values(), split)
        if len(names := [x for x in known if known[x] == chosen]) != 1:
            raise UserError(
                f"{spec} has the splits {', '.join(named)}, and not just one for "
                f"{split or 'train'}. Download it, and give the files of the one to read."
            )
        named = {names[0]: named[names[0]]}
    return [folder + x for each in named.values() or entries for x in _listed(each)]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _fetch(name: str, revision: str, patterns: list[str] | None) -> str:
    from huggingface_hub import snapshot_download

    try:
        return str(
            snapshot_download(
                name, repo_type="dataset", revision=revision or None, allow_patterns=patterns
            )
        )
    except Exception as error:  # Which ones depends on the library's version and HTTP client.
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise NoSuchData(
            f"cannot download the dataset {name}: {cause}. Check the name, and run `hf auth login` "
            "if it is gated."
        ) from None
