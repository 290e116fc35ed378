"""A text encoder as ONNX, with its pooling and Dense layers."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import transformers

from hvdclip.export.onnx.graphs import Inputs
from hvdclip.export.onnx.layout import OnnxLayout, Prepare, Side

_USAGE = """\
import onnxruntime
from transformers import AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(f"{{folder}}/preprocessing"{trust})
options = {options!r}
query_model = onnxruntime.InferenceSession(f"{{folder}}/{query_file}")
document_model = {document_model}


def embed(model, prompt, texts):
    tokens = tokenizer([{text} for text in texts], **options)
    return model.run(None, dict(tokens))[0]


queries = embed(query_model, {query_prompt!r}, ["what barks?"])
documents = embed(document_model, {document_prompt!r}, ["A dog barks."])"""


class TextOnnx(OnnxLayout):
    def __init__(self, model: Any, *, trust_remote_code: bool) -> None:
        super().__init__(model, trust_remote_code=trust_remote_code)
        # The pooling may skip a prompt's tokens, whose number is then part of the graph.
        is_one = model.recipe.include_prompt or model.a.prompt == model.b.prompt
        self._files = ("text.onnx", "text.onnx") if is_one else ("query.onnx", "document.onnx")
        self._tokenizing = {
            "padding": "longest",
            "padding_side": "right",
            "truncation": True,
            "max_length": model.recipe.max_length,
            "return_attention_mask": True,
            "return_token_type_ids": False,
            "return_tensors": "np",
        }

    def sides(self) -> tuple[Side, Side]:
        return (
            Side(self._files[0], self.model.a.encode_padded, any_length=True),
            Side(self._files[1], self.model.b.encode_padded, any_length=True),
        )

    def write_preprocessing(self, folder: Path) -> None:
        self.model.tokenizer.save_pretrained(folder)

    def read_preprocessing(self, folder: Path) -> tuple[Prepare, Prepare]:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder, trust_remote_code=self.trust_remote_code
        )
        clean = str.lower if self.model.recipe.lower_case else str

        def prepare(prompt: str, texts: list[str]) -> Inputs:
            return dict(tokenizer([clean(prompt + x) for x in texts], **self._tokenizing))

        prompts = self.model.a.prompt, self.model.b.prompt
        return functools.partial(prepare, prompts[0]), functools.partial(prepare, prompts[1])

    def usage(self) -> str:
        query_file, document_file = self._files
        second = f'onnxruntime.InferenceSession(f"{{folder}}/{document_file}")'
        return _USAGE.format(
            trust=", trust_remote_code=True" * self.trust_remote_code,
            options=self._tokenizing,
            query_file=query_file,
            document_model="query_model" if query_file == document_file else second,
            text="(prompt + text).lower()" if self.model.recipe.lower_case else "prompt + text",
            query_prompt=self.model.a.prompt,
            document_prompt=self.model.b.prompt,
        )
