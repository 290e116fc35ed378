"""Answers, captions and their search, on cases small enough to work out."""

import itertools
import math

import pytest
import torch

from hvdclip.evaluation.tasks.beam_search import beam_search
from hvdclip.evaluation.tasks.captioning import score_captions, words_of
from hvdclip.evaluation.tasks.vqa import accuracy, normalise
from tests.jobs import require


def test_vqa_accuracy_leaves_out_each_human():
    found = [accuracy("yes", ["Yes."] * n + ["no"] * (10 - n)) for n in range(6)]
    assert found == pytest.approx([0, 0.3, 0.6, 0.9, 1, 1])
    assert [accuracy("two", [x]) for x in ("2", "3")] == [1, 0]
    assert accuracy("a", ["the"]) == 0
    written = ["The Man's hat.", "1,000", "2.5", "black-and-white", "None"]
    assert list(map(normalise, written)) == ["mans hat", "1000", "2.5", "black and white", "0"]


def test_captions_are_cut_into_the_treebanks_words():
    text = 'A man’s T-shirt isn\'t (quite) 2.5 m, in black/white & "red"...'
    assert words_of(text) == "a man 's t-shirt is n't quite 2.5 m in black/white & red"


def test_bleu_and_cider_match_a_worked_case():
    require("pycocoevalcap")
    found = score_captions(["A b c d e.", "p q r s"], [["a b c d f"], ["p q r s t u"]])
    # Of 9, 7, 5 and 3 n-grams, 8, 6, 4 and 2 match; the references have 11 words to 9.
    bleu = (8 / 9 * 6 / 7 * 4 / 5 * 2 / 3) ** 0.25 * math.exp(1 - 11 / 9)
    # No n-gram is in both references, so all weigh alike and each cosine is a count.
    first = (4 / 5 + 3 / 4 + 2 / 3 + 1 / 2) / 4
    second = sum(math.sqrt(n / (n + 2)) for n in (4, 3, 2, 1)) / 4 * math.exp(-(2**2) / (2 * 6**2))
    assert found == pytest.approx({"Bleu_4": bleu, "CIDEr": 10 * (first + second) / 2})
    assert score_captions([""], [["..."]]) == pytest.approx({"Bleu_4": 0, "CIDEr": 0})


def test_one_beam_is_greedy_and_enough_beams_find_the_best_caption():
    # For each row, a Markov chain over start (0), end (1) and two words.
    chains = torch.randn(30, 4, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    chains[:, :, 0] = -math.inf

    def search(beams):
        def next_logits(context, prefixes):
            return context[torch.arange(len(context)), prefixes[:, -1]]

        return beam_search(next_logits, chains, start=0, end=1, beams=beams, steps=3).tolist()

    def merit(chain, tokens):
        path = [0, *tokens[: tokens.index(1) + 1 if 1 in tokens else None]]
        return sum(chain.log_softmax(1)[x] for x in itertools.pairwise(path)) / (len(path) - 1)

    assert search(1) != search(16)
    for chain, greedy, best in zip(chains, search(1), search(16), strict=True):
        assert greedy == [1 if x == 1 else int(chain[x].argmax()) for x in [0, *greedy[:-1]]]
        everything = itertools.product((1, 2, 3), repeat=3)
        assert merit(chain, best) == pytest.approx(max(merit(chain, x) for x in everything))
