"""Coloured pictures as stills, videos, questions and captions, and a CoCa small enough for them."""

import json

import numpy as np
from PIL import Image

from tests.data.files import video
from tests.datasets import COLOURS, write_model
from tests.evaluation.labelled import write_table

NAMES = sorted(COLOURS)
COUNT = 20
QUESTIONS = ["what colour is it?", "which thing?", "is it {c}?"]


def write_coca(folder, decoder=None, **text):
    vision = {"attentional_pool": True, "attn_pooler_heads": 2, "attn_pooler_queries": 4}
    text = {"width": 16, "layers": 1, "embed_cls": True, "output_tokens": True} | text
    decoder = {"context_length": 12, "width": 16, "heads": 2, "layers": 1} | (decoder or {})
    vision |= {"output_tokens": True, "layers": 1}
    return write_model(folder, vision, text, multimodal_cfg=decoder, custom_text=True)


def picture(name, random):
    pixels = random.normal(random.normal(COLOURS[name], 50), 10, (16, 16, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def caption(number):
    return f"a {'very ' * (number % 4)}{NAMES[number % 3]} thing"


def human_answers(number):
    """From none to nine of the ten agree on the colour."""
    right = number % 10
    return [f"The {NAMES[number % 3].title()}."] * right + [NAMES[number % 2]] * (10 - right)


def write_corpus(folder):
    random = np.random.default_rng(0)
    for name in ("images", "videos"):
        (folder / name).mkdir()
    stills, videos = ([["filepath", "title", "label"]] for _ in range(2))
    images, captions, questions, answers = [], [], [], []
    for number in range(COUNT):
        name, file = NAMES[number % 3], f"{number:012}.jpg"
        picture(name, random).save(folder / "images" / file, "png")
        # The colour changes on the way, so that views disagree.
        frames = [picture(NAMES[(number + (n >= number % 13)) % 3], random) for n in range(12)]
        (folder / f"videos/{number}.mp4").write_bytes(video(frames))
        stills.append([f"images/{file}", caption(number), name])
        videos.append([f"videos/{number}.mp4", f"{caption(number)} {number}", name])
        images.append({"id": 100 + number, "file_name": file})
        captions += [{"image_id": 100 + number, "caption": caption(number + x)} for x in (0, 3)]
        ids = {"image_id": number, "question_id": 1000 + number}
        questions.append(ids | {"question": QUESTIONS[number % 3]})
        answers.append(ids | {"answers": [{"answer": x} for x in human_answers(number)]})
    (folder / "videos/empty.mp4").touch()
    (folder / "videos/half.mp4").write_bytes(video(frames)[:600])
    videos += [[f"videos/{name}.mp4", "broken", "red"] for name in ("empty", "half")]
    write_table(folder / "stills.csv", stills)
    write_table(folder / "videos.csv", videos)
    texts = [[f"{caption(n)} {n}", NAMES[n % 3]] for n in range(COUNT)]
    write_table(folder / "texts.csv", [["text", "label"], *texts])
    write_table(folder / "ids.csv", [["image_id", "label"], ["0a1", "red"], ["0a2", "blue"]])
    for name, content in {
        "captions": {"images": images, "annotations": captions},
        "questions": {"questions": questions},
        "annotations": {"annotations": answers},
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    (folder / "templates.txt").write_text("a {c} thing\n")
    return folder
