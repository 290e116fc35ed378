"""A sentence-transformers folder, whose top is also its encoder's transformers folder."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from sentence_transformers import SentenceTransformer
from torch import Tensor

from hvdclip.export.layout import Layout


class SentenceTransformersLayout(Layout):
    def write(self, folder: Path) -> None:
        self.model.save_pretrained(folder)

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
