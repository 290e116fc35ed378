"""A sentence-transformers folder, whose top is also its encoder's transformers folder."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from sentence_transformers import SentenceTransformer
from torch import Tensor

from hvdclip.export.layout import Layout


class SentenceTransformersLayout(Layout):
    def write(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        inputs = self.model.tokenizer.model_input_names
        # GPT-2 with a BERT tokenizer would add token 0 at every place, unlike in training.
        if "token_type_ids" in inputs and not hasattr(self.model.network.config, "type_vocab_size"):
            path = folder / "tokenizer_config.json"
            kept = {"model_input_names": [x for x in inputs if x != "token_type_ids"]}
            path.write_text(json.dumps(json.loads(path.read_bytes()) | kept, indent=2))

    def embed(self, folder: Path, contents: list[Any], texts: list[str]) -> tuple[Tensor, Tensor]:
        network = SentenceTransformer(
            str(folder), device="cpu", trust_remote_code=self.trust_remote_code
        )
        return (
            network.encode(contents, prompt_name="query", convert_to_tensor=True),
            network.encode(texts, prompt_name="document", convert_to_tensor=True),
        )

    def usage(self) -> str:
        trust = ", trust_remote_code=True" * self.trust_remote_code
        return (
            "from sentence_transformers import SentenceTransformer\n\n"
            f"model = SentenceTransformer(folder{trust})\n"
            'queries = model.encode_query(["what barks?"])\n'
            'documents = model.encode_document(["A dog barks."])'
        )
