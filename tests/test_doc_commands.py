"""The commands in the manual, the recipes and the help run, on small stand-ins."""

import itertools
import json
import re
import shlex
import shutil

import open_clip
import pytest
import torch

from hvdclip.cli.main import COMMANDS, main
from hvdclip.config.yaml_files import read_yaml
from tests.data.files import make_pairs, sound, tone, write_files, write_shards
from tests.datasets import write_model
from tests.evaluation.labelled import command, rows_of, write_data, write_table
from tests.jobs import HVDCLIP, ROOT, require, run
from tests.models.backbones import write_backbone
from tests.models.folders import train, write_folder, write_sounds
from tests.multitask.corpus import write_coca
from tests.test_docs import PAGES, RECIPES, blocks
from tests.text.encoders import write_encoder, write_tables

# These take minutes, or need a running job or a cluster. The tests under `launcher` run them.
ELSEWHERE = ("install-horovod", "doctor", "demo", "drill", "scale", "stop")
MODELS = {
    "ViT-B-32(-quickgelu)?": "local-dir:vit",
    "coca_ViT-B-32": "local-dir:coca",
    "hf:google/siglip.*": "hf:siglip",
    "hf:laion/clap.*": "hf:clap",
    "hf:(intfloat|sentence-transformers)/.*": "hf:encoder",
    r"timm:resnet18.*\+.*": "timm:test_resnet+hf:distilbert",
    r"timm:[^+]*\.\w+": "timm:test_resnet",
    "hf:facebook/dinov2.*": "hf:dinov2",
    "hf:openai/whisper.*": "hf:whisper",
}
SMALL_VALUES = {"-np": "1", "--min-np": "1", "--max-np": "1", "-H": "localhost:1", "--step": "2"}
SHORT = "--epochs 1 --global-batch-size 8 --batch-size 4 --workers 1 --warmup 0.5"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A working folder with everything that the commands take for granted."""
    require("horovod", "pycocoevalcap")
    folder = tmp_path_factory.mktemp("manual")
    write_data(folder / "source")
    rows = rows_of(folder / "source/test.csv")[:17]
    for name in ("pairs", "train", "val"):
        write_table(folder / f"{name}.csv", rows)
    questions = [[path, "which colour?", label] for path, _, label in rows[1:]]
    write_table(folder / "questions.csv", [["filepath", "question", "answer"], *questions])
    coco = json.loads((folder / "source/captions.json").read_text())
    for image in coco["images"]:
        image["file_name"] = str(folder / "source" / image["file_name"])
    tones = {f"{n % 2}/{n}.wav": sound(tone(8000, 0.3 + n / 50), 8000) for n in range(16)}
    write_files(folder / "esc50", tones)
    for name in ("sounds", "held-out"):
        sounds = [[f"esc50/{x}", f"tone {x}"] for x in tones]
        write_table(folder / f"{name}.csv", [["filepath", "title"], *sounds])
    clap_shards = write_sounds(folder / "tagged", count=24)
    copies = {
        "source/pictures": ["labelled", "pets", "fashion-mnist", "fashion", "shoes"],
        "source/pictures/test": ["imagenet/val"],
        "source/pictures/test/red": ["unlabelled"],
        "esc50": ["ESC-50/audio"],
        clap_shards / "train": ["clotho/train", "clotho/valid", "audiocaps/train"],
        write_shards(folder / "shards", make_pairs(16), 8): ["cc3m"],
    }
    for original, names in copies.items():
        for name in names:
            shutil.copytree(folder / original, folder / name)
    shutil.copy(rows[1][0], folder / "kite.png")
    (folder / "ESC-50/meta").mkdir()
    folds = [[x, 1 + n // 8, x[0]] for n, x in enumerate(tones)]
    write_table(folder / "ESC-50/meta/esc50.csv", [["filename", "fold", "target"], *folds])
    for kind in ("dinov2", "whisper"):
        write_backbone(folder / kind, kind)
    tables = write_tables(folder / "source", 16)
    texts = tables["ragged"].read_text()
    shutil.copy(tables["binary"], folder / "scored.jsonl")
    suite = "tasks: [{task: retrieval, data: pairs.csv}, {task: zeroshot, data: pets/test}]"
    write_files(
        folder,
        {f"{x}.jsonl": texts for x in ("pairs", "train", "val", "test", "held-out")}
        | {f"{x}captions_val2017.json": json.dumps(coco) for x in ("", "coco/annotations/")}
        | {"templates.txt": "a {c}\n", "answers.txt": "red\nblue\n", "suite.yaml": suite}
        | {"run.yaml": "model: local-dir:vit\ntrain-data: pairs.csv\nepochs: 1\n"}
        | {"script.py": blocks(ROOT / "docs/own-model.md", "python")[0]}
        | {"hosts.txt": "localhost:1\n", "hosts.sh": "#!/bin/sh\necho localhost:1\n"},
    )
    (folder / "hosts.sh").chmod(0o700)
    (folder / "launch").symlink_to(ROOT / "launch")
    vit = write_model(folder / "vit")
    torch.save(open_clip.create_model(vit).state_dict(), folder / "b32_400m.pt")
    for kind in ("siglip", "clap", "distilbert"):
        write_folder(folder / kind, kind)
    write_encoder(folder / "encoder"), write_coca(folder / "coca")
    pretrained = ["--pretrained", folder / "b32_400m.pt"]  # So that it keeps its start.
    train(vit, folder / "pairs.csv", folder / "source/run", *pretrained)
    train(vit, folder / "pairs.csv", folder / "logs/exact", "--bitwise")
    return folder


def commands_in(text):
    """The words after `hvdclip`."""
    for line in text.replace("\\\n", " ").splitlines():
        if found := re.search(rf"\bhvdclip ((?:{'|'.join(COMMANDS)})\b.*)", line):
            words = shlex.split(found[1], comments=True)
            if words[0] not in ELSEWHERE and "--backend" not in words:
                yield words


def made_small(words):
    """With one worker, two shards, a tiny model and two steps."""
    words = [re.sub(r"\{00000\.\.\d+\}", "{00000..00001}", x) for x in words]
    words = [SMALL_VALUES.get(flag, x) for flag, x in zip(["", *words], words, strict=False)]
    given = dict(itertools.pairwise(words))
    recipe = read_yaml(given["--config"], "a recipe") if "--config" in given else {}
    if "model" in recipe and "--model" not in given:
        names = recipe["model"]
        words += ["--model", *(names if isinstance(names, list) else [names])]
    for pattern, stand_in in MODELS.items():
        words = [stand_in if re.fullmatch(pattern, x) else x for x in words]
    if "pretrained" in recipe:
        words += ["--pretrained", "b32_400m.pt"]
    if "--resume" in words:
        return words + ["--epochs", "2"] * ("--amend" in words)
    return words + SHORT.split() * (given.get("--", words[0]) == "train")


def run_all(text, files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work", symlinks=True))
    for words in map(made_small, commands_in(text)):
        for name in (x for x in words if x.startswith("logs/vit-b")):
            if not (tmp_path / "work" / name).exists():
                shutil.copytree(files / "source/run", name)
        if words[0] == "launch":
            assert "Traceback" not in run(*HVDCLIP, *words, env={"HF_HUB_OFFLINE": 1})
        else:
            command(*words)


# The commands of extending.md need its Python too, and test_extending.py runs both.
TEXTS = {x.name: "".join(blocks(x, "sh")) for x in PAGES if x.name != "extending.md"}
TEXTS |= {x.name: re.sub(r"(?m)^#", "", x.read_text()) for x in RECIPES}


@pytest.mark.parametrize("name", [name for name, text in TEXTS.items() if any(commands_in(text))])
def test_a_page_or_a_recipe(files, tmp_path, monkeypatch, name):
    run_all(TEXTS[name], files, tmp_path, monkeypatch)


@pytest.mark.parametrize("name", [x for x in COMMANDS if x not in ELSEWHERE])
def test_the_example_in_the_help(files, tmp_path, monkeypatch, capsys, name):
    with pytest.raises(SystemExit):
        main([name, "--help"])
    example = capsys.readouterr().out.partition("Example")[2].partition("\n\n")[0]
    assert any(commands_in(example))
    run_all(example, files, tmp_path, monkeypatch)
