import bz2
import csv
import gzip
import io
import json
import os
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hvdclip.config.data import ReadConfig, TrainDataConfig
from hvdclip.data.opening import open_training_dataset
from hvdclip.errors import UserError
from hvdclip.textfiles import read_lines
from tests.data.files import opened, pairs_of, samples_of, write_files, write_table

CAPTIONS = ["NA", "null", "007", "1e5", 'café, "au lait"; chaud', "two\nlines,\tand a tab", "[1]"]


@pytest.fixture
def table(tmp_path, pairs):
    """Opens a table of this content, beside pictures 0.jpg to 7.jpg."""
    write_files(tmp_path, {f"{n}.jpg": pairs[n][0] for n in range(8)})

    def open_table(content, name="t.csv", **options):
        return opened(write_files(tmp_path, {name: content}) / name, **options)

    return open_table


def captions(source):
    return [x if isinstance(x, str) else "|".join(x.texts) for x in samples_of(source)]


def saved(separator, header=("filepath", "title"), **dialect):
    text = io.StringIO()
    rows = [(f"{n}.jpg", caption) for n, caption in enumerate(CAPTIONS)]
    csv.writer(text, delimiter=separator, lineterminator="\n", **dialect).writerows([header, *rows])
    return text.getvalue()


@pytest.mark.parametrize("separator", ",;\t|")
def test_a_table_saved_in_any_way_gives_the_same_samples(table, pairs, separator):
    clean = saved(separator)
    variants = {
        "clean": clean,
        "bom": clean.encode("utf-8-sig"),
        "utf16": clean.encode("utf-16"),
        "utf16be": clean.encode("utf-16-be"),
        "windows": clean.replace("\n", "\r\n").encode("cp1252"),
        "mac": clean.replace("\n", "\r"),
        "names": saved(separator, ("FilePath ", " Title")),
        "quoted": saved(separator, quoting=csv.QUOTE_ALL),
        "blanks": "\n\n" + clean.replace("\n1.jpg", f"\n\n{separator}\n  \n1.jpg") + "\n\n",
        "title": f"My pictures, 2024; final\nexported{separator}today\n\n{clean}",
        "excel": f"sep={separator}\n{clean}",
        "pasted": f"```csv\n{clean}```\n",
        "padded": clean.replace("NA", "NA\0"),
        "unended": clean.rstrip("\n"),
        "joined": clean.replace("\n2.jpg", f"\nfilepath{separator}title\n2.jpg"),
    }
    expected = [(pairs[n][0], caption) for n, caption in enumerate(CAPTIONS)]
    for name, content in variants.items():
        assert pairs_of(table(content, f"{name}.csv")) == expected, name


@pytest.mark.parametrize("separator", "\t,")
def test_stray_quotes_and_separators_stay_in_the_caption(table, separator):
    typed = [
        '"Opens only',
        "plain",
        'a 12" pizza"',
        '"Hi" she said',
        f"a cat{separator} asleep",
        '"last',
    ]
    rows = [f"{n}.jpg{separator}{caption}" for n, caption in enumerate(typed)]
    assert captions(table("\n".join([f"filepath{separator}title", *rows]))) == typed


def test_bad_rows_are_named_and_keep_their_place(table):
    rows = ["0.jpg,ok", "1.jpg,", "gone.jpg,x", ",x", "2.jpg", f"3.jpg,{'x' * 100_001}", "4.jpg,ok"]
    source = table("\n".join(["filepath,title", *rows]))
    expected = [
        "ok",
        "caption is empty",
        "no file",
        "filepath is empty",
        "caption is empty",
        "limit",
        "ok",
    ]
    assert all(x in found for x, found in zip(expected, captions(source), strict=True))
    assert source.locate(2)[1] == "line 4"


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (
            "filepath,words\n0.jpg,a\n",
            {},
            "no column of captions.*'filepath', 'words'.*--columns caption=words, or",
        ),
        ("filepath,title\n0.jpg,a\n", {"csv_img_key": "x"}, "no column 'x'.*'filepath', 'title'"),
        ("0.jpg,a\n1.jpg,b\n", {}, "no header.*caption=2, or --columns label=2"),
        ("filepath,title,Title\n0.jpg,a,b\n", {}, "2 columns named title"),
        ("filepath,title,year\n0.jpg,a,1\n1.jpg,a, b,2\n", {}, "line 3 has 4 cells.*double quotes"),
        ("url,caption\nhttps://example.invalid/0.jpg,a\n", {}, "img2dataset"),
        ("filepath,title\nx.jpg,a\n", {}, "line 2: there is no file x.jpg"),
        ("a,b\nx,y\n", {"modality": "image"}, "no column of image files"),
        ("filepath,title\n0.jpg,a\n", {"modality": "audio"}, "holds images, but audio clips"),
        ("filepath,title\n0.jpg,a\n", {"modality": "text"}, "holds images, but texts"),
        ("filepath,title\n", {}, "no samples"),
        ("", {}, "no samples"),
        (b"PK\x03\x04....", {}, "Save it as CSV"),
        (b"PAR1 and no more", {}, "not an intact Parquet"),
        (bz2.compress(b"filepath,title\n"), {}, "bzip2 -dc"),
        (gzip.compress(b"filepath,title\n", mtime=0)[:-6], {}, "cut short"),
        (bytes(range(256)), {}, "not a text table"),
    ],
)
def test_an_unclear_table_gets_a_message(table, content, options, message):
    with pytest.raises(UserError, match=message):
        table(content, **options)


def test_columns_by_flag_and_by_content(table):
    content = ",where,title,alt\n0,0.jpg,a,b\n"
    assert captions(table(content)) == ["a"]
    assert captions(
        table(content, csv_img_key="where", csv_caption_key="alt", csv_separator=",")
    ) == ["b"]
    assert captions(table("filepath\ttitle\n0.jpg\ta,b\n", csv_separator="\\t")) == ["a,b"]


def test_paths_start_from_the_table_or_the_working_directory(tmp_path, pairs, monkeypatch):
    path = write_table(tmp_path, pairs)
    write_files(
        tmp_path,
        {
            "lists/deep/cwd.csv": path.read_text(),
            "windows.csv": path.read_text().replace("img/", ".\\img\\"),
            "lists/absolute.csv": path.read_text().replace("img/", f"{tmp_path}/img/"),
        },
    )
    monkeypatch.chdir(tmp_path)
    for name in ["pairs.csv", "lists/deep/cwd.csv", "windows.csv", "lists/absolute.csv"]:
        assert pairs_of(opened(name)) == pairs


def test_jsonl_and_parquet_with_paths_or_bytes(tmp_path, table, pairs):
    rows = [{"filepath": f"{n}.jpg", "title": pairs[n][1]} for n in range(8)]
    assert pairs_of(table("\n".join(map(json.dumps, rows)), "t.jsonl")) == pairs[:8]
    assert pairs_of(table(json.dumps(rows, indent=1), "t.json")) == pairs[:8]
    forms = {
        "paths": rows,
        "bytes": [{"jpg": picture, "caption": text, "key": "k"} for picture, text in pairs[:8]],
        "struct": [{"image": {"bytes": x, "path": None}, "text": text} for x, text in pairs[:8]],
    }
    for name, form in forms.items():
        for part in (0, 1):
            pq.write_table(
                pa.Table.from_pylist(form[4 * part :][:4]), tmp_path / f"{name}{part}.parquet"
            )
        assert pairs_of(opened(tmp_path / f"{name}*.parquet")) == pairs[:8]


def test_several_captions_and_odd_json_lines(table):
    lines = [
        '{"image": "0.jpg", "captions": ["a", "", "b"]}',
        '{"image": "1.jpg", "captions": 1e5}',
        '{"ima',
    ]
    found = captions(table("\n".join(lines), "t.jsonl"))
    assert found[:2] == ["a|b", "1e5"] and "not valid JSON" in found[2]
    assert captions(table("filepath,title\n0.jpg,\"['a', 'b']\"\n")) == ["a|b"]


def test_label_tables(table):
    def labels(rows, **options):
        source = table(
            "filepath;Label\n" + "\n".join(f"{n}.jpg;{x}" for n, x in enumerate(rows)), **options
        )
        found = [x if isinstance(x, str) else x.labels for x in samples_of(source)]
        return source.info.classes, source.info.multi_label, found

    assert labels(["dog", "cat ", "NA"]) == (("NA", "cat", "dog"), False, [(2,), (1,), (0,)])
    assert labels(["3", "1.0"]) == (("0", "1", "2", "3"), False, [(3,), (1,)])
    assert labels(["2024", "1999"]) == (("1999", "2024"), False, [(1,), (0,)])
    assert labels(['["b", "a"]', "[]", "b"]) == (("a", "b"), True, [(1, 0), (), (1,)])
    assert labels(["b|a", "", "b"], label_separator="|") == (("a", "b"), True, [(1, 0), (), (1,)])
    assert "label is empty" in labels(["a", ""])[2][1]


def test_a_pair_without_a_label_is_bad_in_evaluation_but_trains(tmp_path, table):
    assert "label is empty" in captions(table("filepath,title,label\n0.jpg,a,x\n1.jpg,b,\n"))[1]
    data = TrainDataConfig(train_data=str(tmp_path / "t.csv"))
    assert captions(open_training_dataset(data, ReadConfig())) == ["a", "b"]


def test_hugging_face_parquet_has_splits_and_class_names(tmp_path, pairs):
    features = {"info": {"features": {"label": {"names": ["zebra", "ant"]}}}}
    (tmp_path / "data").mkdir()
    for split, label in [("train", 0), ("test", 1)]:
        rows = pa.Table.from_pylist([{"img": {"bytes": pairs[label][0]}, "label": label}])
        rows = rows.replace_schema_metadata({"huggingface": json.dumps(features)})
        pq.write_table(rows, tmp_path / f"data/{split}-00000-of-00001.parquet")
    source = opened(tmp_path, split="test")
    assert (source.info.classes, len(source), source.read(0).labels) == (("zebra", "ant"), 1, (1,))


def test_the_fingerprint_follows_content_not_place_or_time(tmp_path, pairs):
    def fingerprint(name):
        return opened(tmp_path / name / "pairs.csv").info.fingerprint

    write_table(tmp_path / "a", pairs)
    shutil.copytree(tmp_path / "a", tmp_path / "moved")
    os.utime(tmp_path / "moved/pairs.csv", (1, 1))
    write_table(tmp_path / "caption", [*pairs[:-1], (pairs[-1][0], "another")])
    write_table(tmp_path / "picture", [*pairs[:-1], (pairs[0][0], pairs[-1][1])])
    assert fingerprint("a") == fingerprint("moved")
    assert len({fingerprint(name) for name in ("a", "caption", "picture")}) == 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_lists_as_people_save_them(tmp_path, encoding):
    text = '\r\ncafé \r\n"tench, ""Tinca"""\r\n\r\n\t"a" {c} "b"\r007'
    write_files(tmp_path, {"list.txt": text.encode(encoding), "empty.txt": " \n".encode(encoding)})
    assert read_lines(tmp_path / "list.txt", "it") == [
        "café",
        'tench, "Tinca"',
        '"a" {c} "b"',
        "007",
    ]
    with pytest.raises(UserError, match=r"the host file .*empty.txt is empty"):
        read_lines(tmp_path / "empty.txt", "the host file")
