import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hvdclip.errors import UserError
from tests.data.files import opened, samples_of, write_files

EXPECTED = [
    ("q0", ("p0",), (), 1.0),
    ("q1", ("p1",), ("n",), 0.0),
    ("q2", ("p2",), ("a", "b", "c"), 0.5),
]


def text_source(folder, name, content, **options):
    if not isinstance(content, str):
        content = "\n".join(map(json.dumps, content))
    return opened(write_files(folder, {name: content}) / name, **options)


def rows_of(source):
    return [(x.content, x.texts, x.negatives, x.score) for x in samples_of(source)]


def said(text):
    return [{"role": "user", "content": text}]


def test_every_form_gives_the_same_rows(tmp_path):
    older = [
        {"query": q, "response": p, "label": score} | ({"rejected_response": n} if n else {})
        for q, (p,), n, score in EXPECTED
    ]
    newer = [
        {"messages": said(q), "positive_messages": [said(p)], "label": score}
        | ({"negative_messages": [said(x) for x in n]} if n else {})
        for q, (p,), n, score in EXPECTED
    ]
    listed = [{"score": x, "question": q, "answer": p, "hard": n} for q, (p,), n, x in EXPECTED]
    pq.write_table(pa.Table.from_pylist(listed), tmp_path / "t.parquet")
    sheet = (
        "STS, cleaned\n\n;s1;Score;s2;n1;n2;n3\n0;q0;1;p0;;;\n1;q1;0;p1;n;;\n2;q2;0,5;p2;a;b;c\n"
    )
    for source in [
        text_source(tmp_path, "older.jsonl", older),
        text_source(tmp_path, "newer.jsonl", newer, modality="text"),
        text_source(tmp_path, "listed.jsonl", listed),
        text_source(tmp_path, "sheet.csv", sheet),
        opened(tmp_path / "t.parquet"),
    ]:
        assert rows_of(source) == EXPECTED
        info = source.info
        assert info.modality == "text" and info.has_texts and info.has_negatives and info.has_scores


def test_negatives_that_first_come_late_are_read(tmp_path):
    rows = [{"query": "q", "response": "p"}] * 300 + [
        {"query": "q", "response": "p", "rejected_response": ["n"]}
    ]
    assert text_source(tmp_path, "t.jsonl", rows).read(300).negatives == ("n",)


def test_a_stray_quote_in_a_tsv_takes_no_other_row_with_it(tmp_path):
    source = text_source(tmp_path, "t.tsv", 'a\tb\nq0\t"opens\nq1\tp1\nq2\tcloses"\n')
    assert [x[1] for x in rows_of(source)] == [('"opens',), ("p1",), ('closes"',)]


def test_a_table_of_texts_and_labels_has_classes(tmp_path):
    source = text_source(tmp_path, "t.csv", "site,text,label\na,good,pos\nb,007,neg\n")
    assert (source.info.classes, source.info.has_texts) == (("neg", "pos"), False)
    assert [(x.content, x.labels) for x in samples_of(source)] == [("good", (1,)), ("007", (0,))]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "anchor,positive\na,b\nc,\n", "t.csv, line 3: it has no positive"),
        ("t.csv", "a,b,score\nx,y,1\nx,y,high\n", "line 3: its score is 'high'"),
        ("t.csv", "pair,,target\na,b,score\nx,y,1\n", "a column without a name"),
        ("t.csv", "a,score\nx,1\n", "too few columns"),
        ("t.csv", "a,b,score\nx,y,nan\n", "line 2: its score is 'nan'"),
        (
            "t.jsonl",
            [{"query": "q", "response": "p"}, {"query": "q"}],
            "line 2: it has no positive",
        ),
        ("t.jsonl", [{"query": "q", "rejected_response": ["n"]}], "line 1: it has no positive"),
        ("t.jsonl", [{"messages": said("q")}], "line 1: it has no positive"),
        (
            "t.jsonl",
            [{"messages": said("q"), "positive_messages": [said("a"), said("b")]}],
            "exactly one",
        ),
    ],
)
def test_an_unfit_row_is_refused_by_its_number(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        text_source(tmp_path, name, content)


def test_the_first_score_out_of_range(tmp_path, monkeypatch):
    scores = [0, 1, 1, *(n / 200 for n in range(200)), 5, -2]
    source = text_source(tmp_path, "t.jsonl", [{"a": "x", "b": "y", "score": x} for x in scores])
    assert source.first_score_outside(-1, 1) == 203
    assert source.first_score_outside(low=0) == 204
    assert source.first_score_outside(allowed={0, 1}) == 4
    binary = text_source(tmp_path, "b.csv", "a,b,label\nx,y,0\nx,y,TRUE\n")
    monkeypatch.setattr(type(source), "read", None)
    assert source.first_score_outside(-2, 5) is None
    assert binary.first_score_outside(allowed={0, 1}) is None
