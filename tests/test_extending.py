"""A format and a modality from outside the package, as docs/extending.md shows them."""

import dataclasses
import importlib
import io
import json
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import hvdclip
from hvdclip.config.data import ReadConfig
from hvdclip.config.model import ModelConfig
from hvdclip.data.check.summary import summarize
from hvdclip.data.formats import registry as formats
from hvdclip.data.formats.folders import FolderFormat
from hvdclip.data.modalities import registry as modalities
from hvdclip.data.opening import open_dataset
from hvdclip.evaluation import registry as tasks
from hvdclip.losses import registry as losses
from hvdclip.models.modalities import other_modalities, reader_of
from hvdclip.models.registry import build_model
from hvdclip.report.thumbnails import Thumbnails
from tests.data.files import sound, write_files, write_tar
from tests.datasets import write_model
from tests.evaluation.labelled import command
from tests.jobs import HVDCLIP, ROOT, horovodrun, run
from tests.runs import assert_same_run, records

PAGE = (ROOT / "docs/extending.md").read_text()
MODULE, DATA, MORE = re.findall(r"(?ms)^```python\n(.*?)^```", PAGE)


@pytest.fixture(autouse=True)
def terrain(tmp_path, monkeypatch):
    """The page's module and data in the working folder. What a test registers ends with it."""
    for owner, name in [
        (formats, "_users"),
        (modalities, "_users"),
        (modalities, "_by_suffix"),
        (tasks, "_TASKS"),
        (losses, "_LOSSES"),
    ]:
        monkeypatch.setattr(owner, name, dict(getattr(owner, name)))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("terrain.py").write_text(MODULE)
    exec(DATA, {})
    yield
    sys.modules.pop("terrain", None)


def opened(spec, **options):
    return open_dataset(str(spec), ReadConfig(**options))


def test_the_pages_commands(capsys):
    Path("terrain.py").write_text(MODULE + MORE)
    lines = "".join(re.findall(r"(?ms)^```sh\n(.*?)^```", PAGE)).replace("\\\n", " ")
    for line in lines.splitlines():
        command(*shlex.split(line)[1:])
    output = capsys.readouterr().out
    for shown in ("survey file", "24 usable, 0 bad", "0 elevation files", "acc1", "mean_cosine"):
        assert shown in output
    assert Image.open("sheet.png").getextrema()[0][0] < 50
    assert [x["samples"] for x in records(Path("logs/terrain"))] == [8] * 4
    assert len(records(Path("logs/margin"))) == 2
    thumbnails = Thumbnails({"data": "tiles", "split": "val"}, {})
    assert Image.open(io.BytesIO(thumbnails.jpeg({"id": 1, "key": "1.hgt"}))).size == (32, 32)


def test_two_workers_train_on_it_as_one_does(tmp_path):
    Path("tiles/5.hgt").write_bytes(b"not a square")
    words = ["train", "--model", write_model(tmp_path / "model"), "--train-data", "tiles"]
    words += ["--dataset-type", "terrain:read_survey", "--precision", "fp64", "--steps", 3]
    words += ["--global-batch-size", 8, "--max-bad-fraction", 0.5, "--name"]
    command(*words, "one")
    run(*horovodrun(2), *HVDCLIP, *words, "two", env={"PYTHONPATH": tmp_path})
    assert_same_run(Path("logs/two"), Path("logs/one"))
    (bad,) = records(Path("logs/two"), "events", "bad_sample")
    assert bad["row"] == "row 6" and "elevation file cannot be decoded" in bad["reason"]


def test_an_installed_plugin_needs_no_flag(tmp_path):
    about = {
        "METADATA": "Name: terrain\nVersion: 1\n",
        "entry_points.txt": "[hvdclip.plugins]\nterrain = terrain\n",
    }
    write_files(tmp_path / "terrain-1.dist-info", about)

    def check(*words, code=0):
        return run(*HVDCLIP, "check", *words, env={"PYTHONPATH": tmp_path}, code=code, fresh=True)

    found = json.loads(check("tiles", "--json"))
    assert (found["modality"], found["samples"], len(found["classes"])) == ("elevation", 24, 3)
    assert "auto, survey, webdataset" in check("tiles", "--dataset-type", "typo", code=2)
    Path("terrain.py").write_text("import no_such_library")
    assert "the plugin terrain (terrain) cannot be imported" in check("tiles", code=2)


def test_a_scripts_own_functions_reach_the_loader_processes():
    tiles = {f"{n}.hgt": Path(f"tiles/{n}.hgt").read_bytes() for n in range(4)}
    write_tar(Path("0.tar"), tiles | {f"{n}.txt": "a tile" for n in range(4)})
    script = "from hvdclip.cli.main import main\n"
    script += "for x in ('tiles', '0.tar'): main(['check', x, '--workers', '2'])"
    Path("terrain.py").rename("script.py").write_text(MODULE + script)
    output = run(sys.executable, "script.py", fresh=True)
    assert "24 usable, 0 bad" in output and "4: 4 usable, 0 bad" in output


def test_an_index_is_made_again_when_the_code_or_the_suffixes_change():
    write_files(Path("loose"), {"a/0.hgt": bytes(8), "a/1.hgt": bytes(8), "b/0.wav": b"x"})
    assert opened("loose").info.modality == "audio"
    module = importlib.import_module("terrain")
    assert opened("loose").info.modality == "elevation"
    before = opened("tiles")
    Path("terrain.py").write_text(MODULE.replace("tile.text", "tile.text.upper()"))
    importlib.reload(module)
    after = opened("tiles")
    assert after.read(0).texts == ("PLAIN NUMBER 0",)
    assert before.info.fingerprint != after.info.fingerprint


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


FRAMES = np.random.default_rng(0).integers(0, 256, (5, 20, 24, 3), np.uint8)
WAVE = np.random.default_rng(0).integers(-9000, 9000, 4000, np.int16)


@pytest.mark.parametrize(
    ("read_as", "decoded", "content", "size"),
    [
        ("image", FRAMES[0], png(FRAMES[0]), "width"),
        ("video", FRAMES, tuple(map(png, FRAMES)), "frames"),
        ("audio", (WAVE, 8000), sound(WAVE, 8000), "seconds"),
        ("text", "three short words", "three short words", "text_words"),
    ],
    ids=["image", "video", "audio", "text"],
)
def test_a_tower_reads_it_as_it_reads_its_own(tmp_path, read_as, decoded, content, size):
    hvdclip.register_modality("other", suffixes="hgt", read_as=read_as)(lambda _: decoded)
    name = "tiny-audio" if read_as == "audio" else write_model(tmp_path / "model")
    model = build_model(ModelConfig(model=name))
    assert "other" in other_modalities(model, texts=True)
    assert ("other" in other_modalities(model, texts=False)) == (read_as != "text")
    vectors = []
    for modality, given in [("other", b"anything"), (read_as, content)]:
        tower = reader_of(model, modality, ReadConfig(frames=3, views=2)).a
        vectors.append(tower.embed(tower.collate([tower.transform()(given, None)])))
        assert tower.has_views == (read_as == "video")
    torch.testing.assert_close(*vectors)
    found = summarize(opened("tiles"), workers=0, limit=2)
    assert found["samples"] == 2 and size in found["sizes"]


def with_rows(*rows):
    Path("data.bin").write_bytes(b"\0")
    hvdclip.register_format("rows")(lambda _: (x() if callable(x) else x for x in rows))
    return opened("data.bin", dataset_type="rows")


def test_keys_count_by_name_and_not_by_order():
    row = {"score": np.float32(0.5), "negative": ("n", "m"), "positive": "p", "anchor": "a"}
    sample = with_rows(row).read(0)
    assert (sample.content, sample.texts, sample.negatives) == ("a", ("p",), ("n", "m"))
    assert sample.score == 0.5
    held = with_rows({"label": np.array([0, 2]), "content": b"RIFF", "file": Path("x.wav")})
    assert (held.info.modality, held.read(0).content) == ("audio", b"RIFF")
    assert held.read(0).labels == (0, 2) and held.info.multi_label


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"file": "a.png", "title": "x"}], "row 1.*keys.*title.*Yield dicts"),
        ([("a.png", "x")], "row 1.*is a tuple"),
        ([{"anchor": "a"}, {"anchor": "b", "label": 1}], "row 2.*the first had"),
        ([{"anchor": "a", "positive": object()}], "row 1.*a value is a object"),
        ([{"anchor": "a"}, lambda: 1 / 0], "row 2.*ZeroDivisionError"),
    ],
)
def test_a_wrong_row_gets_one_message(rows, message):
    with pytest.raises(hvdclip.UserError, match=message):
        with_rows(*rows)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: hvdclip.register_format("csv"), "hvdclip's own"),
        (lambda: hvdclip.register_format(with_rows), "needs a name"),
        (lambda: hvdclip.register_format("x")(dict), "no plain function"),
        (lambda: hvdclip.register_modality("x", suffixes="png", read_as="image"), "for image"),
        (lambda: hvdclip.register_modality("x", suffixes="txt", read_as="text"), "for captions"),
        (lambda: hvdclip.register_modality("x", suffixes="nii.gz", read_as="image"), "last dot"),
        (lambda: hvdclip.register_modality("x", suffixes="x", read_as="smell"), "Use one of"),
        (lambda: opened("tiles", dataset_type="terrain:decode_elevation"), "is no format"),
        (lambda: opened("tiles", modality="terrain:read_survey"), "is no modality"),
        (lambda: command("check", "tiles", "--dataset-type", "survey"), "one of auto, webdataset"),
    ],
)
def test_a_wrong_registration_gets_one_message(mistake, message):
    with pytest.raises(hvdclip.UserError, match=message):
        mistake()


def test_a_format_of_ours_may_claim_a_folder_before_its_tables_are_looked_at(monkeypatch):
    class Marked(FolderFormat):
        name = "marked"

        def recognises(self, storage, file):
            return storage.find(f"{file.path}/MARK") is not None

        def open(self, request):
            dataset = super().open(request)
            dataset.info = dataclasses.replace(dataset.info, layout=f"marked {request.split}")
            return dataset

    monkeypatch.setattr(formats, "_OURS", (Marked(), *formats._OURS))
    write_files(Path("set"), {"MARK": "", "notes.csv": "a,b\nc,d\n", "x/0.png": png(FRAMES[0])})
    assert open_dataset("set", ReadConfig(), split="val").info.layout == "marked val"
