"""What `hvdclip train` makes of the same pairs, however and wherever they are stored."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import load_file

from hvdclip.cli.main import main
from hvdclip.errors import JobStop, UserError
from tests.data.files import make_pairs, members_of, write_files, write_shards, write_table
from tests.data.servers import FAULTS, TIMEOUT, serve_http, serve_s3
from tests.datasets import write_model
from tests.jobs import HVDCLIP, horovodrun, run

PAIRS = make_pairs(100)


class Run:
    def __init__(self, folder, name, data, *flags):
        self.folder = folder / "logs" / name
        words = ["train", "--model", write_model(folder / "model"), "--train-data", data, *flags]
        words += ["--global-batch-size", 20, "--epochs", 2, "--precision", "fp64"]
        words += ["--logs", folder / "logs", "--name", name, "--report-to", "none"]
        self.words = list(map(str, words))

    def train(self):
        assert main(self.words) == 0
        return self

    def records(self, name):
        return list(map(json.loads, (self.folder / f"{name}.jsonl").read_text().splitlines()))

    def steps(self, *fields):
        return [[step[field] for field in fields] for step in self.records("metrics")]

    def bad_samples(self):
        events = [x for x in self.records("events") if x["event"] == "bad_sample"]
        return [(x["step"], x["id"], x["row"], x["reason"]) for x in events]

    def weights(self):
        return load_file(max(self.folder.glob("checkpoints/step_*")) / "model.safetensors")

    def distance(self, other):
        theirs = other.weights()
        return max(abs(mine - theirs[name]).max() for name, mine in self.weights().items())


@pytest.fixture(scope="module")
def from_disk(tmp_path_factory):
    folder = tmp_path_factory.mktemp("disk")
    return Run(folder, "disk", write_shards(folder / "shards", PAIRS, 33)).train()


def test_any_format_gives_the_same_run(tmp_path, from_disk):
    table = write_table(tmp_path / "table", PAIRS, delimiter=";")
    rows = [{"filepath": f"img/{n}.jpg", "title": caption} for n, (_, caption) in enumerate(PAIRS)]
    coco = {
        "images": [{"id": n, "file_name": row["filepath"]} for n, row in enumerate(rows)],
        "annotations": [{"image_id": n, "caption": row["title"]} for n, row in enumerate(rows)],
    }
    files = {"t.jsonl": "\n".join(map(json.dumps, rows)), "coco.json": json.dumps(coco)}
    write_files(table.parent, files)
    pictures, captions = zip(*PAIRS, strict=True)
    pq.write_table(pa.table({"jpg": pictures, "caption": captions}), tmp_path / "t.parquet")
    halves = write_shards(tmp_path / "a", PAIRS[:41], 7), write_table(tmp_path / "b", PAIRS[41:])
    formats = {
        "csv": table,
        "jsonl": table.with_name("t.jsonl"),
        "coco": table.with_name("coco.json"),
        "parquet": tmp_path / "t.parquet",
        "folder": write_files(tmp_path / "folder", members_of(PAIRS)),
        "mixture": "{}::{}".format(*halves),
    }
    for name, data in formats.items():
        other = Run(tmp_path, name, data).train()
        assert other.steps("batch_digest", "loss") == from_disk.steps("batch_digest", "loss"), name
        assert other.distance(from_disk) == 0, name


@pytest.mark.parametrize("serve", [serve_http, serve_s3])
def test_a_failing_server_gives_the_run_from_disk(tmp_path, from_disk, serve):
    with serve(write_shards(tmp_path / "shards", PAIRS, 33)) as server:
        data = f"{server.url}/{{00000..00003}}.tar"
        flags = ["--remote-timeout", TIMEOUT, "--remote-cache-mb", 0]
        assert main(["check", data, "--limit", "1"]) == 0  # Indexed, so the faults hit training.
        server.fail_every(12)
        remote = Run(tmp_path, "remote", data, *flags).train()
    assert all(server.fired[fault] for fault in FAULTS), server.fired
    assert remote.steps("batch_digest", "loss") == from_disk.steps("batch_digest", "loss")
    assert remote.distance(from_disk) == 0 and not remote.bad_samples()


def test_bad_samples_give_the_same_weights_at_1_and_3_workers(tmp_path, from_disk):
    pairs = list(PAIRS)
    pairs[17], pairs[80] = (pairs[17][0][:900], "half a JPEG"), (pairs[80][0], "")
    shards = write_shards(tmp_path / "shards", pairs, 100)
    one, three = Run(tmp_path, "one", shards).train(), Run(tmp_path, "three", shards)
    run(*horovodrun(3), *HVDCLIP, *three.words)
    assert three.steps("world_size") == [[3]] * 10
    assert three.steps("batch_digest", "samples") == one.steps("batch_digest", "samples")
    assert sum(samples for (samples,) in one.steps("samples")) == 196
    assert three.distance(one) < 1e-9 < 1e-5 < one.distance(from_disk)
    assert three.bad_samples() == one.bad_samples()
    assert sorted(row for _, _, row, _ in one.bad_samples()) == ["000017"] * 2 + ["000080"] * 2


def test_too_many_bad_samples_save_and_stop(tmp_path):
    pairs = [(picture if n % 3 else b"", caption) for n, (picture, caption) in enumerate(PAIRS)]
    stopped = Run(tmp_path, "stopped", write_shards(tmp_path / "shards", pairs, 100))
    with pytest.raises(JobStop, match="--max-bad-fraction"):
        stopped.train()
    last = len(stopped.steps())
    assert last < 10 and (stopped.folder / f"checkpoints/step_{last:08d}").is_dir()


def test_labels_are_trained_on_like_the_captions_that_templates_make(tmp_path, caplog):
    names = ["sea lion", "gull"]
    images = {f"classes/n0000000{n // 10}/{n:02}.jpg": x for n, (x, _) in enumerate(PAIRS[:20])}
    rows = [
        {"filepath": path, "title": [f"a {names[n // 10]}", f"the {names[n // 10]}."]}
        for n, path in enumerate(images)
    ]
    files = {"templates": "a {c}\nthe {}.\n", "names": "n00000001 gull, mew\nn00000000 sea lion\n"}
    write_files(tmp_path, images | files | {"pairs.jsonl": "\n".join(map(json.dumps, rows))})
    flags = ["--templates", tmp_path / "templates", "--classnames", tmp_path / "names"]
    with pytest.raises(UserError, match="give --templates"):
        Run(tmp_path, "bare", tmp_path / "classes").train()
    held_out = ["--val-data", tmp_path / "classes"]
    labelled = Run(tmp_path, "labelled", tmp_path / "classes", *flags, *held_out).train()
    assert labelled.records("results")[0]["details"]["samples"] == 20
    assert "does nothing" not in caplog.text
    captioned = Run(
        tmp_path, "pairs", tmp_path / "pairs.jsonl", *flags, "--stop-at-step", 1
    ).train()
    assert "--templates does nothing" in caplog.text
    write_files(tmp_path, {"templates": "one {c}\n"})
    assert Run(tmp_path, "pairs", tmp_path / "pairs.jsonl").train().distance(labelled) == 0
    assert captioned.steps("loss") == labelled.steps("loss")
    with pytest.raises(UserError, match="the data has changed"):
        labelled.train()
