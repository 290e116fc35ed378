"""`hvdclip eval` and `hvdclip embed` in one process."""

import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from sklearn.metrics import average_precision_score

import hvdclip
from hvdclip.config.data import ReadConfig
from hvdclip.config.evaluation import TaskConfig
from hvdclip.config.model import ModelConfig
from hvdclip.data.dataset import DatasetInfo
from hvdclip.errors import UserError
from hvdclip.evaluation.features import encoder
from hvdclip.evaluation.features.table import Features
from hvdclip.evaluation.suite import read_suite
from hvdclip.evaluation.tasks.prompts import choose_prompts
from hvdclip.models.open_clip.towers import ImageTower
from hvdclip.models.registry import build_model
from hvdclip.runs.layout import read_records
from tests.data.files import write_tar
from tests.evaluation.labelled import CLASSES, command, read_result, rows_of, write_table

SAMPLES = Path(__file__).parents[1] / "samples" / "evaluation"


@pytest.fixture(scope="module")
def peer(model, data):
    """The test pictures' vectors and a text encoder, through open_clip's own forward passes."""
    built = build_model(ModelConfig(model=model))
    network = built.network.eval().requires_grad_(False)
    pixels = np.stack([np.array(Image.open(row[0])) for row in rows_of(data / "test.csv")[1:]])
    mean, std = (torch.tensor(built.a.preprocess_cfg[x])[:, None, None] for x in ("mean", "std"))
    pictures = (torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255 - mean) / std
    return (
        network.encode_image(pictures, normalize=True),
        lambda texts: network.encode_text(built.b.tokenizer(texts), normalize=True),
    )


def zeroshot_scores(peer, names):
    means = [peer[1]([f"a {name} thing", f"something {name}"]).mean(0) for name in names]
    return peer[0] @ torch.stack([x / x.norm() for x in means]).T


def zeroshot(run, data, spec, *more):
    templates = ["--templates", data / "templates.txt"]
    return run("eval", "--task", "zeroshot", "--data", spec, *templates, *more)


def test_zeroshot_is_the_same_from_every_layout(run, data, peer, tmp_path, capsys):
    rows = rows_of(data / "test.csv")[1:]
    members = [
        member
        for n, (path, _, name) in enumerate(rows)
        for member in [(f"{n}.png", path.read_bytes()), (f"{n}.cls", b"%d" % CLASSES.index(name))]
    ]
    benchmark = tmp_path / "wds"
    (benchmark / "test").mkdir(parents=True)
    write_tar(benchmark / "test/0.tar", members)
    (benchmark / "test/nshards.txt").write_text("1")
    (benchmark / "classnames.txt").write_text("\n".join(CLASSES))
    shutil.copy(data / "templates.txt", benchmark / "zeroshot_classification_templates.txt")
    results = [zeroshot(run, data, data / x) for x in ("test.csv", "pictures")]
    results.append(run("eval", "--task", "zeroshot_classification", "--data", benchmark))
    top = zeroshot_scores(peer, CLASSES).topk(5).indices == (torch.arange(53) % 6)[:, None]
    for result in results:
        assert result["metrics"] == results[0]["metrics"]
        assert result["metrics"]["acc1"] == top[:, 0].sum().item() / 53
        assert result["metrics"]["acc5"] == top.sum().item() / 53
        assert result["templates"] == ["a {c} thing", "something {c}"]
        assert np.sum(result["details"]["confusion"]["counts"]) == result["samples"] == 53
    assert "mean_per_class_recall" in capsys.readouterr().out
    stored = read_result(SAMPLES / "result.json")
    assert set(stored) <= set(result) and set(stored["metrics"]) == set(result["metrics"])


def test_multi_label_zeroshot(run, data, peer):
    tags = [json.loads(row[1]) for row in rows_of(data / "test_tags.csv")[1:]]
    truth = [[name in row for name in "bgr"] for row in tags]
    wanted = average_precision_score(truth, zeroshot_scores(peer, "bgr"))
    metrics = zeroshot(run, data, data / "test_tags.csv")["metrics"]
    assert metrics == {"mean_average_precision": pytest.approx(wanted)}


def test_retrieval_with_several_captions_an_item(run, data, peer):
    result = run("eval", "--task", "retrieval", "--data", data / "captions.json")
    notes = json.loads((data / "captions.json").read_text())["annotations"]
    scores = peer[0] @ peer[1]([x["caption"] for x in notes]).T
    right = torch.arange(53)[:, None] == torch.tensor([x["image_id"] for x in notes])
    for names, side, truth in [
        (["image_to_text_R@10", "text_retrieval_recall@10"], scores, right),
        (["text_to_image_R@10", "image_retrieval_recall@10"], scores.T, right.T),
    ]:
        wanted = truth.gather(1, side.topk(10).indices).any(1).double().mean().item()
        assert [result["metrics"][name] for name in names] == [pytest.approx(wanted)] * 2
    examples = result["details"]["retrievals"]["image_to_text"]
    worst = examples["worst"][0]
    assert worst["query"]["id"] == worst["match"]["id"] != worst["rival"]["id"]
    assert worst["rival"]["text"] == notes[scores[worst["query"]["id"]].argmax()]["caption"]
    assert worst["rank"] > examples["best"][0]["rank"]


def encoding(action):
    """How many images it encodes, and its result."""
    with mock.patch.object(
        ImageTower, "encode", autospec=True, side_effect=ImageTower.encode
    ) as spy:
        result = action()
    return sum(len(call.args[1]["pixels"]) for call in spy.call_args_list), result


def test_a_row_for_each_caption_scores_exactly_like_the_grouped_form(run, data, tmp_path):
    def retrieval(spec):
        return run("eval", "--task", "retrieval", "--data", spec)

    grouped = retrieval(data / "captions.json")
    count, result = encoding(lambda: retrieval(data / "captions.csv"))
    assert count == result["samples"] == 53 and not grouped["notes"]
    assert result["notes"][0].startswith("105 rows hold 53 different images")
    rows = rows_of(data / "captions.csv")[1:]
    shards = [tmp_path / f"{n}.tar" for n in range(len(rows))]
    for shard, (path, caption) in zip(shards, rows, strict=True):  # One key for every image.
        write_tar(shard, {"0.png": path.read_bytes(), "0.txt": caption})
    header = ["filepath", "title"]
    spelled = [[f"{path.parent}/./{path.name}", caption] for path, caption in rows[60:]]
    parts = [write_table(tmp_path / "a.csv", [header, *rows[:60]])]
    parts.append(write_table(tmp_path / "b.csv", [header, *spelled]))
    for other in (result, retrieval(tmp_path / "*.tar"), retrieval(f"{parts[0]}::{parts[1]}")):
        assert (other["metrics"], other["samples"]) == (grouped["metrics"], 53)


def test_equal_captions_are_one_candidate_and_one_query(run, data, peer, tmp_path):
    rows = [["filepath", "title"], *([x[0], x[2]] for x in rows_of(data / "test.csv")[1:])]
    result = run("eval", "--task", "retrieval", "--data", write_table(tmp_path / "a.csv", rows))
    scores, right = peer[0] @ peer[1](CLASSES).T, torch.eye(6).bool()[torch.arange(53) % 6]
    for name, side, truth in [
        ("image_to_text", scores, right),
        ("text_to_image", scores.T, right.T),
    ]:
        ranks = truth.gather(1, side.argsort(1, descending=True)).int().argmax(1).double() + 1
        assert result["metrics"][f"{name}_mean_rank"] == pytest.approx(ranks.mean().item())
        assert result["metrics"][f"{name}_R@1"] == pytest.approx(
            (ranks == 1).double().mean().item()
        )
    assert (result["samples"], result["captions"]) == (53, 6) and "6 of the 6" in result["notes"][0]


def test_validation_merges_repeats_in_files_and_in_a_users_dataset(model, data, tmp_path):
    def validate(name, held_out):
        flags = {"steps": 1, "global_batch_size": 8, "report_to": "none", "workers": 0}
        train = data / "train.csv"
        hvdclip.train(
            model=model, train_data=train, val_data=held_out, logs=tmp_path, name=name, **flags
        )
        return next(read_records(tmp_path / name, "results"))["metrics"]

    grouped = validate("grouped", data / "captions.json")
    assert validate("rows", data / "captions.csv") == grouped
    own = validate("own", [tuple(row) for row in rows_of(data / "captions.csv")[1:]])
    assert own["a_to_b_mean_rank"] == pytest.approx(grouped["image_to_text_mean_rank"])
    assert own["b_to_a_mean_rank"] == pytest.approx(grouped["text_to_image_mean_rank"])


def test_embed_counts_each_sample_once_across_chunks_and_bad_ones(model, data, peer, tmp_path):
    rows = rows_of(data / "test.csv")
    for row in rows[9:17]:  # A whole chunk.
        row[0] = "missing.png"
    words = ["--model", model, "--data", write_table(tmp_path / "a.csv", rows), "--batch-size", 4]
    words += ["--max-bad-fraction", 0.2]
    with mock.patch.object(encoder, "CHUNK_ROWS", 8):
        command("embed", *words, "--output", tmp_path / "out")
    arrays = {path.stem: np.load(path) for path in (tmp_path / "out").glob("*.npy")}
    ids = [*range(8), *range(16, 53)]
    assert arrays["ids"].tolist() == ids and arrays["labels"].tolist() == [x % 6 for x in ids]
    np.testing.assert_allclose(arrays["features"], peer[0][ids], atol=1e-5)
    captions = peer[1]([rows[1 + ids[row]][1] for row in arrays["text_rows"]])
    np.testing.assert_allclose(arrays["text_features"], captions, atol=1e-5)
    summary = read_result(tmp_path / "out/embedding.json")
    assert (summary["samples"], summary["bad_samples"]) == (45, 8)
    assert set(read_result(SAMPLES / "embedding.json")) <= set(summary)
    command("embed", *words, "--output", tmp_path / "out", "--features", "pooled", "--no-captions")
    assert np.load(tmp_path / "out/features.npy").shape == (45, 32)
    assert not list((tmp_path / "out").glob("text_*")) + list((tmp_path / "out").glob(".*"))
    (tmp_path / "out/embedding.json").unlink()
    with pytest.raises(UserError, match="already holds"):
        command("embed", *words, "--output", tmp_path / "out")


def test_embed_writes_its_own_ids_for_texts_that_were_cached_under_others(model, tmp_path):
    for ids in (["a1", "a2"], ["b1", "b2"]):
        rows = [json.dumps({"_id": x, "text": f"text {n}"}) for n, x in enumerate(ids)]
        (corpus := tmp_path / f"{ids[0]}.jsonl").write_text("\n".join(rows))
        command("embed", "--model", model, "--data", corpus, "--output", tmp_path / "out")
        lines = (tmp_path / "out/samples.jsonl").read_text().splitlines()
        assert [json.loads(x)["key"] for x in lines] == ids


def test_the_cache_serves_only_what_is_unchanged(run, model, data, tmp_path):
    rows = rows_of(data / "test.csv")
    late, rows[2][0] = rows[2][0], tmp_path / "late.png"
    table = write_table(tmp_path / "a.csv", rows)

    def encoded(*more):
        return encoding(lambda: zeroshot(run, data, table, *more))

    count, first = encoded()
    assert count == 52 and "late.png" in str(first["first_bad_samples"])
    assert encoded() == (0, first)
    for path in (tmp_path / "cache/features").iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    assert encoded() == (52, first)
    shutil.copy(late, tmp_path / "late.png")
    assert encoded()[0] == 53
    weights = build_model(ModelConfig(model=model), seed=1).network.state_dict()
    save_file(weights, tmp_path / "other.safetensors")
    assert encoded("--pretrained", tmp_path / "other.safetensors")[0] == 53
    assert encoded("--precision", "fp64", "--feature-cache-gb", 2e-5)[0] == 53
    assert 0 < sum(x.stat().st_size for x in (tmp_path / "cache/features").iterdir()) < 21_000
    weights["visual.proj"][0, 0] = torch.nan
    save_file(weights, tmp_path / "other.safetensors")
    with pytest.raises(UserError, match=r"image tower .* for 53 of 53 .*a\.csv, line 2"):
        encoded("--pretrained", tmp_path / "other.safetensors")


def test_stored_samples_still_open():
    features = Features.from_parcel(load_file(SAMPLES / "features.v1.safetensors"))
    assert features.vectors.shape == (2, 16) and features.samples[1].labels == (1,)
    entries = read_suite(SAMPLES / "suite.yaml", TaskConfig(reading=ReadConfig(), language="fr"))
    assert [x.task.kind for x in entries] == ["zeroshot_classification", "linear_probe"]
    assert entries[1].config.seeds == (0, 1) and entries[1].config.language == "fr"


def prompts(tmp_path, classes, names=None):
    if names:
        (tmp_path / "names.txt").write_text("\n".join(names))
    config = TaskConfig(reading=ReadConfig(), classnames=names and tmp_path / "names.txt")
    return choose_prompts(
        config, DatasetInfo(layout="", modality="image", fingerprint="", classes=classes)
    )


def test_class_names_and_templates_have_defaults_and_match_by_name(tmp_path):
    imagenet = prompts(tmp_path, [f"n{x:08}" for x in range(1000)])
    assert imagenet.classes[0] == "tench" and len(imagenet.templates) == 80
    assert imagenet.texts()[80] == "a bad photo of a goldfish."
    assert prompts(tmp_path, ["apple_pie", "soup"]).classes == ["apple pie", "soup"]
    assert prompts(tmp_path, ["cat", "dog"], ["Dog", "emu", "Cat"]).numbers == [2, 0]
    assert prompts(tmp_path, ["0", "1"], ["{b}\\1", "a"]).texts()[0] == "a bad photo of a {b}\\1."
    for classes, names, message in [
        (["cat"], None, "single class"),
        (["n00000001", "n00000002"], None, "Give --classnames"),
        (["cat", "dog"], ["a", "b", "c"], "3 names, but .* 2 classes"),
        (["ant", "cat", "dog"], ["cat", "dog", "insect"], "another order"),
    ]:
        with pytest.raises(UserError, match=message):
            prompts(tmp_path, classes, names)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--task zeroshot", "either --task and --data"),
        ("--task zero --data test.csv", "retrieval, sts, vqa, zeroshot"),
        ("--task probe --data test.csv", "hvdclip probe"),
        ("--task no.such:task --data test.csv", "PYTHONPATH"),
        ("--task retrieval --data pictures", "needs captions"),
        ("--task alignment --data pictures", "needs captions"),
        ("--task zeroshot --data captions.json", "needs labels"),
        ("--task zeroshot --data test.csv --templates test.csv", "no place for the class"),
        ("--task zeroshot --data test.csv --output test.csv/x.json", "cannot write"),
        ("--suite templates.txt", "lists no tasks"),
    ],
)
def test_a_mistake_is_refused_before_any_work(run, data, monkeypatch, words, message):
    monkeypatch.chdir(data)
    monkeypatch.delattr(encoder.Encoder, "stream")
    with pytest.raises(UserError, match=message):
        run("eval", *words.split())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("- {task: zeroshot, data: a}\n- {task: probe, shot: 1}", "entry 2: .* --shots"),
        ("tasks: [zeroshot]", "entry 1: it names no task"),
        ("format_version: 2\ntasks: []", "Upgrade"),
        ("task: zeroshot", "has the keys task"),
    ],
)
def test_a_mistake_in_a_suite_names_its_entry(tmp_path, text, message):
    (tmp_path / "suite.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        read_suite(tmp_path / "suite.yaml", TaskConfig(reading=ReadConfig()))
