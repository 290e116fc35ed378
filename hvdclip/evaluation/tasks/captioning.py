"""Writes a caption for each image or video, and scores it against people's."""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from hvdclip.config.evaluation import TaskConfig
from hvdclip.data.modalities.registry import find_modality
from hvdclip.elastic.sharing import SharedWork
from hvdclip.errors import UserError
from hvdclip.evaluation import results
from hvdclip.evaluation.features.encoder import Encoder, Pass
from hvdclip.evaluation.tasks.base import SingleDatasetTask, TaskOutput
from hvdclip.evaluation.tasks.beam_search import beam_search

_EXAMPLES = 8
# As the Penn Treebank cuts words: "man's" and "isn't" are two, "t-shirt" and "2.5" are one.
_WORD = re.compile(
    r"\w+(?=n't\b)|n't\b|(?<=\w)'(?:s|re|ve|ll|d|m)\b|\d+(?:[.,:]\d+)+|\w+(?:[-/]\w+)*|[&$%#]"
)


class Captioning(SingleDatasetTask):
    kind = "captioning"

    def __init__(self, config: TaskConfig, encoder: Encoder) -> None:
        if encoder.model.decoder is None:
            raise UserError(
                "this model cannot write captions: it has no decoder on a causal text tower. "
                "Use a CoCa model, such as coca_ViT-B-32."
            )
        if config.matryoshka_dims:
            raise UserError("captioning compares no vectors. Leave out --matryoshka-dims.")
        super().__init__(config, encoder)
        self._decoder = encoder.model.decoder
        self._steps = min(config.max_tokens, self._decoder.longest - 1)
        if find_modality(self.dataset.info.modality).is_text:
            raise UserError(f"{config.data} holds texts. Captioning needs images or videos.")
        if self.dataset.info.has_texts:
            self.metrics = ["Bleu_4", "CIDEr"]
            if importlib.util.find_spec("pycocoevalcap") is None:
                raise UserError("scoring captions needs an extra: pip install 'hvdclip[captions]'")

    def run(self, work: SharedWork, output: Path | None = None) -> TaskOutput:
        name = f"captions of {self._steps} by {self.config.beams}"
        how = Pass.of_tower(name, self.encoder.model.a, self.encoder.compute, self._decode)
        features = self.encoder.extract(work, self.dataset, how)
        samples = features.samples
        captions = [self._decoder.spell(tokens) for tokens in features.columns["tokens"].tolist()]
        # The decoder's spelling has a space before each mark.
        captions = [re.sub(r" ?(-) ?| ([.,!?;:]|'\w+\b)", r"\1\2", text) for text in captions]
        listed = [
            {"image_id": x.key if x.image_id is None else x.image_id, "caption": caption}
            for x, caption in zip(samples, captions, strict=True)
        ]
        scored = TaskOutput(
            {}, len(samples), features.bad, details={"captions": listed[:_EXAMPLES]}
        )
        if self.metrics:
            scored.metrics = score_captions(captions, [sample.texts for sample in samples])
        scored.metadata = {"beams": self.config.beams, "max_tokens": self._steps}
        scored.metadata |= results.write_beside(work, output, "captions", listed)
        return scored

    def _decode(self, packed: dict[str, Tensor]) -> dict[str, Tensor]:
        tower, decoder = self.encoder.model.a, self._decoder
        vectors, context = tower.embed_with_tokens(packed)
        limits = {"beams": self.config.beams, "steps": self._steps}
        tokens = beam_search(
            decoder.next_logits, context, start=decoder.start, end=decoder.end, **limits
        )
        # One number a row is enough for the encoder to notice non-finite features.
        return {"tokens": tokens, "vectors": vectors.sum(1, keepdim=True)}


def words_of(caption: str) -> str:
    """In lower case and without punctuation, as COCO's scorer has it from a Java program."""
    return " ".join(_WORD.findall(caption.lower().replace("’", "'")))


def score_captions(
    captions: Sequence[str], references: Sequence[Sequence[str]]
) -> dict[str, float]:
    from pycocoevalcap.bleu.bleu import Bleu
    from pycocoevalcap.cider.cider import Cider

    given = {row: [words_of(caption)] for row, caption in enumerate(captions)}
    wanted = {row: [words_of(x) or x for x in texts] for row, texts in enumerate(references)}
    return {
        "Bleu_4": float(Bleu(4).compute_score(wanted, given, verbose=0)[0][3]),
        "CIDEr": float(Cider().compute_score(wanted, given)[0]),
    }
