import csv
import shutil
from html.parser import HTMLParser

import pytest

from hvdclip.cli.main import main
from hvdclip.errors import UserError
from tests.jobs import HVDCLIP, require, run
from tests.runs import records

HOSTILE = '<script>alert("$x^{")</script><img src=x>'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_report_is_self_contained_and_text_stays_text(training, tmp_path):
    data = shutil.copytree(training.data.parent, tmp_path / "data")
    rows = [[f"{n}.png", f"{n} {HOSTILE}", f"<b>{n % 3}"] for n in range(60)]
    with (data / "val.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["filepath", "title", "label"], *rows])
    (data / "200.png").write_text("<html>")
    flags = ["--train-data", data / "pairs.csv", "--steps", 8, "--val-data", data / "val.csv"]
    flags += ["--zeroshot-data", data / "val.csv"]
    folder = training.here(tmp_path / "<i>run", *flags, "--stop-at-step", 4)
    training.here(folder, *flags)
    main(["report", str(folder), str(training.reference()), "--output", str(tmp_path / "r.html")])
    page = Page(tmp_path / "r.html")
    assert not {"script", "b", "iframe"} & {tag for tag, _ in page.tags}
    links = [x.get("src") or x.get("href") for _, x in page.tags if {"src", "href"} & x.keys()]
    assert all(link.startswith("data:") for link in links)
    assert sum(link.startswith("data:image/jpeg") for link in links) == 48
    expected = [HOSTILE, "<i>run", "<b>2", "line 202", "resumed", "val_loss", "allreduce"]
    assert [x for x in [*expected, training.reference().name] if x not in page.text] == []
    shutil.rmtree(data)
    main(["report", str(folder)])
    assert ".png" in Page(folder / "report.html").text
    with pytest.raises(UserError, match="is not a run folder"):
        main(["report", str(tmp_path)])


def leveldb_records(content):
    """W&B's offline file: a 7-byte header, then records cut into chunks within 32 KB blocks."""
    at, record = 7, b""
    while at + 7 <= len(content):
        if (room := -at % 32768) and room < 7:
            at += room
            continue
        length, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        record += content[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4):  # Whole, or last.
            yield record
            record = b""


def test_wandb_gets_one_run_through_a_resume(training, tmp_path):
    require("wandb")
    from wandb.proto.wandb_internal_pb2 import Record

    folder = tmp_path / "run"
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": tmp_path}
    for last in (3, 6):
        flags = ["--report-to", "tensorboard,wandb", "--stop-at-step", last]
        run(*HVDCLIP, *training.words(folder, *flags), env=env)
    files = sorted(folder.glob("wandb/offline-run-*/*.wandb"))
    assert len(files) == 2 and files[0].name == files[1].name
    points = []
    for file in files:
        for raw in leveldb_records(file.read_bytes()):
            items = Record.FromString(raw).history.item
            if row := {x.key or x.nested_key[0]: float(x.value_json) for x in items}:
                points.append((row["step"], row["train/loss"]))
    assert points == [(x["step"], x["loss"]) for x in records(folder)]
