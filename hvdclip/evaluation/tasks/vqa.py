"""Visual question answering by ranking: the answer whose prompt lies nearest to the image."""

from __future__ import annotations

import json
import logging
import re
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from hvdclip.config.evaluation import TaskConfig
from hvdclip.elastic.sharing import SharedWork
from hvdclip.errors import UserError
from hvdclip.evaluation import results
from hvdclip.evaluation.features.encoder import Encoder
from hvdclip.evaluation.features.table import Features
from hvdclip.evaluation.tasks.base import SingleDatasetTask, TaskOutput
from hvdclip.evaluation.tasks.zeroshot import class_vectors
from hvdclip.textfiles import read_lines, read_text

log = logging.getLogger(__name__)

_TEMPLATE = "question: {q} answer: {c}"
_PLACEHOLDER = re.compile(r"\{([qca]?)\}")
_BATCHES_IN_A_PIECE = 16
_TIE_EPSILONS = 16
_PROMPTS_WORTH_A_LINE = 100_000
_NUMBERS = "zero one two three four five six seven eight nine ten".split()  # noqa: SIM905
_WORDS = {"a": "", "an": "", "the": "", "none": "0"} | {x: str(n) for n, x in enumerate(_NUMBERS)}


class QuestionAnswering(SingleDatasetTask):
    kind = "vqa"
    needs = ("questions",)

    def __init__(self, config: TaskConfig, encoder: Encoder) -> None:
        super().__init__(config, encoder)
        self._templates = _read_templates(config.templates)
        self._candidates = _read_answers(config.answers) if config.answers else []
        if self.dataset.info.has_answers:
            self.metrics = ["vqa_accuracy"]
        elif not self._candidates:
            raise UserError(f"{config.data} has no answers to choose among. Give --answers.")

    def run(self, work: SharedWork, output: Path | None = None) -> TaskOutput:
        features = self.encoder.extract(work, self.dataset)
        samples, scored = features.samples, TaskOutput({}, len(features.samples), features.bad)
        candidates = self._candidates or self._commonest(features)
        if not self._candidates:
            scored.notes.append(
                f"the candidates are the data's own {len(candidates):,} commonest answers, which "
                "flatters the model. Give those of the training data as --answers."
            )
        choices, tied = self._choose(work, features, candidates)
        if tied and len(candidates) > 1:
            scored.notes.append(
                f"for {tied:,} question(s) all answers tie, and the first is given. A prompt that "
                "is longer than the model's context loses its end."
            )
        given = [candidates[choice] for choice in choices]
        scores = [accuracy(x, s.answers) for x, s in zip(given, samples, strict=True) if s.answers]
        if self.metrics:
            scored.metrics = {"vqa_accuracy": statistics.fmean(scores or [0])}
        if any(len(sample.answers) in (2, 3) for sample in samples):
            scored.notes.append("a question with two or three human answers cannot score 1.")
        submission = [
            {"question_id": sample.question_id, "answer": answer}
            for sample, answer in zip(samples, given, strict=True)
        ]
        scored.metadata = {"templates": self._templates, "candidates": len(candidates)}
        scored.metadata |= {"scored_questions": len(scores)}
        scored.metadata |= results.write_beside(work, output, "answers", submission)
        return scored

    def _commonest(self, features: Features) -> list[str]:
        counts = Counter(normalise(x) or x for sample in features.samples for x in sample.answers)
        if not counts:
            raise UserError(
                f"no usable question of {self.dataset_name} has an answer. Give --answers."
            )
        return sorted(counts, key=lambda x: (-counts[x], x))[: self.config.top_answers]

    def _choose(
        self, work: SharedWork, features: Features, candidates: list[str]
    ) -> tuple[list[int], int]:
        """Each row's candidate, and for how many all tie. Equal questions share their prompts."""
        asked: dict[str, list[int]] = {}
        for row, sample in enumerate(features.samples):
            asked.setdefault(sample.question, []).append(row)
        questions = sorted(asked, key=lambda question: (len(question), question))
        each = len(candidates) * len(self._templates)
        if each * len(questions) > _PROMPTS_WORTH_A_LINE:
            log.info(f"Encoding {each:,} prompts for each of {len(questions):,} questions.")
        size = max(1, _BATCHES_IN_A_PIECE * self.encoder.batch_size // each)
        pieces = [questions[start : start + size] for start in range(0, len(questions), size)]

        def choose(mine: Sequence[int]) -> Iterator[Tensor]:
            for piece in (pieces[number] for number in mine):
                prompts = [
                    _fill(x, q, c) for q in piece for c in candidates for x in self._templates
                ]
                centres = class_vectors(
                    self.encoder.embed_alone(prompts), len(piece) * len(candidates)
                )
                own = zip(piece, centres.split(len(candidates)), strict=True)
                scores = torch.cat([features.vectors[asked[q]] @ x.T for q, x in own])
                # Equal tokens may round differently in different rows of a batch, but must tie.
                rounding = _TIE_EPSILONS * torch.finfo(scores.dtype).eps
                best = scores >= scores.amax(1, keepdim=True) - rounding
                yield torch.stack([best.byte().argmax(1), best.all(1)], dim=1)

        found = torch.cat(work.map(f"{self.key}.answers", len(pieces), choose))
        rows = torch.tensor([row for question in questions for row in asked[question]])
        return found[rows.argsort(), 0].tolist(), int(found[:, 1].sum())


def _read_answers(path: str) -> list[str]:
    """One a line, or the JSON list in which answer vocabularies are often shared."""
    text = read_text(path, "the answers").strip()
    if text.startswith(("[", "{")):
        try:
            answers = json.loads(text)
        except (ValueError, RecursionError):
            answers = []
    else:
        answers = read_lines(path, "the answers")
    if not (isinstance(answers, list) and answers and all(isinstance(x, str) for x in answers)):
        raise UserError(f"{path} is no JSON list of strings. Write one, or one answer a line.")
    return list(dict.fromkeys(answers))


def _read_templates(path: str | None) -> list[str]:
    templates = read_lines(path, "the templates") if path else [_TEMPLATE]
    for template in templates:
        places = set(_PLACEHOLDER.findall(template))
        if "q" not in places or len(places) < 2:
            raise UserError(
                f"the template {template[:100]!r} of {path} needs {{q}} for the question and "
                f"{{c}} for the answer, as in {_TEMPLATE!r}."
            )
    return templates


def _fill(template: str, question: str, answer: str) -> str:
    return _PLACEHOLDER.sub(lambda place: question if place[1] == "q" else answer, template)


def normalise(answer: str) -> str:
    """Case, punctuation, articles and the spelling of small numbers do not count."""
    text = re.sub(r"['’]|(?<=\d),(?=\d)|\.(?!\d)", "", answer.lower())
    words = re.sub(r"""[;/\[\]"{}()=+\\_\-><@`,?!]""", " ", text).split()
    return " ".join(filter(None, (_WORDS.get(word, word) for word in words)))


def accuracy(given: str, humans: Sequence[str]) -> float:
    """min(1, matches / 3), averaged over leaving out each human. A lone answer must just match."""
    # An answer such as "a", the letter, would otherwise equal every other that is left empty.
    matches = [(normalise(x) or x.lower()) == (normalise(given) or given.lower()) for x in humans]
    if len(matches) == 1:
        return float(matches[0])
    return statistics.fmean(min(1, (sum(matches) - own) / 3) for own in matches)
