import json

import numpy as np
import pytest
from PIL import Image

from hvdclip.cli.main import main
from hvdclip.errors import UserError
from tests.data.files import noise, sound, tone, video, write_files, write_shards, write_table
from tests.jobs import HVDCLIP, run


@pytest.fixture
def check(capsys):
    def findings(*words):
        assert main(["check", *map(str, words), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return findings


def test_findings(tmp_path, pairs, check):
    extra = [pairs[0], (pairs[1][0], "the same picture under five more words"), (b"<html>", "x")]
    table = write_table(tmp_path, pairs + extra)
    found = check(table)
    assert (found["total"], found["samples"], found["modality"]) == (27, 26, "image")
    assert found["sizes"]["width"] == {"min": 40, "median": 40, "max": 40}
    assert found["sizes"]["caption_words"] == {"min": 3, "median": 3, "max": 7}
    assert [found["duplicates"][x] for x in ("contents", "captions", "pairs")] == [2, 1, 1]
    assert found["duplicates"]["examples"][0] == [f"{table}, line 2", f"{table}, line 26"]
    (bad,) = found["bad"]
    assert (bad["id"], bad["file"], bad["row"]) == (26, str(table), "line 28")
    assert check(table, "--workers", 2) == found
    assert check(table, "--limit", 9)["samples"] == 9


def test_too_many_bad_samples_are_exit_2_after_the_report(tmp_path, pairs):
    shards = write_shards(tmp_path, [*pairs[:3], (b"", "x")], 10)
    output = run(*HVDCLIP, "check", shards, code=2)
    assert "4: 3 usable, 1 bad" in output and "00000.tar, 000003: the file is empty" in output
    assert "1 of 4 samples are bad" in output and "Traceback" not in output
    assert main(["check", str(shards), "--max-bad-fraction", "0.25"]) == 0


def test_data_without_captions_or_labels_is_refused(tmp_path, pairs):
    with pytest.raises(UserError, match="no captions and no labels"):
        main(["check", str(write_files(tmp_path, {"0.jpg": pairs[0][0]}))])


def test_names_in_the_data_cannot_steer_the_terminal(tmp_path, pairs, capsys):
    main(["check", str(write_files(tmp_path, {"\x1b[2Jcat/0.jpg": pairs[0][0]}))])
    assert "1: \\x1b[2Jcat (1)" in capsys.readouterr().out


def test_every_modality_is_measured_and_previewed(tmp_path, pairs, check):
    cases = {
        "0.jpg": (pairs[0][0], "height", 32),
        "0.wav": (sound(tone(8000, 1.5), 8000), "seconds", 1.5),
        "0.mp4": (video([noise(n) for n in range(5)]), "frames", 5),
    }
    for name, (content, measure, expected) in cases.items():
        sheet, folder = (
            tmp_path / f"{name}.png",
            write_files(tmp_path / name[2:], {f"a/{name}": content}),
        )
        found = check(folder, "--preview", sheet, "--image-size", 32)
        assert found["sizes"][measure]["max"] == expected
        assert found["classes"] == [{"name": "a", "samples": 1}]
        assert np.asarray(Image.open(sheet))[8:40, 8:40].std() > 5
    texts = write_files(tmp_path, {"t.csv": "a,b,c,score\nx y,p,n,2\n"}) / "t.csv"
    assert (check(texts)["scores"], check(texts)["sizes"]["text_words"]["max"]) == ([2, 2], 2)
