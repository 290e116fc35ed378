"""Which column is taken for what."""

import json
import re
import shlex

import pytest

from hvdclip.cli.main import main
from hvdclip.config.data import ReadConfig, TrainDataConfig
from hvdclip.config.evaluation import TaskConfig
from hvdclip.data.description import examples
from hvdclip.data.opening import open_training_dataset
from hvdclip.errors import UserError
from hvdclip.evaluation.suite import read_suite
from tests.data.files import opened, write_files

A = ["a kite over the dunes", "two dogs in a yard", "an old tram", "bread on a board"]
P = ["a kite in the wind", "dogs at play outside", "a tram from the past", "a loaf to be cut"]
N = ["a bowl of soup", "an empty road", "a tall green tree", "rain on a window"]
CELLS = {
    "A": A,
    "P": P,
    "N": N,
    "S": ["4.5", "3.8", "0.2", "1.0"],
    "#": ["0", "1", "2", "3"],
    "year": ["2020", "2021", "1999", "2020"],
    "id": ["x-17", "x-4", "x-9", "x-1"],
    "word": ["news", "news", "blog", "blog"],
    "nli": ["entailment", "neutral", "contradiction", "neutral"],
    "bit": ["1", "0", "1", "0"],
    "three": ["0", "1", "2", "0"],
    "class": ["2", "1", "4", "1"],
    "same": ["ham"] * 4,
    "system": ["you are a helpful model"] * 4,
    "yes": ["yes", "no", "yes", "no"],
    "formula": ["H2O", "CO2", "O3", "CH4"],
    "F": [f"{n}.jpg" for n in range(4)],
}
PAIR = {"anchor": A[0], "positive": P[0], "negatives": []}
TRIPLET, SCORED = PAIR | {"negatives": N[:1]}, PAIR | {"score": 4.5}
CAPTIONED = {"file": "0.jpg", "captions": A[:1]}


def write(folder, header, kinds, name="t.tsv"):
    """Both are lists joined by commas: the columns' names, and the keys of their `CELLS`."""
    rows = list(zip(*(CELLS[x] for x in kinds.split(",")), strict=True))
    lines = ["\t".join(x) for x in [header.split(",")] * bool(header) + rows]
    if name.endswith(".jsonl"):
        lines = [json.dumps(dict(zip(header.split(","), x, strict=True))) for x in rows]
    media = {x: x for x in CELLS["F"]} if "F" in kinds or header == "id,text,label" else {}
    return write_files(folder, {name: "\n".join(lines), **media}) / name


def first(path, **options):
    dataset = opened(path, **options)
    assert len(dataset) == 4
    return examples(dataset, 1)[0]


@pytest.mark.parametrize(
    ("header", "kinds", "expected"),
    [
        ("index,genre,filename,year,sentence1,sentence2,score", "#,word,id,year,A,P,S", SCORED),
        ("pair_ID,sentence_B,sentence_A,relatedness_score,judgment", "#,P,A,S,nli", SCORED),
        ("id,qid1,qid2,question1,question2,is_duplicate", "#,id,id,A,P,bit", PAIR | {"score": 1}),
        ("Quality,#1 ID,#2 ID,#1 String,#2 String", "bit,year,year,A,P", PAIR | {"score": 1}),
        ("anchor,negative,positive", "A,N,P", TRIPLET),
        ("neg,pos,pos_scores,prompt,query,type", "N,P,S,N,A,word", TRIPLET),
        ("answer,negative_1,query_id,question,url", "P,N,id,A,id", TRIPLET),
        ("sent0,sent1,hard_neg", "A,P,N", TRIPLET),
        ("question,answer,explanation,bucket", "A,P,N,word", PAIR),
        ("hypothesis,label,premise", "P,nli,A", PAIR | {"labels": ["entailment"]}),
        ("sentence1,sentence2,relation", "A,P,nli", PAIR | {"labels": ["entailment"]}),
        ("premise,hypothesis,label", "A,P,three", PAIR | {"labels": ["0"]}),
        ("question,distractor1,correct_answer,support", "A,N,P,A", TRIPLET),
        ("question_title,question_content,best_answer", "A,N,P", PAIR),
        ("query,esci_label,product_title", "A,word,P", PAIR),
        ("anchor,target,context,score", "A,P,id,S", SCORED),
        ("sentence_A,sentence_B,score,sentence_A_original", "A,P,S,N", SCORED),
        ("prompt,chosen,rejected,model", "A,P,N,word", TRIPLET),
        ("system,prompt,response", "system,A,P", PAIR),
        ("source,target,lang_pair", "A,P,same", PAIR),
        ("comment,reply,label", "A,P,bit", PAIR | {"score": 1}),
        ("username,comment,label", "word,A,bit", {"anchor": A[0], "labels": ["1"]}),
        ("query,passage,relevance_score", "A,P,S", SCORED),
        ("sentence1,sentence2,match", "A,P,yes", PAIR | {"labels": ["yes"]}),
        ("document,summary", "A,P", PAIR),
        ("context,response", "A,P", PAIR),
        ("query,question", "A,P", PAIR),
        ("_id,text,summary", "id,A,P", PAIR),
        ("_id,title,text,authors", "id,word,A,N", {"anchor": f"news {A[0]}"}),
        ("accession,abstract", "id,A", {"anchor": A[0]}),
        ("question,answer,rating", "A,P,S", PAIR),
        ("formula,description", "formula,P", PAIR | {"anchor": "H2O"}),
        ("document,label", "A,word", {"anchor": A[0], "labels": ["news"]}),
        ("good,bad", "A,P", PAIR),
        ("english,french", "A,P", PAIR),
        ("source,target", "A,P", PAIR),
        ("prompt,completion", "A,P", PAIR),
        ("foo,bar,baz", "A,P,N", TRIPLET),
        ("row,foo,bar", "id,A,P", PAIR),
        ("", "A,P", PAIR),
        ("", "A,P,N", TRIPLET),
        ("", "A,P,S", SCORED),
        ("", "#,year,S,A,P", SCORED),
        ("", "A,bit", {"anchor": A[0], "labels": ["1"]}),
        ("id,review,sentiment", "id,A,word", {"anchor": A[0], "labels": ["news"]}),
        ("_id,title,text", "id,word,A", {"anchor": f"news {A[0]}"}),
        ("filepath,title,category", "F,A,word", CAPTIONED),
        ("photo,width,description", "F,year,A", CAPTIONED),
        ("image,file_name,caption", "id,F,A", CAPTIONED),
        ("file_name,caption_2,caption_1", "F,P,A", {"file": "0.jpg", "captions": [A[0], P[0]]}),
        ("filename,fold,target,category", "F,#,bit,word", {"file": "0.jpg", "labels": ["news"]}),
        ("", "F,A", CAPTIONED),
        ("", "A,F", CAPTIONED),
        ("", "F,word", {"file": "0.jpg", "labels": ["news"]}),
    ],
)
def test_names_decide_and_then_order(tmp_path, header, kinds, expected):
    assert first(write(tmp_path, header, kinds)) == expected
    if header:
        assert first(write(tmp_path, header, kinds, "t.jsonl")) == expected


@pytest.mark.parametrize(
    ("header", "kinds", "expected"),
    [
        ("context,question,answer", "P,A,N", PAIR),
        ("label,title,content", "bit,P,A", {"anchor": A[0], "labels": ["1"]}),
        ("sentence1,sentence2,label,score", "A,P,bit,S", SCORED),
        ("Question,DocumentTitle,Sentence,Label", "A,N,P,bit", PAIR | {"score": 1}),
        ("Question,Best Answer,Correct Answers,Incorrect Answers", "A,P,A,N", TRIPLET),
        ("left,right,price", "A,P,S", PAIR),
        ("v1,v2", "same,A", {"anchor": A[0], "labels": ["ham"]}),
        ("keyword,text,target", "word,A,bit", {"anchor": A[0], "labels": ["1"]}),
        ("", "class,N,A", {"anchor": A[0], "labels": ["2"]}),
        ("", "word,A,P,S", SCORED),
        ("", "A,word", {"anchor": A[0], "labels": ["news"]}),
        ("filepath,foo,bar", "F,N,A", CAPTIONED),
        ("id,text,label", "#,A,word", {"anchor": A[0], "labels": ["news"]}),
        ("left,right,caption", "F,F,A", CAPTIONED),
    ],
)
def test_of_two_readings_neither_is_taken_but_a_flag_gives_each(tmp_path, header, kinds, expected):
    path = write(tmp_path, header, kinds)
    with pytest.raises(UserError, match="Choose with") as refusal:
        opened(path)
    offers = re.findall(r"--columns (.*?)(?:, or |\.$)", str(refusal.value))
    assert len(offers) > 1
    assert expected in [first(path, columns=tuple(shlex.split(x))) for x in offers]


@pytest.mark.parametrize(
    ("header", "kinds", "flag"),
    [
        ("foo,bar,baz", "A,P,N", "negative="),
        ("premise,hypothesis,label", "A,P,bit", "score=label"),
    ],
)
def test_a_guess_is_warned_of_until_a_flag_settles_it(tmp_path, header, kinds, flag):
    path = write(tmp_path, header, kinds)
    assert f"--columns {flag}" in opened(path).info.warnings[0]
    assert not opened(path, columns=(flag,)).info.warnings


def test_a_list_of_texts_with_a_list_of_labels_is_no_sample(tmp_path):
    row = json.dumps({"sentences": A, "labels": CELLS["word"]})
    with pytest.raises(UserError, match="Write a row for each text"):
        opened(write_files(tmp_path, {"t.jsonl": row}) / "t.jsonl")


def test_the_id_of_a_photo_does_not_make_sentences_a_table_of_files(tmp_path):
    row = json.dumps({"captionID": "7.jpg#4", "sentence1": A[0], "sentence2": P[0]}) + "\n"
    assert first(write_files(tmp_path, {"t.jsonl": 4 * row}) / "t.jsonl") == PAIR


def test_a_first_row_of_single_words_may_be_either(tmp_path):
    path = write_files(tmp_path, {"t.csv": "cat,chat\ndog,chien\nfox,renard\n"}) / "t.csv"
    with pytest.raises(UserError, match=r"anchor=cat positive=chat.*anchor=1 positive=2"):
        opened(path)
    assert len(opened(path, columns=("anchor=cat", "positive=chat"))) == 2
    assert len(opened(path, columns=("anchor=1 positive=2",))) == 3


def test_plain_lists_and_corpora_keep_every_text_and_their_ids(tmp_path):
    lines = ["kites", 'a kite, a "string", a boy', "one, two", "text", "007"]
    files = {"a.txt": "\n".join(lines), "b.tsv": "d7\tthe first text\nd9\tthe second text"}
    files["c.jsonl"] = '{"id": "d7", "contents": "the first text"}'
    files["d.jsonl"] = '{"_id": "d7", "text": "the first text", "summary": "a text"}'
    write_files(tmp_path, files)
    assert opened(tmp_path / "d.jsonl").read(0).key == "d7"
    assert [x["anchor"] for x in examples(opened(tmp_path / "a.txt"), 9)] == lines
    for name in ("b.tsv", "c.jsonl"):
        sample = opened(tmp_path / name).read(0)
        assert (sample.key, sample.content, sample.texts) == ("d7", "the first text", ())


def test_keys_that_first_come_late_are_read(tmp_path):
    early = json.dumps({"anchor": "a b", "positive": "c d", "negative": None}) + "\n"
    late = json.dumps({"anchor": "a b", "positive": "c d", "negative_2": "e f", "odd": "g"})
    path = write_files(tmp_path, {"t.jsonl": early * 2000 + late}) / "t.jsonl"
    assert opened(path).read(2000).negatives == ("e f",)
    assert opened(path, columns=("negative=odd",)).read(2000).negatives == ("g",)


def test_labels_are_split_only_where_the_column_says_that_there_are_several(tmp_path):
    def read(name, cells):
        rows = "".join(f'{n}.jpg,"{x}"\n' for n, x in enumerate(cells))
        write_files(tmp_path, {"0.jpg": "0", "1.jpg": "1", "t.csv": f"file,{name}\n{rows}"})
        info = opened(tmp_path / "t.csv").info
        return info.classes, "--label-separator" in "".join(info.warnings)

    assert read("labels", ["tap,home", "gate,home"]) == (("gate", "home", "tap"), False)
    assert read("label", ["tap,home", "gate,home"]) == (("gate,home", "tap,home"), True)
    assert read("labels", ["boat, skiff", "kite"]) == (("boat, skiff", "kite"), False)


def test_a_split_column_selects_rows_and_classes_keep_their_numbers(tmp_path):
    rows = ["ant,train", "bee,TRAIN", "cat,validation", "bee,test", "ant,extra"]
    files = {f"{n}.jpg": str(n) for n in range(5)}
    files["t.csv"] = "file,label,split\n" + "".join(f"{n}.jpg,{x}\n" for n, x in enumerate(rows))
    path = write_files(tmp_path, files) / "t.csv"
    assert [len(opened(path, x)) for x in (None, "train", "val", "test")] == [5, 2, 1, 1]
    test = opened(path, "test")
    assert (test.read(0).labels, test.info.classes) == ((1,), ("ant", "bee", "cat"))
    assert (
        test.locate(0)[1] == "line 5"
        and "1 row(s) with a split such as 'extra'" in test.info.warnings[0]
    )
    assert len(opened(path, "test", columns=("split=",))) == 5
    sources = "file,label,dataset\n0.jpg,ant,coco_train\n1.jpg,bee,coco_val"
    assert len(opened(write_files(tmp_path, {"s.csv": sources}) / "s.csv", "train")) == 2
    path.write_text(files["t.csv"].replace("train", "val").replace("TRAIN", "val"))
    with pytest.raises(UserError, match="no train rows"):
        opened(path, "train")


def test_pairs_with_classes_are_not_trained_on_as_matches(tmp_path):
    data = TrainDataConfig(train_data=str(write(tmp_path, "premise,hypothesis,label", "A,P,nli")))
    with pytest.raises(UserError, match=r"'contradiction'.*--columns label=\."):
        open_training_dataset(data, ReadConfig())
    assert len(open_training_dataset(data, ReadConfig(columns=("label=",)))) == 4


def test_no_flag_is_ignored_in_silence(tmp_path):
    texts, files = write(tmp_path, "anchor,positive", "A,P", "t.jsonl"), write(tmp_path, "", "F,A")
    folder = write_files(tmp_path / "loose", {"0.jpg": "0", "0.json": '{"caption": "a"}'})
    for path, options, flag in [
        (texts, {"media_root": str(tmp_path)}, "--media-root"),
        (texts, {"csv_separator": ";"}, "--csv-separator"),
        (texts, {"label_separator": ";"}, "--label-separator"),
        (texts, {"csv_caption_key": "positive"}, "--columns caption=positive"),
        (files, {"columns": ("file=1", "caption=2", "score=2")}, "--columns score=2"),
        (folder, {"columns": ("anchor=x",)}, "--columns anchor=x"),
        (folder, {"columns": ("caption=alt",)}, "--columns caption=alt"),
        (folder, {"media_root": str(tmp_path)}, "--media-root"),
    ]:
        assert f"{flag} does not apply" in "".join(opened(path, **options).info.warnings)
    for words, message in [(("colour=red",), "ROLE=NAME"), (("file=a", "file=b"), "Keep one")]:
        with pytest.raises(UserError, match=message):
            ReadConfig(columns=words)


def test_a_suite_entry_has_its_own_columns(tmp_path):
    entries = ["{anchor: a, negative: [n1, n2]}", "[anchor=a, negative=n1, negative=n2]"]
    entries.append("'anchor=a negative=n1 negative=n2'")
    suite = "".join(f"- {{task: sts, data: d, columns: {x}}}\n" for x in entries)
    path = write_files(tmp_path, {"s.yaml": suite}) / "s.yaml"
    for entry in read_suite(str(path), TaskConfig(reading=ReadConfig(columns=("score=s",)))):
        assert entry.config.reading.roles() == {"anchor": ("a",), "negative": ("n1", "n2")}


def test_every_command_says_what_it_took_for_what(tmp_path, capsys, caplog):
    path = write(tmp_path, "genre,sentence1,sentence2,score", "word,A,P,S")
    assert main(["check", str(path), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["columns"] == {"anchor": "sentence1", "positive": "sentence2", "score": "score"}
    assert found["examples"][0] == SCORED and len(found["examples"]) == 3
    with caplog.at_level("INFO", "hvdclip"):
        opened(path, "test")
    assert main(["check", str(path), "--split", "test"]) == 0
    for said in (caplog.text, capsys.readouterr().out):
        assert all(
            x in said for x in ("anchor: sentence1", "genre", repr(P[0]), "no part marked test")
        )
