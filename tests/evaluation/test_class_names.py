"""Which name each label gets, from `--classnames` and from the data's own `classnames.txt`."""

import pytest

from hvdclip.config.data import ReadConfig
from hvdclip.config.evaluation import TaskConfig
from hvdclip.errors import UserError
from hvdclip.evaluation.tasks.prompts import choose_prompts
from tests.data.files import opened, write_files, write_tar
from tests.evaluation.labelled import CLASSES, rows_of, write_table


@pytest.fixture(params=["names.txt", "classnames.txt"])
def named(request, tmp_path):
    """The name of each label, and all the classes."""

    def named(labels, text, encoding=None):
        members = [(f"{n}.{x}", label) for n, label in enumerate(labels) for x in ("jpg", "cls")]
        write_files(tmp_path, {request.param: text})
        dataset = opened(write_tar(tmp_path / "0.tar", members), encoding=encoding)
        flag = str(tmp_path / "names.txt") if request.param == "names.txt" else None
        prompts = choose_prompts(
            TaskConfig(reading=ReadConfig(encoding=encoding), classnames=flag), dataset.info
        )
        numbers = [prompts.numbers[dataset.read(n).labels[0]] for n in range(len(labels))]
        return [prompts.classes[x] for x in numbers], prompts.classes

    return named


@pytest.mark.parametrize(
    ("labels", "text"),
    [
        ("n00000007 n00000002", "n00000002 sea lion, seal\nn00000007 cat, Felis catus"),
        ("n00000007 n00000002", "n00000007\tcat\r\nn00000002\tsea lion, seal\r\n"),
        ("n00000007 n00000002", '{"0": ["n00000002", "sea_lion"], "1": ["n00000007", "cat"]}'),
        ("2 1", "n00000002 1 sea_lion\nn00000007 2 cat"),
        ("1 2", "2 sea lion\n1 cat"),
        ("1 2", "1. cat\n2. sea lion"),
        ("1 2", "cat\nsea lion"),
        ("0 1", '1,"sea lion, seal"\n0,cat'),
        ("0 1", "{0: 'cat, Felis catus',\n 1: 'sea lion'}"),
        ("0 1", "sea lion;1\ncat;0"),
        ("17 90", "id,name\n090,sea lion\n017,cat"),
        ("/m/0b /m/0a", 'index,mid,display_name\n0,/m/0a,"sea lion"\n1,/m/0b,"cat"'),
        ("1 2", "Our classes\nno.,animal,checked\n1.0,cat,yes\n---\n2.0,sea lion,no"),
        ("c1 c0", "c0: sea lion\nc1: cat"),
        ("Felis Otaria", "Otaria\tsea lion\nFelis\tcat"),
        ("cat sea_lion", "1 sea lion\n2 cat"),
    ],
)
def test_labels_find_their_names(named, labels, text):
    found, classes = named(labels.split(), text)
    assert found == sorted(classes) == ["cat", "sea lion"]


@pytest.mark.parametrize(
    "names",
    [
        ["3 wheeler", "18 hole course"],
        ["bicycle", "1 wheeler", "2 seater"],
        ["1 star", "2 stars", "3 stars"],
        ["0 legs", "1 leg"],
        ["1,000 yen", "5,000 yen"],
        ["0:15", "1:30"],
        ["tench, Tinca tinca", "goldfish, Carassius auratus"],
    ],
)
def test_a_number_that_belongs_to_the_name_is_kept(named, names):
    assert named(list(map(str, range(len(names)))), "\n".join(names)) == (names, names)


@pytest.mark.parametrize("saved_as", ["gbk", "utf-8-sig"])
def test_the_datas_encoding_applies_to_names_that_are_not_utf_8(named, saved_as):
    assert named(["0", "1"], "1 海狮\n0 猫".encode(saved_as), "gbk")[0] == ["猫", "海狮"]


def test_classes_that_share_their_first_synonym_keep_the_others(named):
    found, _ = named(["0", "1", "2"], "0 crane, bird\n1 crane, machine\n2 cat, Felis")
    assert found == ["crane, bird", "crane, machine", "cat"]


@pytest.mark.parametrize(
    ("labels", "text", "message"),
    [
        ("0 1", "1 cat\n2 dog", "ids from 1 to 2, but none for the data's label '0'"),
        ("n00000001 n00000003", "n00000001 cat\nn00000002 dog", "label 'n00000003'"),
        ("1 2", "1 sea\nlion\n2 cat", "begin with an id, but 'lion' does not"),
        ("1 2 3", "cat\ndog", "its label and a tab"),
    ],
)
def test_labels_without_a_name_are_refused(named, labels, text, message):
    with pytest.raises(UserError, match=message):
        named(labels.split(), text)


def test_labels_that_start_at_one_score_like_those_from_zero(run, data, tmp_path):
    def scores(first):
        tables = {}
        for split in ("train", "test"):
            rows = [[x[0], CLASSES.index(x[2]) + first] for x in rows_of(data / f"{split}.csv")[1:]]
            tables[split] = write_table(tmp_path / f"{split}.csv", [["filepath", "label"], *rows])
        zeroshot = ["eval", "--task", "zeroshot", "--data", tables["test"], *templates]
        probe = ["--train-data", tables["train"], "--test-data", tables["test"], "--strength", 1]
        return (
            run(*zeroshot, "--classnames", tmp_path / "names"),
            run("probe", *probe),
            run(*zeroshot),
        )

    write_files(tmp_path, {"names": "\n".join(CLASSES)})
    templates = ["--templates", data / "templates.txt"]
    (named, probe, unnamed), wanted = scores(1), scores(0)
    assert [named["metrics"], probe["metrics"]] == [x["metrics"] for x in wanted[:2]]
    assert named["classnames"] == CLASSES and unnamed["classnames"] == list("123456")
    assert probe["notes"] == wanted[1]["notes"]
