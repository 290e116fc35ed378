import json
import os

import pytest

from hvdclip.errors import UserError
from tests.data.files import members_of, opened, pairs_of, samples_of, write_files
from tests.jobs import require


def labelled(source):
    return [
        (x.key, *(source.info.classes[label] for label in x.labels)) for x in samples_of(source)
    ]


def test_img2dataset_folders(tmp_path, pairs):
    for shard, start in [("00000", 0), ("00002", 10)]:
        files = dict(members_of(pairs[start : start + 10], 3 * start)) | {"000001.json": "{}"}
        write_files(tmp_path / shard, files)
        write_files(tmp_path, {f"{shard}.parquet": "", f"{shard}_stats.json": "{}"})
    (tmp_path / "00001").mkdir()
    source = opened(tmp_path)
    assert pairs_of(source) == pairs[:20] and not source.info.classes
    assert pairs_of(opened(tmp_path / "{00000..00002}")) == pairs[:20]


def test_a_folder_is_listed_again_when_it_changes(tmp_path, pairs):
    write_files(tmp_path / "deep/er", members_of(pairs[:3]))
    (tmp_path / "deep/loop").symlink_to(tmp_path)
    before = opened(tmp_path)
    write_files(
        tmp_path / "deep/er", {"x.JPG": pairs[3][0], "._x.jpg": "", "y.png": b"", "y.txt": "y"}
    )
    os.mkfifo(tmp_path / "deep/er/z.jpg")
    after = opened(tmp_path)
    assert pairs_of(after)[:3] == pairs[:3] and len(after) == 6
    assert "caption is empty or missing" in pairs_of(after)[3] and "no file" in pairs_of(after)[5]
    assert after.locate(3) == (str(tmp_path), "deep/er/x.JPG")
    assert after.info.fingerprint != before.info.fingerprint


def test_class_folders_with_splits_share_their_classes(tmp_path, pairs):
    names = ["train/cat/a.jpg", "train/dog/more/b.png", "train/train/c.jpg", "Valid/dog/d.jpg"]
    write_files(tmp_path, dict.fromkeys(names, pairs[0][0]) | {"train/cat/a.txt": "a note"})
    train, val = opened(tmp_path, "train"), opened(tmp_path, "val")
    assert labelled(train) == [
        ("cat/a.jpg", "cat"),
        ("dog/more/b.png", "dog"),
        ("train/c.jpg", "train"),
    ]
    assert labelled(val) == labelled(opened(tmp_path, "test")) == [("dog/d.jpg", "dog")]
    assert train.info.classes == val.info.classes and not train.info.has_texts
    assert labelled(opened(tmp_path / "train", "test")) == labelled(train)


def test_held_out_data_never_stands_in_for_training_data(tmp_path, pairs):
    write_files(tmp_path, {"test/a/0.jpg": pairs[0][0]})
    with pytest.raises(UserError, match="has no train split, only test"):
        opened(tmp_path, "train")


def test_numbered_classes_sort_by_value_and_take_their_names(tmp_path, pairs):
    write_files(tmp_path, {f"{n}/x.jpg": pairs[n][0] for n in (1, 2, 10)})
    assert opened(tmp_path).info.classes == ("1", "2", "10")
    write_files(tmp_path, {"classnames.txt": "one\ntwo\nten\n"})
    assert set(labelled(opened(tmp_path))) == {
        ("1/x.jpg", "one"),
        ("2/x.jpg", "two"),
        ("10/x.jpg", "ten"),
    }


def test_a_table_in_a_folder_wins_unless_told_otherwise(tmp_path, pairs):
    write_files(
        tmp_path, {"a/0.jpg": pairs[0][0], "metadata.csv": "file_name,text\na/0.jpg,hello\n"}
    )
    assert opened(tmp_path).read(0).texts == ("hello",)
    assert opened(tmp_path, dataset_type="folder").info.classes == ("a",)
    with pytest.raises(UserError, match=r"several tables: metadata\.csv, other\.csv"):
        opened(write_files(tmp_path, {"other.csv": ""}))


def test_tux_paint_holds_pictures_and_sounds():
    require(stamps := "/usr/share/tuxpaint/stamps")
    pictures = opened(f"{stamps}/animals/birds")
    assert pictures.info.modality == "image"
    assert pictures.read(0).texts == ("An Adelaide Rosella.",)
    sounds = opened(stamps, modality="audio")
    assert sounds.read(0).content.startswith(b"OggS") and "animals" in sounds.info.classes


def test_coco_captions(tmp_path, pairs):
    notes = [(9, "nine"), (4, " four\n"), (9, "nine again")]
    sections = {
        "info": {},
        "images": [{"id": n, "file_name": f"{n}.jpg"} for n in (4, 9, 5)],
        "annotations": [{"image_id": n, "caption": text} for n, text in notes],
    }
    write_files(tmp_path, {f"val2017/{n}.jpg": pairs[n][0] for n in (4, 5, 9)})
    files = {
        "captions_val2017.json": json.dumps(sections, indent=1),
        "captions_train2017.json": "{}",
    }
    write_files(tmp_path / "annotations", files | {"instances_val2017.json": '{"images": []}'})
    for source in [opened(tmp_path, "val"), opened(tmp_path / "annotations/captions_val2017.json")]:
        *good, uncaptioned = pairs_of(source)
        assert good == [(pairs[4][0], "four"), (pairs[9][0], "nine", "nine again")]
        assert "caption is empty" in uncaptioned and source.locate(2)[1] == "image 5"
        assert source.read(1).image_id == 9
    with pytest.raises(UserError, match="neither COCO captions"):
        opened(tmp_path / "annotations/instances_val2017.json")


def test_vqa_annotations_and_tables(tmp_path, pairs):
    questions = [{"image_id": 42, "question": "Red?", "question_id": n} for n in (0, 42001)]
    answers = [
        {"question_id": n, "answers": [{"answer": "yes"}, {"answer": "2"}]} for n in (42001, 0)
    ]
    picture = "val2014/COCO_val2014_000000000042.jpg"
    rows = "".join(f'{n},{picture},Red?,"[""yes"", 2]"\n' for n in (0, 42001))
    files = {
        "v2_OpenEnded_mscoco_val2014_questions.json": json.dumps({"questions": questions}),
        "v2_mscoco_val2014_annotations.json": json.dumps({"annotations": answers}),
        "t.csv": f"question_id,filepath,question,answers\n{rows}",
    }
    write_files(tmp_path, files | {picture: pairs[0][0]})
    for name in ["", *files]:
        source = opened(tmp_path / name, "val")
        found = [(x.content, x.question, x.question_id, x.answers) for x in samples_of(source)]
        assert found == [(pairs[0][0], "Red?", n, ("yes", "2")) for n in (0, 42001)]
        assert source.info.has_questions and source.info.has_answers
    (tmp_path / "v2_mscoco_val2014_annotations.json").unlink()
    assert not opened(tmp_path).info.has_answers
