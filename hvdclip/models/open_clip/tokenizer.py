"""Keeps open_clip's tokenizers quick on any text, with the tokens that they would give."""

from __future__ import annotations

import functools
import heapq
import re
from collections.abc import Callable, Mapping
from typing import Any

from open_clip.tokenizer import SimpleTokenizer, get_clean_fn

# open_clip goes through the whole word for each merge, which is quicker only below this length.
_LONG_WORD = 64
_KNOWN_WORDS = 50_000
# ftfy goes through the whole text for each level of "&amp;amp;amp;". A hundred levels are kept,
# which fill a context where they are not undone.
_AMPERSAND = r"(?:amp|#0{0,8}38|#x0{0,8}26);"
_NESTED_ESCAPE = re.compile(rf"(&(?:{_AMPERSAND}){{100}})(?:{_AMPERSAND})+", re.IGNORECASE)
# html.unescape raises an error where a character's number has over 4,300 digits.
_ENDLESS_NUMBER = re.compile(r"(#[0-9]{4300})[0-9]+")
# What each kind of cleaning comes to for printable ASCII without escapes, which ftfy leaves alone.
_PLAIN_CLEANING: dict[Callable[[str], str], Callable[[str], str]] = {
    get_clean_fn("lower"): str.lower,
    get_clean_fn("whitespace"): str,
}


def bound_cost(tokenizer: Any) -> None:
    """Replace those steps of `tokenizer` that are slow, or quadratic in a text's length."""
    if getattr(tokenizer, "clean_fn", None) is not None:
        tokenizer.clean_fn = functools.partial(_clean, tokenizer.clean_fn)
    if isinstance(tokenizer, SimpleTokenizer):
        tokenizer.bpe = functools.partial(_bpe, tokenizer)
    if type(tokenizer) is SimpleTokenizer:
        tokenizer.encode = functools.partial(_encode, tokenizer, {})


def _clean(clean: Callable[[str], str], text: str) -> str:
    if "&" in text:
        text = _ENDLESS_NUMBER.sub(r"\1", _NESTED_ESCAPE.sub(r"\1", text))
    elif text.isascii() and text.isprintable() and clean in _PLAIN_CLEANING:
        return _PLAIN_CLEANING[clean](" ".join(text.split()))
    return clean(text)


def _encode(
    tokenizer: Any, known: dict[str, list[int]], text: str, add_special_tokens: bool = False
) -> list[int]:
    """`SimpleTokenizer.encode`, with the tokens of common words at hand."""
    tokens = []
    for word in tokenizer.pat.findall(tokenizer.clean_fn(text)):
        if (own := known.get(word)) is None:
            spelled = "".join(tokenizer.byte_encoder[x] for x in word.encode())
            own = [tokenizer.encoder[x] for x in tokenizer.bpe(spelled).split(" ")]
            if len(known) < _KNOWN_WORDS and len(word) <= _LONG_WORD:
                known[word] = own
        tokens += own
    if add_special_tokens:
        return [tokenizer.sot_token_id, *tokens, tokenizer.eot_token_id]
    return tokens


def _bpe(tokenizer: Any, word: str) -> str:
    if len(word) > _LONG_WORD and word not in tokenizer.cache:
        symbols = [*word[:-1], word[-1] + "</w>"]
        tokenizer.cache[word] = " ".join(_merged(symbols, tokenizer.bpe_ranks))
    return SimpleTokenizer.bpe(tokenizer, word)


def _merged(symbols: list[str], ranks: Mapping[tuple[str, str], int]) -> list[str]:
    """Byte-pair encoding on a linked list. A round merges all pairs of the best rank, from the
    left. A symbol that has been merged into the one before it is left empty."""
    count = len(symbols)
    symbols = [*symbols, ""]
    before, after = list(range(-1, count)), [*range(1, count + 1), count]
    waiting: list[tuple[int, int]] = []

    def rank_at(place: int) -> int | None:
        return ranks.get((symbols[place], symbols[after[place]]))

    changed = set(range(count))
    while True:
        for place in changed:
            if (rank := rank_at(place)) is not None:
                heapq.heappush(waiting, (rank, place))
        if not waiting:
            return [symbol for symbol in symbols if symbol]
        best, changed = waiting[0][0], set()
        while waiting and waiting[0][0] == best:
            _, place = heapq.heappop(waiting)
            if rank_at(place) == best:
                gone = after[place]
                symbols[place], symbols[gone] = symbols[place] + symbols[gone], ""
                after[place], before[after[gone]] = after[gone], place
                changed.update((before[place], place))
