"""What a column's name says about its role. In each tuple, an earlier name wins over a later."""

from __future__ import annotations

import re

FILES = ("filepath", "imagepath", "image", "filename", "file", "path", "img", "audio", "video")
CAPTIONS = ("title", "caption", "captions", "text", "texts", "txt")
LABELS = ("label", "labels", "class")
SCORES = (
    *("score", "scores", "similarity", "similarityscore", "relatednessscore", "relatedness"),
    *("isduplicate", "sim"),
)
SPLITS = ("split", "subset", "set", "partition", "dataset", "datasplit", "splitname")
ANSWERS = ("answers", "answer")
# Each of these counts only where none of the above does, since it may as well be metadata.
OTHER_CAPTIONS = (
    *("sentence", "sentences", "description", "comment", "alttext", "alt", "raw"),
    *("transcript", "transcription", "rawcaption", "captiontext"),
)
OTHER_LABELS = (
    *("classname", "labelname", "category", "goldlabel", "sentiment", "intent", "target"),
    *(
        "classlabel",
        "classid",
        "labelid",
        "categoryid",
        "tags",
        "tag",
        "predictionstring",
        "finelabel",
    ),
)

# The names of one inner tuple are equally likely, so two of them in a table are ambiguous.
ANCHORS = (("anchor", "anchors"), ("query", "queries", "question", "premise"))
POSITIVES = (
    ("positive", "positives", "pos", "positivepassages", "positivectxs", "positivetext", "postext"),
    ("response", "answer", "answers", "hypothesis", "entailment", "passage", "document", "context"),
)
SWIFT = (
    ("messages", "positivemessages", "negativemessages"),
    ("query", "response", "rejectedresponse"),
)
SWIFT_MEDIA = ("images", "audios", "videos")
BODIES = ("text", "content", "contents", "body", "description", "abstract")
# Metadata beside a named pair, and otherwise likely to be one of its texts.
PROMPTS = ("prompt", "instruction", "source", "comment")
DOCUMENT_IDS = ("_id", "docid", "doc_id", "corpus_id", "corpus-id")

_NEGATIVE = re.compile(
    r"(hard)?neg(ative)?s?(passages?|ctxs?|texts?|docs?|documents?)?\d*|contradiction|rejected"
)
_NUMBERED_TEXT = re.compile(
    r"(sentence|sent|text|question|query|caption|phrase|word|s|q)(\d+|[abc])"
)
_NUMBERED_CAPTION = re.compile(r"(caption|text|sentence|description|title|cap)(\d+)")
_ID_WORDS = {"id", "ids", "idx", "index", "uid", "uuid", "guid", "key", "url", "hash", "unnamed"}
_ID_WORDS |= {"qid", "pid", "did", "docid", "imgid", "sentid", "ytid", "fname", "mids", "filename"}
_ID_WORDS |= {"imageid", "videoid", "clipid", "audioid", "photoid", "fileid"}
_ID_WORDS |= {"pmid", "doi", "isbn", "asin", "sku", "docno"}
# As a word of a longer name, such as `correct_answer` or `distractor1`.
_POSITIVE_WORDS = {"positive", "pos", "correct", "best", "gold", "good", "chosen", "relevant"}
_POSITIVE_WORDS |= {"answer", "answers"}
_NEGATIVE_WORDS = {"negative", "negatives", "neg", "incorrect", "wrong", "bad", "rejected", "false"}
_NEGATIVE_WORDS |= {"irrelevant", "distractor", "distractors", "non", "not"}
_MATCH_WORDS = {"relevance", "relevant", "rel", "similarity", "similar", "sim", "relatedness"}
_MATCH_WORDS |= {"match", "duplicate", "paraphrase", "quality", "human", "gold", "sts"}
_METADATA_WORDS = {
    *("source", "genre", "year", "date", "time", "timestamp", "lang", "language", "locale"),
    *("dataset", "split", "subset", "fold", "domain", "topic", "category", "type", "kind", "task"),
    *("prompt", "instruction", "author", "annotator", "user", "license", "licence", "site"),
    *("note", "notes", "comment", "comments", "explanation", "rationale", "meta", "metadata"),
    *("score", "scores", "rank", "weight", "parse", "status", "version", "tags", "file", "path"),
    *("label", "labels"),
}
# They show that a row is a header, though they give no role.
_HEADINGS = {
    *("id", "index", "name", "word", "term", "definition", "gloss", "lemma", "synonym", "summary"),
    *("source", "src", "tgt", "input", "output", "original", "translation", "paraphrase", "url"),
    *("left", "right", "first", "second", "prompt", "completion", "review", "split", "fname"),
    *("english", "french", "german", "spanish", "chinese", "en", "fr", "de", "es", "zh"),
    *("eng", "fra", "deu", "spa", "keyword", "keywords", "phrase", "entity", "product"),
}
_KNOWN = {*FILES, *CAPTIONS, *LABELS, *SCORES, *ANSWERS, *OTHER_CAPTIONS, *OTHER_LABELS, *BODIES}
_KNOWN |= {name for names in (*ANCHORS, *POSITIVES, *SWIFT) for name in names} | _HEADINGS


def plain(name: str) -> str:
    """`File Path ` and `filepath` are the same column."""
    return re.sub(r"[\W_]", "", name.casefold())


def _words(name: str) -> list[str]:
    return [x.lower() for x in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+", name)]


def _last_word(name: str) -> str:
    return "".join(_words(name)[-1:])


def is_id(name: str) -> bool:
    return plain(name) in ("", "indexlevel0") or _last_word(name) in _ID_WORDS


def is_metadata(name: str) -> bool:
    return _last_word(name) in _METADATA_WORDS or plain(name).startswith("label")


def is_negative(name: str) -> bool:
    return bool(_NEGATIVE.fullmatch(plain(name)))


def hints_at_negative(name: str) -> bool:
    return not _NEGATIVE_WORDS.isdisjoint(_words(name))


def hints_at_positive(name: str) -> bool:
    return not _POSITIVE_WORDS.isdisjoint(_words(name)) and not hints_at_negative(name)


def hints_at_match(name: str) -> bool:
    return not _MATCH_WORDS.isdisjoint(_words(name))


def may_be_score(name: str) -> bool:
    is_partners = hints_at_positive(name) or hints_at_negative(name)
    if _last_word(name) in ("score", "label"):
        return hints_at_match(name) or not is_partners
    return not (is_id(name) or is_metadata(name))


def is_known(name: str) -> bool:
    """Whether a cell that spells this is likely to be in a header."""
    text = plain(name)
    numbered = _NUMBERED_TEXT.fullmatch(text) and len(text) > 2
    return text in _KNOWN or is_negative(name) or bool(numbered) or name.strip().endswith("_id")


def numbered_texts(columns: list[str]) -> list[str]:
    """Columns such as sentence1 and sentence2, or text_a and text_b, in their own order."""
    return _series(columns, _NUMBERED_TEXT)


def numbered_captions(columns: list[str]) -> list[str]:
    return _series(columns, _NUMBERED_CAPTION)


def _series(columns: list[str], pattern: re.Pattern[str]) -> list[str]:
    found = {x: match for x in columns if (match := pattern.fullmatch(plain(x)))}
    stems = [match[1] for match in found.values()]
    stem = max(stems, key=stems.count, default="")
    return sorted((x for x in found if found[x][1] == stem), key=lambda x: found[x][2].zfill(9))
