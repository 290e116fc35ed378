"""BEIR's layout: its pairs, and the search of its corpus against pytrec_eval."""

import gzip
import json
import statistics
import tracemalloc
from unittest import mock

import pytest

from hvdclip.errors import UserError
from hvdclip.evaluation.features import encoder as encoding
from hvdclip.runs.layout import read_records
from tests.data.files import opened, pairs_of, write_files
from tests.evaluation.labelled import command
from tests.jobs import require
from tests.text.encoders import triplets

HEADER = "query-id\tcorpus-id\tscore\n"
THEIR_NAMES = {"nDCG@10": "ndcg_cut_10", "MRR": "recip_rank", "mAP@10": "map_cut_10"}
THEIR_NAMES |= {f"R@{k}": f"success_{k}" for k in (1, 5, 10)}
THEIR_NAMES |= {f"Recall@{k}": f"recall_{k}" for k in (10, 100)}


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def texts(by_id):
    return lines({"_id": key, "text": text} for key, text in by_id.items())


CORPUS = [
    {"_id": 7, "title": "Kite", "text": "it flies"},
    {"_id": "a,b", "title": "", "text": "boat"},
]
SMALL = {
    "corpus.jsonl": lines(CORPUS),
    "queries.jsonl": texts({"7": "what flies", "q": "what floats"}),
}
PAIRS = [("what flies", "Kite it flies"), ("what floats", "boat")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("qrels/test.tsv", HEADER + "7\ta,b\t0\n7\t7\t2\n\nq\ta,b\t1\n"),
        ("qrels/test.tsv", "7\t7\t2\r\nq\ta,b\t1\r\n".encode("utf-16")),
        ("qrels/test.csv", 'Score,Corpus ID,Query ID\n2,7,7\n1,"a,b",q\n'),
        ("qrels/dev.tsv.gz", gzip.compress(b"7\t7\t2\nq\ta,b\t1\n", mtime=0)),
        ("qrels.txt", "7 0 7 2\nq  0 a,b 1\n"),
        (
            "qrels/test.jsonl",
            lines({"score": 1.0, "corpus-id": d, "query-id": q} for q, d in [(7, 7), ("q", "a,b")]),
        ),
    ],
)
def test_the_relevant_pairs_are_the_samples(tmp_path, name, content):
    write_files(tmp_path, SMALL | {name: content})
    for spec in (tmp_path, tmp_path / name):
        source = opened(spec)
        assert pairs_of(source) == PAIRS and not source.info.warnings


def test_splits_a_compressed_corpus_and_a_changed_one(tmp_path):
    qrels = {"qrels/train.tsv": "7\t7\t1", "qrels/test.tsv": "q\ta,b\t1", "qrels/test.jsonl": "{}"}
    write_files(tmp_path, SMALL | qrels)
    assert [pairs_of(opened(tmp_path, x))[0] for x in ("train", "val")] == PAIRS
    before = opened(tmp_path).info.fingerprint
    (tmp_path / "corpus.jsonl").unlink()
    for corpus, same in [(CORPUS, True), (CORPUS[::-1], False)]:
        write_files(tmp_path, {"corpus.jsonl.gz": gzip.compress(lines(corpus).encode())})
        source = opened(tmp_path)
        assert pairs_of(source) == PAIRS[:1] and (source.info.fingerprint == before) == same


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"corpus.jsonl": lines(CORPUS * 2)}, "corpus.jsonl, line [34]: line [12] has the id"),
        ({"corpus.jsonl": lines(CORPUS)[:-9]}, "corpus.jsonl, line 2: it is not valid JSON"),
        ({"queries.jsonl": lines([{"_id": 7, "query": "x"}])}, "line 1: it has no text"),
        ({"qrels/test.tsv": HEADER + "7\t7\tyes"}, "line 2: its score is 'yes'"),
        ({"qrels/test.tsv": HEADER + "7\t7"}, "line 2 has 2 cells"),
        ({"qrels/test.tsv": HEADER + "7\t7\t0"}, "no document relevant"),
        ({"queries.jsonl": None}, "there is no .*queries.jsonl"),
    ],
)
def test_a_defect_is_refused_with_its_line(tmp_path, files, message):
    files = SMALL | {"qrels/test.tsv": "7\t7\t1"} | files
    with pytest.raises(UserError, match=message):
        opened(write_files(tmp_path, {name: x for name, x in files.items() if x}))


def test_unknown_ids_are_named_and_too_many_stop_the_evaluation(evaluate, tmp_path):
    folder = write_files(tmp_path / "data", SMALL | {"qrels/test.tsv": "7\t7\t1\nq\t8\t1\nx\t7\t0"})
    source = opened(folder)
    assert "corpus.jsonl has no id '8'" in pairs_of(source)[1]
    assert (
        "'x', in line 3" in source.info.warnings[0] and "'8', in line 2" in source.info.warnings[1]
    )
    with pytest.raises(UserError, match="1 of 2 relevant pairs name an unknown id"):
        evaluate("eval", "--task", "retrieval", "--data", folder)
    with pytest.raises(UserError, match="each corpus is searched alone"):
        evaluate("eval", "--task", "retrieval", "--data", f"{folder}::{folder}")


def test_indexing_keeps_no_texts_in_memory(tmp_path):
    corpus = texts({str(n): f"{n} " * 2000 for n in range(2000)})
    write_files(tmp_path, SMALL | {"corpus.jsonl": corpus, "qrels/test.tsv": "7\t1999\t1"})
    tracemalloc.start()
    source = opened(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(corpus) / 2 and source.read(0).texts[0].startswith("1999 ")


@pytest.fixture(scope="module")
def collection(tmp_path_factory):
    """With grades, copies of documents, ids that are row numbers, and every unusual case."""
    rows = list(triplets(130))
    queries = {str(n): row[0] for n, row in enumerate(rows[:24])}
    corpus = {str(n): rows[n - n % 10 // 8][1] for n in range(130)}
    corpus |= {f"copy{n}": corpus[str(n)] for n in range(0, 130, 9)} | {"empty": ""}
    corpus |= {"3": queries["3"], "4": queries["4"]}
    corpus = dict(sorted(corpus.items(), key=lambda x: x[1]))
    qrels = {
        key: {str((7 * n + 9 * k) % 130): k % 4 for k in range(3 + n)}
        for n, key in enumerate(list(queries)[:20])
    }
    qrels |= {
        "20": {"1": 0},
        "21": {"gone": 2, "9": 1, "18": -1},
        "4": {"4": 1},
        "3": {"7": 1, "8": 2},
    }
    table = "".join(f"{q}\t{d}\t{x}\n" for q, grades in qrels.items() for d, x in grades.items())
    files = {"corpus.jsonl": texts(corpus), "queries.jsonl": texts(queries)}
    files |= {f"qrels/{split}.tsv": HEADER + table for split in ("train", "test")}
    return write_files(tmp_path_factory.mktemp("beir"), files), queries, corpus, qrels


def test_the_search_agrees_with_pytrec_eval(evaluate, embed, collection):
    require("pytrec_eval")
    import pytrec_eval

    folder, queries, corpus, qrels = collection
    distinct = list(set(corpus.values()))
    scores = embed(list(queries.values()), "query: ") @ embed(distinct).T
    run = {
        key: {name: float(row[distinct.index(text)]) for name, text in corpus.items()}
        for key, row in zip(queries, scores, strict=True)
    }
    del run["3"]["3"]
    measures = {"ndcg_cut.10", "recip_rank", "map_cut.10", "success.1,5,10", "recall.10,100"}
    theirs = pytrec_eval.RelevanceEvaluator(qrels, measures).evaluate(run).values()
    wanted = {ours: statistics.fmean(x[name] for x in theirs) for ours, name in THEIR_NAMES.items()}
    for chunk in (1000, 50):
        with mock.patch.object(encoding, "CHUNK_ROWS", chunk):
            result = evaluate("eval", "--task", "retrieval", "--data", folder)
        assert {x: result["metrics"][x] for x in wanted} == pytest.approx(wanted, abs=1e-6)
    assert (result["queries"], result["documents"], result["bad_samples"]) == (22, len(corpus), 1)
    assert [note[:2] for note in result["notes"]] == ["1 "] * 3 and wanted["nDCG@10"] > 0


def test_training_takes_the_pairs_and_validates_on_the_corpus(
    encoder, evaluate, collection, tmp_path
):
    words = [
        "train",
        "--model",
        f"hf:{encoder}",
        "--query-prompt",
        "query: ",
        "--precision",
        "fp64",
    ]
    words += [
        "--train-data",
        collection[0],
        "--val-data",
        collection[0],
        "--best-metric",
        "nDCG@10",
    ]
    words += ["--steps", 1, "--global-batch-size", 8, "--lr", 0, "--report-to", "none"]
    command(*words, "--logs", tmp_path, "--name", "run")
    _, record = read_records(tmp_path / "run", "results")
    result = evaluate("eval", "--task", "retrieval", "--data", collection[0])
    assert record["metrics"].pop("val_loss") > 0
    assert record["metrics"] == pytest.approx(result["metrics"])
