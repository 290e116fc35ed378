"""Flags, YAML files and texts of absurd size end in one message, or cost little."""

import base64
import re
import string
from random import Random
from unittest import mock

import ftfy
import pytest
import torch

from hvdclip.cli.main import COMMANDS, main
from hvdclip.cli.train import read_config
from hvdclip.config import parsing
from hvdclip.config.evaluation import TaskConfig
from hvdclip.config.model import ModelConfig
from hvdclip.errors import UserError
from hvdclip.evaluation.registry import find_task
from hvdclip.evaluation.suite import read_suite
from hvdclip.models.registry import build_model
from hvdclip.runs.trackers import destinations
from hvdclip.textfiles import read_lines
from tests.datasets import write_model
from tests.runs import records

LEAST = ["--model", "tiny", "--train-data", "x.csv", "--epochs", "1"]
# These may be large enough to make a run diverge, or to switch clipping off.
UP_TO_1E30 = ("lr", "finetune_lr", "grad_clip_norm")


def flags_of(command):
    with (
        mock.patch.object(parsing, "flags_of", wraps=parsing.flags_of) as spy,
        pytest.raises(SystemExit),
    ):
        main([command, "--help"])
    return list(parsing.flags_of(spy.call_args_list[0].args[0]))


def refusal(command, flag, value):
    words = [value] if flag.metadata["positional"] else [flag.spelling, value]
    if command == "scale":
        words = [value, "1"] if flag.name == "run" else ["run", "--", value]
    with pytest.raises(UserError) as caught:
        main([command, *words, *(["--", "train"] if command in ("launch", "drill") else [])])
    assert caught.value.exit_code == 2 and len(str(caught.value)) < 400
    return str(caught.value)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_number_has_limits_and_no_place_is_empty(command):
    places = {"model", "logs", "resume", "train_data", "test_data", "worker_logs", "run", "runs"}
    places |= {"train": {"name"}, "drill": set(), "report": set()}.get(command, {"output"})
    for flag in flags_of(command):
        if flag.kind in (int, float):
            huge = "1e31" if flag.name in UP_TO_1E30 else "1e30"
            for value in (huge, "9" * 400, "nan", "inf", "-1", "-1e-3"):
                expected = f"{flag.spelling} is .*, but needs .* at least .* at most "
                assert re.match(expected, refusal(command, flag, value)), value
        elif flag.name in places:
            assert re.match(f"{flag.spelling} is .* needs a name", refusal(command, flag, ""))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--workers 1e12", "--workers .* at most 1024"),
        ("--name .", "no folder of its own"),
        ("--name ..", "no folder of its own"),
        ("--name a/..", "no folder of its own"),
        ("--name ../logs/", "no folder of its own"),
        ("--name /", "no folder of its own"),
        ("--name " + "é" * 128, "at most 255 bytes"),
        ("--query-prompt " + "x" * 100_001, "at most 100,000 characters"),
    ],
    ids=lambda x: x[:20],
)
def test_flags_that_cannot_be_meant(flags, words):
    with pytest.raises(UserError, match=words):
        read_config([*LEAST, *flags.split()])


def test_a_run_takes_the_largest_values_that_are_allowed(training, tmp_path):
    names = "seed|batch_size|accum_freq|steps|warmup|grad_cl.*|lr_cycles|(save|keep|log|remote)_.*"
    chosen = [x for x in flags_of("train") if re.fullmatch(f"{names}|train_num_samples", x.name)]
    largest = [(x.spelling, x.metadata["maximum"]) for x in chosen]
    flags = [word for pair in largest for word in pair]
    run = training.here(tmp_path / "run", *flags, "--name", "sweep/a", "--stop-at-step", 2)
    assert [x["step"] for x in records(run.parent / "sweep/a")] == [1, 2]


def test_every_choice_that_a_help_names_is_accepted():
    def named(flag):
        return re.split(r", (?:or )?| or ", flag.metadata["help"].partition(": ")[2][:-1])

    flags = {(command, x.name): x for command in COMMANDS for x in flags_of(command)}
    for flag in flags.values():
        for choice in flag.metadata["choices"] or ():
            assert flag.convert(choice) == choice
    counts = {word: len(destinations(word)) for word in named(flags["train", "report_to"])}
    assert counts == {"tensorboard": 1, "wandb": 1, "both": 2, "none": 0}
    assert destinations("all") == destinations("tensorboard, wandb") == destinations("both")
    *tasks, _own = named(flags["eval", "task"])
    assert len({find_task(task) for task in tasks}) == len(tasks) > 4


def laughs(levels=9):
    lists = [f"&a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(levels)]
    return f"[&a0 lol, {', '.join(lists)}]"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f"name: {laughs()}", "line 1: with its aliases written out, it holds over"),
        (f"? {laughs()}\n: 1", "with its aliases written out"),
        (f"name: {laughs(4)}", "needs a single value"),
        (f"name: [&a {'x' * 50_000}, {'*a, ' * 400}]", "it is over 16 MB"),
        ("name: " + "[" * 5000, "32 levels"),
        ("name: &a [*a]", "recursive"),
        ("#" * (5 << 20), "over 4 MB"),
        ('name: "a\\0b"', "null character"),
        ("<<: 3", "<< needs"),
    ],
    ids=range(9),
)
def test_yaml_that_would_grow_without_end(tmp_path, text, words):
    config, suite = tmp_path / "run.yaml", tmp_path / "suite.yaml"
    config.write_text(text)
    suite.write_text(f"- task: zeroshot\n  {text}".replace("\n:", "\n  :"))
    with pytest.raises(UserError, match=f"run.yaml.*{words}") as caught:
        read_config([*LEAST, "--config", str(config)])
    assert len(str(caught.value)) < 1000
    with pytest.raises(UserError, match=f"suite.yaml.*{words.removeprefix('line 1')}"):
        read_suite(str(suite), parsing.build(TaskConfig, {}))


def test_anchors_and_merges(tmp_path):
    (suite := tmp_path / "suite.yaml").write_text(
        "- &pets {task: zeroshot, data: pets, templates: &prompts a.txt, split: val}\n"
        "- &cars {data: cars, <<: *pets}\n"
        "- {<<: [*cars, *pets], split: train, classnames: *prompts}\n"
    )
    entries = [x.config for x in read_suite(str(suite), parsing.build(TaskConfig, {}))]
    assert [(x.data, x.split, x.templates, x.classnames) for x in entries] == [
        ("pets", "val", "a.txt", None),
        ("cars", "val", "a.txt", None),
        ("cars", "train", "a.txt", "a.txt"),
    ]


def test_a_class_name_has_a_limit(tmp_path):
    (names := tmp_path / "names.txt").write_text("dog\n" + "x" * 100_001)
    with pytest.raises(UserError, match=r"names\.txt, line 2: it has 100,001 characters"):
        read_lines(names, "the class names")


def long_texts(length):
    random = Random(length)
    alphabets = [string.ascii_lowercase, "ab", "aeinst", "!?.-", "狗猫の写真", "привет", "😀🙂"]
    yield from ("".join(random.choices(letters, k=length)) for letters in alphabets)
    yield base64.b64encode(random.randbytes(length * 3 // 4)).decode()
    yield "a" * length
    yield "a photo of a dog " * (length // 17)
    yield "cats &" + "amp;" * (length // 4) + " dogs"


class Rationed(dict):
    def __init__(self, content, looks):
        super().__init__(content)
        self.looks = looks

    def get(self, *arguments):
        self.looks -= 1
        assert self.looks > 0, "the work grows faster than the word"
        return super().get(*arguments)


def test_long_texts_keep_their_tokens_and_cost_little(tmp_path):
    from open_clip.tokenizer import SimpleTokenizer

    model = build_model(ModelConfig(model=write_model(tmp_path)))
    ours, theirs = model.b.tokenizer, SimpleTokenizer()
    for text in (text for length in (65, 66, 200, 900) for text in long_texts(length)):
        assert ours.encode(text) == theirs.encode(text), text
    plain = [" A  Dog's <b>3km</b>, <end_of_text> ", "".join(map(chr, range(39, 127))), ""]
    for text in [*plain, "a\tb\x1b[0m", "cafÃ© &amp; ﬁsh", *plain]:
        assert ours.encode(text, True) == theirs.encode(text, True), text
    letters, *_, escapes = long_texts(99_000)
    ours.bpe_ranks = Rationed(ours.bpe_ranks, looks=20 * len(letters))
    with mock.patch("ftfy.fix_text", wraps=ftfy.fix_text) as fix_text:
        model.b.collate([escapes, letters, "&#" + "1" * 99_000])
    assert max(len(x.args[0]) for x in fix_text.call_args_list if "amp;" in x.args[0]) < 1000
    assert torch.equal(ours([letters]), theirs([letters[:500]], context_length=12))
