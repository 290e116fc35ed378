"""Hard negatives, against a version that sorts every anchor's whole row of cosines."""

import json
from random import Random

import pytest

import hvdclip
from hvdclip.errors import UserError
from hvdclip.evaluation.features import encoder as encoding
from hvdclip.inference.mining import job
from tests.evaluation.labelled import command
from tests.faults import Faults, fault
from tests.jobs import HVDCLIP, elastic_horovodrun, run
from tests.models.folders import train
from tests.runs import records
from tests.text.encoders import sentence, triplets, write_lines

PAIRS = [(anchor, positive) for anchor, positive, _ in triplets(40)]
# An anchor with three positives, a shared positive, a repeated pair, and an anchor as a document.
PAIRS += [(PAIRS[1][0], PAIRS[2][1]), (PAIRS[1][0], "ban gel"), PAIRS[3], ("kop", PAIRS[4][0])]
CORPUS = [sentence(Random(seed)) for seed in range(30)] + [PAIRS[0][1]]


@pytest.fixture
def flags(encoder, tmp_path):
    data = write_lines(tmp_path / "pairs.jsonl", [{"query": a, "response": b} for a, b in PAIRS])
    (tmp_path / "corpus.txt").write_text("\n".join(CORPUS))
    return {
        **{"model": f"hf:{encoder}", "query_prompt": "query: ", "document_prompt": "passage: "},
        **{"data": data, "corpus": tmp_path / "corpus.txt", "output": tmp_path / "mined.jsonl"},
        **{"precision": "fp64", "batch_size": 7, "workers": 0, "feature_cache_gb": 0},
    }


def rows_of(path):
    return [tuple(json.loads(line).values()) for line in path.read_text().splitlines()]


def dense(embed, negatives, range_max, range_min=0, **limits):
    documents = sorted({*CORPUS, *(positive for _, positive in PAIRS)})
    vectors, rows = embed(documents, "passage: "), []
    for anchor in dict(PAIRS):
        cosines = dict(zip(documents, vectors @ embed([anchor], "query: ")[0], strict=True))
        positives = list(dict.fromkeys(b for a, b in PAIRS if a == anchor))
        weakest = min(cosines[x] for x in positives)
        ceiling = min(
            weakest - limits.get("absolute_margin", -9),
            weakest - abs(weakest) * limits.get("relative_margin", -99),
            limits.get("max_score", 9),
        )
        nearest = sorted(documents, key=cosines.get, reverse=True)[: range_max + 3 + 1]
        found = [x for x in nearest if limits.get("min_score", -9) <= cosines[x] <= ceiling]
        found = [x for x in found if x not in (anchor, *positives)][range_min:range_max]
        rows += [(anchor, positive, found[:negatives]) for positive in positives]
    return rows


@pytest.mark.parametrize(
    "options",
    [
        {"negatives": 5},
        {"negatives": 3, "range_min": 4, "range_max": 12, "absolute_margin": 0.01},
        {"negatives": 2, "relative_margin": 0.02},
        {"negatives": 99, "range_max": 500, "max_score": 0.97, "min_score": 0.93},
    ],
    ids=range(4),
)
def test_tiles_give_the_dense_negatives(flags, embed, monkeypatch, options):
    monkeypatch.setattr(encoding, "CHUNK_ROWS", 28)
    monkeypatch.setattr(job, "PANEL_CELLS", 400)
    counts = hvdclip.mine(**flags, **options)
    wanted = options["negatives"] * (10 if "relative_margin" in options else 1)
    expected = dense(embed, **{"range_max": wanted + 3} | options)
    assert rows_of(flags["output"]) == expected
    assert counts["negatives"] == sum(len(x[2]) for x in expected) > 20
    assert (counts["pairs_with_fewer"] > 0) == (len(options) > 1)


def test_three_workers_with_a_kill_write_the_same_file_which_trains(flags, embed, tmp_path):
    flags |= {"negatives": 3, "range_max": 20, "absolute_margin": 0, "sampling": "random"}
    hvdclip.mine(**flags)
    alone, windows = flags["output"].read_bytes(), dense(embed, 20, 20, absolute_margin=0)
    drawn = [(x[2], y[2]) for x, y in zip(rows_of(flags["output"]), windows, strict=True)]
    assert all(own == [x for x in window if x in own] for own, window in drawn)
    assert all(len(own) == min(3, len(window)) for own, window in drawn)
    assert any(own != window[:3] for own, window in drawn) and not all(own for own, _ in drawn)
    flags["output"].unlink()
    faults = Faults(
        tmp_path / "faults",
        fault("hvdclip.evaluation.features.encoder:Encoder._vectors", rank=1, call=4),
        fault("hvdclip.inference.mining.selection:Selection.choose", rank=0, after=0),
    )
    words = [x for name, value in flags.items() for x in (f"--{name.replace('_', '-')}", value)]
    run(*elastic_horovodrun(3), *HVDCLIP, "mine", *words, env=faults.env)
    assert not faults.unfired() and flags["output"].read_bytes() == alone
    trained = train(flags["model"], flags["output"], tmp_path / "run", "--hard-negatives", 2)
    assert records(trained)[0]["samples"] == 8


def test_other_layouts_and_mistakes(encoder, tables, training, tmp_path, caplog):
    (tmp_path / "beir/qrels").mkdir(parents=True)
    for name, texts in [("queries", ["ban", "del"]), ("corpus", ["fik", "gop", "kus", ""])]:
        lines = [{"_id": str(n), "text": text} for n, text in enumerate(texts)]
        write_lines(tmp_path / f"beir/{name}.jsonl", lines)
    (tmp_path / "beir/qrels/train.tsv").write_text("0\t0\t1\n0\t1\t2\n")
    output = tmp_path / "out.jsonl"
    words = ["mine", "--model", f"hf:{encoder}", "--workers", 0, "--output", output, "--data"]
    command(*words, tmp_path / "beir")
    assert rows_of(output) == [("ban", "fik", ["kus"]), ("ban", "gop", ["kus"])]
    command(*words, tables["binary"])
    assert len(rows_of(output)) == 16 and "32 pair(s) with a score of 0" in caplog.text
    command(*words, tables["ragged"])
    assert "own negatives are replaced" in caplog.text
    for more, message in [
        ([tables["scored"]], "scores other than 0 and 1"),
        ([tmp_path / "beir/corpus.jsonl"], "has no positives"),
        ([training.data, "--model", training.model], "holds images"),
        ([output], "would replace"),
        ([tables["pairs"], "--output", "out.csv"], r"\.jsonl"),
        ([tables["pairs"], "--range-min", 8, "--range-max", 10], "Raise --range-max"),
        ([tables["pairs"], "--seed", 1], "--sampling random"),
    ]:
        with pytest.raises(UserError, match=message):
            command(*words, *more)


def test_a_corpus_gives_its_documents_and_not_their_titles(encoder, tmp_path):
    data = write_lines(tmp_path / "pairs.jsonl", [{"x": "del", "y": "ban", "z": "kus"}])
    (corpus := tmp_path / "corpus.csv").write_text("text,title\nfik gop,Mel\n")
    flags = {"model": f"hf:{encoder}", "data": data, "output": tmp_path / "out.jsonl", "workers": 0}
    flags["columns"] = ["anchor=y", "positive=x", "negative=z"]
    with pytest.raises(UserError, match=r"'text' or in 'title'.*--corpus-columns anchor="):
        hvdclip.mine(**flags, corpus=corpus)
    hvdclip.mine(**flags, corpus=corpus, corpus_columns="anchor=text")
    assert rows_of(flags["output"]) == [("ban", "del", ["fik gop"])]
    assert hvdclip.mine(**flags, corpus=data)["documents"] == 2
    assert rows_of(flags["output"]) == [("ban", "del", ["kus"])]
