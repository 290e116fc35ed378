"""What a sentence-transformers folder adds to its encoder: pooling, layers, prompts and a length.

Module paths and pooling keys changed in its release 5.4. Both forms are read, and the older is
written, which every release loads.
"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hvdclip.config.model import ModelConfig
from hvdclip.errors import UserError
from hvdclip.models.loading import hub_json

# In the order in which several are joined.
_POOLING_KEYS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
# By the model's name, from its makers' model cards.
_KNOWN_PROMPTS = {
    r"(?<![a-z0-9])e5-(small|base|large)(?!-instruct)": ("query: ", "passage: "),
    r"nomic-embed-text": ("search_query: ", "search_document: "),
}
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")
_SETTINGS = "sentence_bert_config.json"
_PROMPTS = "config_sentence_transformers.json"


@dataclass(frozen=True)
class Dense:
    path: str
    in_features: int
    out_features: int
    bias: bool
    activation_function: str


@dataclass(frozen=True)
class TextRecipe:
    encoder_path: str = ""
    pooling: tuple[str, ...] = ()
    """Empty where the model does not say."""
    include_prompt: bool = True
    dense: tuple[Dense, ...] = ()
    max_length: int | None = None
    lower_case: bool = False
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None

    @property
    def query_prompt(self) -> str:
        return self._prompt("query")

    @property
    def document_prompt(self) -> str:
        return self._prompt(*_DOCUMENT_PROMPTS)

    def _prompt(self, *names: str) -> str:
        found = (self.prompts.get(name or "") for name in (*names, self.default_prompt_name))
        return next(filter(None, found), "")

    def with_flags(self, config: ModelConfig) -> TextRecipe:
        query = self.query_prompt if config.query_prompt is None else config.query_prompt
        document = config.document_prompt
        document = self.document_prompt if document is None else document
        # Either of these would come back in place of a prompt that a flag has emptied.
        others = {k: x for k, x in self.prompts.items() if k not in _DOCUMENT_PROMPTS}
        default = "query" if self.default_prompt_name and query == document else None
        pooling = "lasttoken" if config.pooling == "last" else config.pooling
        return replace(
            self,
            pooling=(pooling,) if pooling else self.pooling,
            max_length=config.max_length or self.max_length,
            prompts=others | {"query": query, "document": document},
            default_prompt_name=default,
        )

    def write(self, folder: Path, width: int) -> None:
        """`width` is the encoder's. The vectors that the folder gives are of unit length."""
        pooling = {key: mode in self.pooling for mode, key in _POOLING_KEYS.items()}
        kinds = ["Transformer", "Pooling", *["Dense"] * len(self.dense), "Normalize"]
        files: dict[str, Any] = {
            "modules.json": [
                {
                    "idx": at,
                    "name": str(at),
                    "path": f"{at}_{kind}" if at else "",
                    "type": f"sentence_transformers.models.{kind}",
                }
                for at, kind in enumerate(kinds)
            ],
            "1_Pooling/config.json": {
                "word_embedding_dimension": width,
                **pooling,
                "include_prompt": self.include_prompt,
            },
            _SETTINGS: {"max_seq_length": self.max_length, "do_lower_case": self.lower_case},
            _PROMPTS: {
                "prompts": self.prompts,
                "default_prompt_name": self.default_prompt_name,
                "similarity_fn_name": "cosine",
            },
        }
        for at, dense in enumerate(self.dense):
            settings = {key: x for key, x in vars(dense).items() if key != "path"}
            files[f"{dense_path(at)}/config.json"] = settings
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(json.dumps(content, indent=2))


def missing_prompts(name: str, recipe: TextRecipe, config: ModelConfig) -> list[str]:
    """Advice for a model that was trained with prompts which its files do not state."""
    if recipe.query_prompt or config.query_prompt is not None:
        return []
    for pattern, (query, document) in _KNOWN_PROMPTS.items():
        if re.search(pattern, name.lower()):
            flags = f"--query-prompt '{query}' --document-prompt '{document}'"
            return [f"{name} was trained with prompts, and has none here. Add {flags}."]
    return []


def dense_path(number: int) -> str:
    return f"{number + 2}_Dense"


def read_recipe(name: str) -> TextRecipe:
    """Of a folder or a Hugging Face model. A plain transformers model has the empty recipe."""
    modules = hub_json(name, "modules.json", list)
    if not modules:
        return TextRecipe()
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    paths = [module["path"] for module in modules]
    layers = kinds[2 : -1 if kinds[-1] == "Normalize" else None]
    if kinds[:2] != ["Transformer", "Pooling"] or set(layers) - {"Dense"}:
        raise UserError(
            f"{name} has the modules {', '.join(kinds)}, but hvdclip reads only Transformer, "
            "Pooling, any Dense, and Normalize, in that order. Use another model."
        )
    settings = hub_json(name, str(Path(paths[0], _SETTINGS)))
    pooling, prompts = hub_json(name, f"{paths[1]}/config.json"), hub_json(name, _PROMPTS)
    if not pooling:
        raise UserError(f"{name} lacks its {paths[1]}/config.json. Copy the whole folder.")
    return TextRecipe(
        encoder_path=paths[0],
        pooling=_pooling_modes(pooling),
        include_prompt=pooling.get("include_prompt", True),
        dense=tuple(_read_dense(name, path) for path in paths[2 : 2 + len(layers)]),
        max_length=settings.get("max_seq_length"),
        lower_case=bool(settings.get("do_lower_case")),
        prompts=dict(prompts.get("prompts") or {}),
        default_prompt_name=prompts.get("default_prompt_name"),
    )


def _pooling_modes(config: dict[str, Any]) -> tuple[str, ...]:
    modes = config.get("pooling_mode") or [x for x, key in _POOLING_KEYS.items() if config.get(key)]
    modes = [modes] if isinstance(modes, str) else modes or ["mean"]
    if modes != [mode for mode in _POOLING_KEYS if mode in modes]:
        raise ValueError(f"its pooling is {modes}, not some of {list(_POOLING_KEYS)} in that order")
    return tuple(modes)


def _read_dense(name: str, path: str) -> Dense:
    config = hub_json(name, f"{path}/config.json")
    on_tokens = config.get("module_input_name", "sentence_embedding") != "sentence_embedding"
    if on_tokens or config.get("use_residual"):
        raise ValueError(f"its {path} is not a plain layer on the pooled vector")
    activation = config.get("activation_function", "torch.nn.modules.activation.Tanh")
    sizes = config["in_features"], config["out_features"]
    return Dense(path, *sizes, config.get("bias", True), activation)
