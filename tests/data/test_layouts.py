"""Datasets as they are published: where their files are, and their own kinds of annotations."""

import base64
import gzip
import json
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hvdclip.data.description import examples
from hvdclip.data.formats import archives
from hvdclip.data.index import catalog
from hvdclip.errors import UserError
from tests.data.files import opened, samples_of, write_files

CAPTIONS = ["a kite over the dunes", "two dogs, in a yard", "an old tram", "bread on a board"]
EXPECTED = [(f"file {n}".encode(), (x,)) for n, x in enumerate(CAPTIONS)]


def media(pattern):
    return {pattern.format(n=n, half=n % 2): f"file {n}" for n in range(4)}


def table(name="p{n}.jpg", header="image,caption\n", row='{name},"{caption}"\n'):
    names = (name.format(n=n, half=n % 2) for n in range(4))
    return header + "".join(
        row.format(name=x, caption=y) for x, y in zip(names, CAPTIONS, strict=True)
    )


def read(spec, **options):
    return [
        x if isinstance(x, str) else (x.content, x.texts)
        for x in samples_of(opened(spec, **options))
    ]


def json_lines(rows):
    return "\n".join(map(json.dumps, rows))


@pytest.mark.parametrize(
    ("name", "content", "files"),
    [
        ("captions.txt", table(), "Images/p{n}.jpg"),
        ("Set_text/tokens.txt", table("p{n}.jpg#0", "", "{name}\t{caption}\n"), "Set/p{n}.jpg"),
        ("meta/all.csv", table("p{n}.wav"), "audio/fold{half}/p{n}.wav"),
        ("t.csv", table("c{half}/p{n}.jpg"), "raw/v2/c{half}/p{n}.jpg"),
        ("t.csv", table("p{n}"), "a/b/c/p{n}.JPEG"),
        ("t.csv", table("7{n}", "fname,caption\n"), "clips/7{n}.wav"),
        (
            "t.csv",
            table("x.{n}", "no,youtube_id,caption\n", '9,{name},"{caption}"\n'),
            "x.{n}.flac",
        ),
        ("list.txt", table("my p{n}.jpg", "", "{name} {caption}\n"), "my p{n}.jpg"),
        ("t.csv.gz", gzip.compress(table().encode("utf-16"), mtime=0), "p{n}.jpg"),
    ],
)
def test_a_table_finds_its_files_and_its_folder_finds_the_table(tmp_path, name, content, files):
    root = write_files(tmp_path / "set", {name: content, "README.txt": "Hi, all", **media(files)})
    assert read(root / name) == read(root) == EXPECTED
    assert opened(root / name).info.fingerprint == opened(root).info.fingerprint


def test_files_elsewhere_or_in_two_places_need_the_media_root(tmp_path):
    write_files(tmp_path, media("other/p{n}.jpg") | {"mine/t.csv": table()})
    write_files(tmp_path, {"mine/moved.csv": table("/mnt/gone/p{n}.jpg")})
    for name in ("mine/t.csv", "mine/moved.csv"):
        with pytest.raises(UserError, match=r"line 2: there is no file.*--media-root"):
            opened(tmp_path / name)
        assert read(tmp_path / name, media_root=str(tmp_path / "other")) == EXPECTED
    write_files(
        tmp_path / "mine", media("large/p{n}.jpg") | dict.fromkeys(media("masks/p{n}.jpg"), "mask")
    )
    with pytest.raises(UserError, match=r"--media-root \S*/large, or --media-root \S*/masks"):
        opened(tmp_path / "mine/t.csv")
    assert read(tmp_path / "mine/t.csv", media_root=str(tmp_path / "mine/large")) == EXPECTED
    with pytest.raises(UserError, match=r"--media-root is .* no folder"):
        opened(tmp_path / "mine/t.csv", media_root=str(tmp_path / "typo"))


def test_a_tables_own_split_tells_its_files_from_others_of_the_same_name(tmp_path):
    others = dict.fromkeys(media("all/train/p{n}.jpg"), "other")
    write_files(tmp_path, media("all/test/p{n}.jpg") | others | {"test.csv": table()})
    assert read(tmp_path / "test.csv") == EXPECTED


def test_class_folders_stay_unless_a_table_says_more_and_other_files_are_named(tmp_path):
    numbered = "".join(f"c{n % 2}/{n}.jpg {n % 2}\n" for n in range(4))
    extras = {"train.txt": numbered, "meta/classes.csv": "id,name\n0,ant\n1,bee", "c0/9.heic": "x"}
    dataset = opened(write_files(tmp_path / "a", media("c{half}/{n}.jpg") | extras))
    assert dataset.info.classes == ("c0", "c1")
    assert "3 file(s)" in dataset.info.warnings[0] and "c0/9.heic" in dataset.info.warnings[0]
    nested = opened(write_files(tmp_path / "b", media("images/c{half}/{n}.jpg")))
    assert not nested.info.classes and "one folder images" in nested.info.warnings[0]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("credits.txt", table("c{half}/p{n}.jpg", "", "{name}\t{caption}\n")),
        ("meta/sizes.csv", table("c{half}/p{n}.jpg", "file,camera\n")),
        ("results/predictions.csv", "file,label\nc0/p0.jpg,ant"),
        ("inventory.xlsx", "not even a workbook"),
    ],
)
def test_a_stray_table_does_not_replace_class_folders_or_caption_files(tmp_path, name, content):
    files = media("c{half}/p{n}.jpg")
    dataset = opened(write_files(tmp_path / "a", files | {name: content}))
    assert (len(dataset), dataset.info.classes) == (4, ("c0", "c1"))
    assert name in dataset.info.warnings[0]
    files = {f"c0/p{n}.txt": x for n, x in enumerate(CAPTIONS)} | media("c0/p{n}.jpg")
    assert read(write_files(tmp_path / "b", files | {name: content})) == EXPECTED


def test_a_table_that_wins_over_class_folders_says_so(tmp_path):
    write_files(tmp_path, media("c{half}/p{n}.jpg") | {"captions.txt": table()})
    assert read(tmp_path) == EXPECTED
    assert "--dataset-type folder" in opened(tmp_path).info.warnings[0]
    assert opened(tmp_path, dataset_type="folder").info.classes == ("c0", "c1")


def test_a_table_of_texts_may_be_named_qrels(tmp_path):
    path = write_files(tmp_path, {"qrels.tsv": "query\tdocument\na b\tc d"}) / "qrels.tsv"
    assert read(path) == [("a b", ("c d",))]


def test_a_table_beside_split_folders_describes_only_the_files_that_it_names(tmp_path):
    files = media("train/p{n}.jpg") | {
        "test/q.jpg": "q",
        "labels.csv": table("p{n}", "id,caption\n"),
    }
    write_files(tmp_path, files | {"sample_submission.csv": "id,label\nq,0"})
    assert read(tmp_path, split="train") == EXPECTED
    assert read(tmp_path, split="test") == [(b"q", ())]


@pytest.mark.parametrize("name", ["train.csv", "labels.csv"])
def test_test_files_that_are_named_like_training_files_get_none_of_their_labels(tmp_path, name):
    unlabelled = dict.fromkeys(media("test/p{n}.jpg"), "q")
    files = {name: table("p{n}", "id,caption\n"), "sample_submission.csv": "id,label\np0,0"}
    write_files(tmp_path, media("train/p{n}.jpg") | unlabelled | files)
    assert read(tmp_path, split="train") == EXPECTED
    assert read(tmp_path, split="test") == [(b"q", ())] * 4


def test_masks_beside_a_table_are_not_taken_for_its_images(tmp_path):
    masks = dict.fromkeys(media("annotations/trimaps/p{n}.png"), "mask")
    write_files(tmp_path, media("images/p{n}.jpg") | masks | {"annotations/t.csv": table("p{n}")})
    assert read(tmp_path / "annotations/t.csv") == read(tmp_path) == EXPECTED


def test_ids_without_a_suffix_or_a_header(tmp_path):
    files = {
        "metadata.csv": "".join(f"p{n}|Hello, {n}|Hello, you {n}\n" for n in range(4)),
        "text.txt": table("p{n}", "", "{name} {caption}\n"),
        "list.txt": "".join(f"p{n} {n % 2} 7\n" for n in range(4)),
    }
    write_files(tmp_path, media("wavs/p{n}.wav") | files)
    assert read(tmp_path / "metadata.csv")[0] == (b"file 0", ("Hello, 0", "Hello, you 0"))
    assert read(tmp_path / "text.txt", columns=("file=1", "caption=2")) == EXPECTED
    assert opened(tmp_path / "list.txt", columns=("file=1", "label=2")).info.classes == ("0", "1")


def test_class_folders_are_named_by_id_and_not_lost_to_a_list_of_classes(tmp_path):
    names = {"classnames.txt": "n00000001 boat, skiff\nn00000000 kite"}
    write_files(tmp_path, media("n0000000{half}/{n}.jpg") | names)
    assert opened(tmp_path).info.classes == ("kite", "boat")
    write_files(tmp_path, {"classes.csv": "name,definition\nkite,a toy that flies"})
    with pytest.raises(UserError, match=r"names none of them\. Pass --dataset-type folder"):
        opened(tmp_path)


def test_karpathys_splits(tmp_path):
    images = [
        {"filepath": "val2014", "filename": f"p{n}.jpg", "cocoid": 70 + n, "split": split}
        | {"sentences": [{"tokens": ["x"], "raw": CAPTIONS[n]}, {"tokens": ["and", "more"]}]}
        for n, split in enumerate(["train", "restval", "val", "test"])
    ]
    write_files(
        tmp_path, media("val2014/p{n}.jpg") | {"dataset_coco.json": json.dumps({"images": images})}
    )
    assert [len(opened(tmp_path, x)) for x in (None, "train", "val")] == [4, 2, 1]
    (sample,) = samples_of(opened(tmp_path / "dataset_coco.json", "test"))
    assert (sample.content, sample.texts, sample.image_id) == (
        b"file 3",
        (CAPTIONS[3], "and more"),
        73,
    )


def test_msrvtt(tmp_path):
    videos = [
        {"id": n, "video_id": f"video{n}", "split": "validate" if n else "train"} for n in range(4)
    ]
    sentences = [{"video_id": f"video{n}", "caption": x} for n, x in enumerate([*CAPTIONS, "lost"])]
    info = json.dumps({"videos": videos, "sentences": sentences[::-1]})
    write_files(tmp_path, media("TrainValVideo/video{n}.mp4") | {"info.json": info})
    assert read(tmp_path) == EXPECTED and read(tmp_path / "info.json", split="val") == EXPECTED[1:]
    assert (
        opened(tmp_path).info.modality == "video" and "video4" in opened(tmp_path).info.warnings[0]
    )


def test_llava_and_ms_swift_rows_with_images(tmp_path):
    def chat(answer):
        return [
            {"from": "human", "value": "<image>\nDescribe it."},
            {"from": "gpt", "value": answer},
        ]

    rows = [{"image": f"p{n}.jpg", "conversations": chat(x)} for n, x in enumerate(CAPTIONS)]
    swift = [
        {"query": "<image>", "response": x, "images": [f"p{n}.jpg"]} for n, x in enumerate(CAPTIONS)
    ]
    files = {"chat.json": json.dumps([*rows, {"conversations": chat("text only")}])}
    files |= {"chat.jsonl": json_lines(rows), "swift.jsonl": json_lines(swift)}
    files["mixed.jsonl"] = json_lines([{"query": "a b", "response": "c d"}] * 300 + swift)
    write_files(tmp_path, media("p{n}.jpg") | files)
    assert [read(tmp_path / x) for x in list(files)[:3]] == [EXPECTED] * 3
    assert "1 conversation(s) with no image" in opened(tmp_path / "chat.json").info.warnings[0]
    with pytest.raises(UserError, match=r"line 1: .*mix texts and files"):
        opened(tmp_path / "mixed.jsonl")


def test_chinese_clip(tmp_path):
    contents = [b"\xff\xfe\xfd" + x for x, _ in EXPECTED]
    encoders = [base64.b64encode, base64.urlsafe_b64encode] * 2
    images = "".join(f"{50 + n}\t{encoders[n](x).decode()}\n" for n, x in enumerate(contents))
    texts = [{"text_id": n, "text": x, "image_ids": [50 + n]} for n, x in enumerate(CAPTIONS)]
    texts.append({"text_id": 4, "text": "两个", "image_ids": [50, 99]})
    files = {"valid_imgs.tsv": images, "valid_texts.jsonl": json_lines(texts)}
    write_files(tmp_path, files | {"train_imgs.tsv": "", "train_texts.jsonl": ""})
    expected = [
        (x, (y, "两个") if y == CAPTIONS[0] else (y,))
        for x, y in zip(contents, CAPTIONS, strict=True)
    ]
    assert [read(tmp_path / x, split="val") for x in ("", *files)] == [expected] * 3
    assert "no image, such as 99" in opened(tmp_path, "val").info.warnings[0]


def test_img2datasets_parquet_has_no_samples_for_failed_downloads(tmp_path):
    rows = [
        {"caption": y[0], "url": "http://x/y.jpg", "status": "success", "jpg": x}
        for x, y in EXPECTED
    ]
    rows.insert(1, {"caption": "gone", "status": "failed_to_download"})
    write_files(tmp_path, {"00000_stats.json": "{}"})
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "00000.parquet")
    assert read(tmp_path) == read(tmp_path / "00000.parquet") == EXPECTED
    assert "1 row(s) whose download failed" in opened(tmp_path).info.warnings[0]
    assert len(opened(tmp_path / "00000.parquet", dataset_type="csv")) == 5


def test_a_folder_that_datasets_saved(tmp_path):
    features = {"info": {"features": {"fine_label": {"names": ["zebra", "ant"]}}}}
    for split, label in [("train", 0), ("test", 1)]:
        rows = pa.Table.from_pylist(
            [{"img": {"bytes": b"x", "path": "a.png"}, "fine_label": label}]
        )
        rows = rows.replace_schema_metadata({"huggingface": json.dumps(features)})
        folder = write_files(tmp_path / split, {"state.json": "{}", "dataset_info.json": "{}"})
        for name in ("data-00000-of-00002", "data-00001-of-00002", "cache-1f"):
            with pa.ipc.new_stream(str(folder / f"{name}.arrow"), rows.schema) as writer:
                writer.write_table(rows)
    write_files(tmp_path, {"dataset_dict.json": '{"splits": ["train", "test"]}'})
    assert examples(opened(tmp_path, "test"), 9) == [{"file": "a.png", "labels": ["ant"]}] * 2
    (tmp_path / "train/data-00001-of-00002.arrow").unlink()
    with pytest.raises(UserError, match="1 Arrow file"):
        opened(tmp_path / "train")


def test_a_name_on_the_hub_is_read_as_its_card_says(tmp_path, monkeypatch):
    commit = "a" * 40
    card = """---
configs:
- config_name: pair
  data_files: [{split: train, path: pair/a-*}, {split: dev, path: pair/b-*}]
- {config_name: triplet, data_files: triplet/*}
---"""
    files = {
        "README.md": card,
        "pair/a-0.csv": "anchor,positive\na,b",
        "pair/b-0.csv": "anchor,positive\nc,d",
    }
    write_files(
        tmp_path / "datasets--me--pairs", {f"snapshots/{commit}/{x}": y for x, y in files.items()}
    )
    write_files(tmp_path / "datasets--me--pairs", {"refs/main": commit})
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert read("hf:me/pairs:pair", split="val") == [("c", ("d",))]
    with pytest.raises(UserError, match="hf:me/pairs:pair, hf:me/pairs:triplet"):
        opened("hf:me/pairs")
    with pytest.raises(UserError, match="cannot download the dataset me/none"):
        opened("hf:me/none")


def test_a_workbook(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Made by us"])
    sheet = book.create_sheet("pairs")
    for row in [
        ["Our pictures"],
        [],
        ["File Path", "Caption"],
        ["p0.jpg", 7.0],
        ["p1.jpg", "a, b"],
    ]:
        sheet.append(row)
    book.save(write_files(tmp_path, media("p{n}.jpg")) / "t.xlsx")
    assert read(tmp_path) == [(b"file 0", ("7",)), (b"file 1", ("a, b",))]
    assert (
        opened(tmp_path).locate(1)[1] == "row 5" and "'Sheet'" in opened(tmp_path).info.warnings[0]
    )
    book.copy_worksheet(sheet)
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(UserError, match="a table in each of the sheets"):
        opened(tmp_path / "t.xlsx")


def write_zip(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


def test_a_zip_is_read_like_its_folder(tmp_path):
    files = media("set/x/p{n}.jpg") | {
        "set/t.csv": table(),
        "__MACOSX/set/._t.csv": "",
        "../out.md": "",
    }
    (tmp_path / "data").mkdir()
    path = write_zip(tmp_path / "data/set.zip", files)
    assert read(path / "set") == read(path / "set/t.csv") == EXPECTED
    assert (
        read(write_files(tmp_path, {"t.csv": table()}) / "t.csv", media_root=str(path)) == EXPECTED
    )
    assert list(path.parent.iterdir()) == [path]
    assert opened(write_zip(tmp_path / "c.zip", media("all/c{half}/{n}.jpg"))).info.classes == (
        "c0",
        "c1",
    )
    with pytest.raises(UserError, match="cut short"):
        opened(write_files(tmp_path, {"cut.zip": path.read_bytes()[:200]}) / "cut.zip")


def test_an_archive_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "ANY_RATIO_BYTES", 1 << 20)
    blank = b"\n" * (4 << 20)
    write_files(tmp_path, {"t.csv.gz": gzip.compress(blank)})
    for name in ("t.zip", "t.xlsx"):
        write_zip(tmp_path / name, {"t.csv": blank})
    for name in ("t.csv.gz", "t.zip", "t.xlsx"):
        with pytest.raises(UserError, match="unpacks to over 200 times its size"):
            opened(tmp_path / name)


def test_check_builds_the_indexes_that_training_uses(tmp_path, pairs, monkeypatch):
    from hvdclip.cli.main import main

    rows = "".join(f"c{n % 2}/{n}.jpg,a b,{x}\n" for n, x in enumerate(["train", "test"]))
    write_files(tmp_path / "set", {f"c{n}/{n}.jpg": pairs[n][0] for n in range(2)})
    write_files(tmp_path, {"t.csv": f"image,caption,split\n{rows}", "u.csv": "query,pos\na,b"})
    specs = {tmp_path / "t.csv": "image", tmp_path / "set": "image", tmp_path / "u.csv": "text"}
    assert [main(["check", str(x)]) for x in specs] == [0, 0, 0]
    monkeypatch.setattr(catalog, "index_writer", None)
    assert [len(opened(x, "train", modality)) for x, modality in specs.items()] == [1, 2, 1]
