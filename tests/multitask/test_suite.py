"""One model on every kind of task: against open_clip used directly, and at any worker count."""

import json

import numpy as np
import open_clip
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from hvdclip.errors import UserError
from hvdclip.evaluation.tasks.captioning import score_captions
from tests.evaluation.labelled import command, read_result, write_table
from tests.faults import Faults, fault
from tests.jobs import HVDCLIP, elastic_horovodrun, horovodrun, require, run
from tests.multitask.corpus import COUNT, NAMES, QUESTIONS, caption, human_answers
from tests.runs import last_checkpoint

SUITE = """
tasks:
  - {task: zeroshot, data: stills.csv, templates: templates.txt}
  - {task: zeroshot, data: texts.csv, templates: templates.txt}
  - {task: zeroshot, data: videos.csv, templates: templates.txt, frames: 2, views: 3}
  - {task: retrieval, data: videos.csv, frames: 2, views: 3}
  - {task: vqa, data: questions.json}
  - {task: caption, data: captions.json}
  - {task: caption, data: videos.csv, frames: 2, beams: 3}
"""
LABELS = np.arange(COUNT) % 3


@pytest.fixture(scope="module")
def suite(coca, corpus, tmp_path_factory):
    """The command, and the folder of its results in one process."""
    require("pycocoevalcap")
    folder = tmp_path_factory.mktemp("suite")
    (folder / "suite.yaml").write_text(SUITE)
    words = ["eval", "--model", coca, "--suite", folder / "suite.yaml", "--batch-size", 3]
    words += ["--precision", "fp64", "--feature-cache-gb", 0, "--max-bad-fraction", 0.1]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(corpus)
        command(*words, "--output", folder / "out.json")
    return words, folder


class Peer:
    """The run as open_clip loads it."""

    def __init__(self, run, corpus):
        name, weights = f"local-dir:{last_checkpoint(run)}/architecture", last_checkpoint(run)
        self.network, _, self.transform = open_clip.create_model_and_transforms(name)
        open_clip.load_checkpoint(self.network, str(weights / "model.safetensors"))
        self.network.eval().requires_grad_(False)
        self.tokenizer = open_clip.get_tokenizer(name)
        self.stills = self.pixels(map(Image.open, sorted(corpus.glob("images/*"))))

    def pixels(self, pictures):
        return torch.stack([self.transform(picture) for picture in pictures])

    def texts(self, texts):
        return self.network.encode_text(self.tokenizer(list(texts)))


@pytest.fixture(scope="module")
def peer(coca, corpus):
    return Peer(coca, corpus)


def results_of(suite):
    return read_result(suite[1] / "out.json")["results"]


def test_pictures_texts_and_videos_are_classified_as_by_hand(suite, peer, corpus):
    import av

    stills, texts, videos, retrieval = results_of(suite)[:4]
    classes = peer.texts(f"a {name} thing" for name in NAMES)
    views = []
    for number in range(COUNT):
        with av.open(corpus / f"videos/{number}.mp4") as container:
            frames = peer.pixels(frame.to_image() for frame in container.decode(video=0))
        views.append(peer.network.encode_image(frames)[torch.tensor([[1, 7], [3, 9], [5, 11]])])
    views = torch.stack(views)
    by_view = peer.network.logit_scale.exp() * F.normalize(views.mean(2), dim=-1) @ classes.T
    numbered = peer.texts(f"{caption(n)} {n}" for n in range(COUNT))
    for result, modality, scores in [
        (stills, "image", peer.network.encode_image(peer.stills) @ classes.T),
        (texts, "text", numbered @ classes.T),
        (videos, "video", by_view.softmax(2).mean(1)),
    ]:
        guesses = scores.argmax(1).numpy()
        counts = np.bincount(3 * LABELS + guesses, minlength=9).reshape(3, 3).tolist()
        assert (result["modality"], result["details"]["confusion"]["counts"]) == (modality, counts)
        assert result["metrics"]["acc1"] == pytest.approx(np.mean(guesses == LABELS))
    assert stills["metrics"]["acc1"] > 0.5 and videos["bad_samples"] == 2
    scores = views.mean((1, 2)) @ numbered.T
    ranks = (scores >= scores.diagonal()[:, None]).sum(1).double()
    assert retrieval["metrics"]["video_to_text_mean_rank"] == pytest.approx(ranks.mean().item())


def test_questions_are_answered_as_by_hand(suite, peer):
    submission, points = [], []
    for number, picture in enumerate(peer.network.encode_image(peer.stills)):
        prompts = peer.texts(f"question: {QUESTIONS[number % 3]} answer: {x}" for x in NAMES)
        is_cut_off = number % 3 == 2  # The answer lies beyond the context.
        answer = NAMES[0 if is_cut_off else (prompts @ picture).argmax()]
        submission.append({"question_id": 1000 + number, "answer": answer})
        agreeing = sum(answer in human.lower() for human in human_answers(number))
        points.append(min(1, 0.3 * agreeing))
    result = results_of(suite)[4]
    assert read_result(suite[1] / result["answers_file"]) == submission
    assert result["metrics"] == {"vqa_accuracy": pytest.approx(np.mean(points))}
    assert len({x["answer"] for x in submission}) > 1
    assert any("for 6 question(s) all answers tie" in note for note in result["notes"])


def test_captions_are_those_of_open_clips_forward_a_token_at_a_time(suite, peer):
    tokenizer, wanted = peer.tokenizer, []
    for pixels in peer.stills:
        tokens = [tokenizer.sot_token_id]
        while len(tokens) < 12 and tokens[-1] != tokenizer.eot_token_id:
            logits = peer.network(pixels[None], torch.tensor([tokens]))["logits"]
            tokens.append(int(logits[0, -1].argmax()))
        wanted.append(tokenizer.decode(tokens, skip_special_tokens=True).strip())
    result, of_videos = results_of(suite)[5:]
    listed = [{"image_id": 100 + n, "caption": x} for n, x in enumerate(wanted)]
    assert read_result(suite[1] / result["captions_file"]) == listed and len(set(wanted)) > 1
    references = [[caption(n), caption(n + 3)] for n in range(COUNT)]
    assert result["metrics"] == pytest.approx(score_captions(wanted, references))
    assert read_result(suite[1] / of_videos["captions_file"])[3]["image_id"] == "videos/3.mp4"
    assert min(result["metrics"]["CIDEr"], of_videos["metrics"]["CIDEr"]) > 0


@pytest.mark.parametrize("deaths", [False, True])
def test_the_suite_is_the_same_on_three_workers(suite, corpus, tmp_path, deaths):
    plan = [
        fault("hvdclip.models.adapted_towers:FrameTower.embed_views", rank=0, call=2),
        fault("hvdclip.models.open_clip.coca:CaptionDecoder.next_logits", rank=1, call=9, after=0),
    ]
    faults = Faults(tmp_path / "faults", *plan * deaths)
    start = elastic_horovodrun(3) if deaths else horovodrun(3)
    run(*start, *HVDCLIP, *suite[0], "--output", tmp_path / "out.json", cwd=corpus, env=faults.env)
    assert not faults.unfired()
    files = sorted(suite[1].glob("out*.json"))
    assert len(files) == 4
    for file in files:
        assert read_result(tmp_path / file.name) == read_result(file)


def test_data_without_answers_or_captions_gives_only_the_files(coca, corpus, tmp_path):
    still = next(corpus.glob("images/*"))
    table = write_table(tmp_path / "asked.csv", [["filepath", "question"], [still, "why?"]])
    words = ["eval", "--model", coca, "--data", table, "--output", tmp_path / "out.json"]
    with pytest.raises(UserError, match="Give --answers"):
        command(*words, "--task", "vqa")
    for listed in ("so\r\n", '[\n "so"\n]'):
        (tmp_path / "answers").write_text(listed)
        command(*words, "--task", "vqa", "--answers", tmp_path / "answers")
        assert read_result(tmp_path / "out.answers.json") == [{"question_id": 0, "answer": "so"}]
    withheld = tmp_path / "image_info_test2014.json"
    withheld.write_text(json.dumps({"images": [{"id": 7, "file_name": str(still)}]}))
    command(*words, "--data", withheld, "--task", "caption", "--max-tokens", 1)
    assert read_result(tmp_path / "out.captions.json") == [{"image_id": 7, "caption": "a"}]
    assert read_result(tmp_path / "out.json")["metrics"] == {}


def test_frame_folders_of_one_still_are_embedded_and_probed_like_it(coca, corpus, tmp_path):
    for number, still in enumerate(sorted(corpus.glob("images/*"))):
        place = f"{'test' if number > 13 else 'train'}/{NAMES[number % 3]}/{number:02}"
        for name in (f"stills/{place}.png", f"clips/{place}/1.png", f"clips/{place}/2.png"):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(still.read_bytes())
    found = []
    for name, modality in [("stills", "image"), ("clips", "video")]:
        data, out = tmp_path / name, tmp_path / f"{name}.json"
        flags = ["--model", coca, "--modality", modality, "--precision", "fp64"]
        command("embed", *flags, "--data", data, "--output", tmp_path / modality)
        command(
            "probe",
            *flags,
            "--train-data",
            data,
            "--test-data",
            data,
            "--strength",
            1,
            "--output",
            out,
        )
        found.append((np.load(tmp_path / modality / "features.npy"), read_result(out)["metrics"]))
    np.testing.assert_allclose(found[0][0], found[1][0], atol=1e-9)
    assert found[0][1] == pytest.approx(found[1][1])


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"task": "caption", "data": "captions.json"}, "cannot write captions"),
        ({"task": "zeroshot", "data": "ids.csv"}, "no column of texts.*--columns file=NAME"),
        ({"task": "vqa", "data": "questions.json", "answers": "questions.json"}, "no JSON list"),
        ({"task": "vqa", "data": "stills.csv"}, "vqa needs questions"),
        ({"task": "vqa", "data": "questions.json", "templates": "templates.txt"}, "needs {q}"),
        ({"task": "zeroshot", "data": "stills.csv", "modality": "audio"}, "--modality is audio"),
        ({"task": "probe", "train-data": "stills.csv", "test-data": "videos.csv"}, "one kind"),
    ],
)
def test_a_task_that_cannot_work_stops_the_suite_before_any_work(
    corpus, tmp_path, monkeypatch, entry, message
):
    monkeypatch.chdir(corpus)
    (tmp_path / "suite.yaml").write_text(
        json.dumps([{"task": "zeroshot", "data": "texts.csv"}, entry])
    )
    with pytest.raises(UserError, match=f"entry 2: .*{message}"):
        command(
            "eval",
            "--model",
            "tiny",
            "--suite",
            tmp_path / "suite.yaml",
            "--output",
            tmp_path / "out.json",
        )
    assert not (tmp_path / "out.json").exists()
