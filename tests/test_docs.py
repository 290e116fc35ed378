"""The manual's examples run, its links lead somewhere, and every recipe loads."""

import re
import runpy
import shlex
import sys
from unittest import mock

import pytest

from hvdclip.cli import arguments, probe
from hvdclip.cli.main import COMMANDS, main
from hvdclip.cli.train import read_config
from hvdclip.config.evaluation import TaskConfig
from hvdclip.config.parsing import build, read_yaml
from hvdclip.data.digits import write_digits
from hvdclip.evaluation.suite import read_suite
from hvdclip.launcher.command import is_python
from tests.jobs import ROOT, elastic_horovodrun, run

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RECIPES = sorted(ROOT.glob("launch/recipes/*.yaml"))


def each(files):
    return pytest.mark.parametrize("file", files, ids=lambda file: file.name)


def blocks(file, language):
    return re.findall(rf"^```{language}\n(.*?)^```", file.read_text(), re.DOTALL | re.MULTILINE)


@each([page for page in PAGES if blocks(page, "python")])
def test_python_examples_run(file, tmp_path):
    program = "\n".join(blocks(file, "python"))
    (tmp_path / "example.py").write_text(program + "\nprint('reached the end')")
    if ".csv" in program:
        write_digits(tmp_path)  # As train.csv and test.csv.
    is_job = "elastic_run" in program
    assert not is_job or len(program.splitlines()) < 40
    start = elastic_horovodrun(2) if is_job else []
    # As a module, it is a fork that has done its imports. The README's example starts afresh.
    script = ["example.py"] if file.name == "README.md" else ["-m", "example"]
    output = run(*start, sys.executable, *script, cwd=tmp_path)
    assert output.count("reached the end") == 1 + is_job


def commands_in(text):
    """The words after `hvdclip` in each command, and in any command of ours that it launches."""
    for line in text.replace("\\\n", " ").splitlines():
        if found := re.search(rf"\bhvdclip ((?:{'|'.join(COMMANDS)})\b.*)", line):
            words = shlex.split(found[1], comments=True)
            yield words
            if "--" in words and not is_python(words[words.index("--") + 1]):
                yield words[words.index("--") + 1 :]


class Parsed(Exception):
    pass


def test_every_command_shown_has_only_flags_that_exist(capsys):
    shown = [block for page in PAGES for block in blocks(page, "sh")]
    shown += [re.sub(r"(?m)^#", "", file.read_text()) for file in RECIPES]
    for command in COMMANDS:
        with pytest.raises(SystemExit):
            main([command, "--help"])
        shown.append(capsys.readouterr().out.partition("Example")[2].partition("\n\n")[0])
    commands = [words for text in shown for words in commands_in(text) if "..." not in words]
    assert len(commands) > 30
    with (
        mock.patch.object(arguments.parsing, "read_settings", return_value={}),
        mock.patch.object(arguments.parsing, "build", side_effect=Parsed),
        mock.patch("hvdclip.api.complete_command", side_effect=Parsed),
    ):
        for words in commands:
            with pytest.raises(Parsed):
                main(words)


@each(RECIPES)
def test_recipes_load(file):
    if "tasks" in (recipe := read_yaml(file, "a recipe")):
        assert len(read_suite(str(file), build(TaskConfig, {}))) > 1
    elif "shots" in recipe:
        assert probe.read_config(["--config", str(file)]).models.model
    else:
        assert read_config(["--config", str(file)]).batch.global_batch_size


@each(PAGES)
def test_links_lead_somewhere(file):
    for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", file.read_text()):
        path = file.parent / (target or file.name)
        assert path.exists(), target
        if heading:
            titles = re.findall(r"(?m)^#+ (.*)", path.read_text().lower())
            assert heading in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in titles]


def test_the_page_of_flags_is_current():
    page = runpy.run_path(str(ROOT / "docs/write_flags.py"))["page"]()
    assert (ROOT / "docs/flags.md").read_text() == page, "run `python docs/write_flags.py`"
    rows = [row.split(" | ") for row in page.splitlines() if row.startswith("| `")]
    assert [name for name, meaning, _ in rows if not meaning.endswith(".")] == []
