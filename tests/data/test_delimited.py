"""Bytes to text, and text to rows."""

import csv
import io
import json
import logging

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hvdclip.data.formats.tables.delimited import Delimited
from hvdclip.data.formats.tables.jsonl import json_list_rows
from hvdclip.errors import UserError
from hvdclip.textfiles import decode_text
from tests.data.files import opened, samples_of, write_files

CELLS = st.one_of(st.text('ab,;|\t"\n ', max_size=12), st.text(max_size=12))
HEADERS = [
    ["anchor", "positive"],
    ["sentence1", "sentence2", "remark", "x y"],
    ["filepath", "title"],
    ["text"],
]


def tidy(cell):
    """As a text is stored."""
    return cell.replace("\r\n", "\n").replace("\r", "\n").strip()


@settings(max_examples=400, derandomize=True, deadline=None)
@given(
    st.sampled_from(",;|\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    st.sampled_from(HEADERS),
    st.lists(st.lists(CELLS, min_size=4, max_size=4), min_size=1, max_size=8),
)
def test_whatever_the_csv_module_writes_comes_back(separator, quoting, header, cells):
    rows = [
        [x.replace("\0", "").replace("\ufeff", "") for x in row[: len(header)]] for row in cells
    ]
    if header[0] == "filepath":
        rows = [[f"{n}.jpg", row[1]] for n, row in enumerate(rows)]
    written = io.StringIO(newline="")
    csv.writer(written, delimiter=separator, quoting=quoting).writerows([header, *rows])
    table = Delimited(io.StringIO(written.getvalue(), newline=None), "t.csv", None, None, ())
    table.check_quotes(None)
    if table.warnings:  # A quoted cell whose lines look like rows, which only the flag can settle.
        assert separator == "\t" and "--csv-quotes csv" in table.warnings[0]
        table = Delimited(io.StringIO(written.getvalue(), newline=None), "t.csv", None, "csv", ())
    found = [list(map(tidy, row.values())) for _, row in table.rows()]
    assert table.layout.header == header
    assert found == [row for row in ([*map(tidy, x)] for x in rows) if any(row)]


def texts(folder, content, name="t.tsv", **options):
    dataset = opened(write_files(folder, {name: content}) / name, **options)
    return [(x.content, *x.texts) for x in samples_of(dataset)], dataset.info.warnings


def test_a_quoted_cell_with_a_tab_and_a_line_break_is_one_cell(tmp_path):
    rows = [(f"query {n}", f"first\npart\tof {n}") for n in range(5)]
    content = "anchor\tpositive\n" + "".join(f'{a}\t"{b}"\n' for a, b in rows)
    assert texts(tmp_path, content) == (rows, ())
    assert opened(tmp_path / "t.tsv").locate(1)[1] == "line 4"


def test_the_flag_decides_between_a_long_cell_and_two_stray_quotes(tmp_path):
    content = 'anchor\tpositive\nq0\t"opens\nq1\tp1\nq2\tcloses"\n'
    rows, (warning,) = texts(tmp_path, content)
    assert len(rows) == 3 and "line 2" in warning and "--csv-quotes csv" in warning
    assert texts(tmp_path, content, csv_quotes="csv") == ([("q0", "opens\nq1\tp1\nq2\tcloses")], ())
    assert texts(tmp_path, 'anchor\tpositive\n"a"\tb\n', csv_quotes="text")[0] == [('"a"', "b")]


def test_a_stray_quote_beside_a_cell_of_two_lines_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"line 2: a quoted cell goes on.*--csv-quotes text"):
        texts(tmp_path, 'anchor,positive\na,"two\nlines"\nb,"stray" quote\n')


@pytest.mark.parametrize(
    ("encoding", "text"),
    [("gbk", "田野上的红风筝"), ("shift_jis", "野原の上の赤い凧"), ("cp1251", "красный змей")],
)
def test_other_encodings_are_never_garbled_in_silence(tmp_path, encoding, text):
    content = ("anchor,positive\n" + "".join(f"row {n},{text}\n" for n in range(4))).encode(
        encoding
    )
    try:
        said = texts(tmp_path, content)[1][0]
    except UserError as refusal:
        said = str(refusal)
    assert "--encoding" in said
    assert texts(tmp_path, content, encoding=encoding) == (
        [(f"row {n}", text) for n in range(4)],
        (),
    )


def test_an_encoding_may_first_show_after_megabytes(tmp_path):
    content = "anchor,positive\n" + f"{'a ' * 500},b\n" * 3000 + "¿Qué año?,un café\n"
    rows, (warning,) = texts(tmp_path, content.encode("cp1252"))
    assert rows[-1] == ("¿Qué año?", "un café") and "¿Qué año?,un café" in warning
    assert texts(tmp_path, content.encode("utf-16"), "wide.csv") == (rows, ())
    with pytest.raises(UserError, match=r"not all in utf-8: see .*Qu.*--encoding"):
        texts(tmp_path, content.encode("cp1252"), encoding="utf-8")
    with pytest.raises(UserError, match="--encoding is 'klingon'"):
        texts(tmp_path, content, encoding="klingon")


@settings(derandomize=True)
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")))
def test_utf8_is_never_taken_for_anything_else(text):
    assert decode_text(text.encode()) == text


def test_caption_files_obey_the_encoding_and_keep_their_lines(tmp_path, pairs, caplog):
    stamp, setting = (
        "A cat.\nfr.utf8=Un chat.\npt_BR.utf8=Um gato.",
        "Set it so:\nout.utf8=1\nand\nrun",
    )
    write_files(
        tmp_path / "a", {"0.jpg": pairs[0][0], "0.txt": "野原の上の赤い凧".encode("shift_jis")}
    )
    write_files(tmp_path / "b", {"0.jpg": b"0", "0.txt": stamp, "1.jpg": b"1", "1.txt": setting})
    with caplog.at_level(logging.WARNING):
        assert "--encoding" in str(samples_of(opened(tmp_path / "a"))) + caplog.text
    assert opened(tmp_path / "a", encoding="shift_jis").read(0).texts == ("野原の上の赤い凧",)
    assert [x.texts for x in samples_of(opened(tmp_path / "b"))] == [("A cat.",), (setting,)]


def test_a_json_list_is_read_in_pieces(monkeypatch):
    monkeypatch.setattr("hvdclip.data.formats.tables.jsonl._BLOCK", 7)
    rows = [{"a": "x" * n, "b": [n, {"c": "]"}]} for n in range(30)]
    assert [x for _, x in json_list_rows(io.StringIO(json.dumps(rows, indent=1)), "t")] == rows
    with pytest.raises(UserError, match="not valid JSON at row 30"):
        list(json_list_rows(io.StringIO(json.dumps(rows)[:-9]), "t"))
