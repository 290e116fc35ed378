"""Settings of evaluation during training."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from hvdclip.config.fields import flag
from hvdclip.config.named_values import UNNAMED, by_name
from hvdclip.errors import UserError


@dataclass(frozen=True, kw_only=True)
class ValidationConfig:
    """Evaluation during training. Each kind that is on also runs after the last step."""

    val_data: str | Mapping[str, str] | None = flag(
        None,
        "Held-out pairs for the validation loss and retrieval: a table, shards, a folder, or your "
        "own as package.module:name. Several sets, each as NAME=DATA, are scored separately.",
        named=True,
    )
    val_frequency: int = flag(1, "Epochs between evaluations on --val-data; 0 for none.", minimum=0)
    zeroshot_data: str | Mapping[str, str] | None = flag(
        None,
        "Labelled data for zero-shot classification during training. Several sets, each as "
        "NAME=DATA, are scored separately.",
        named=True,
        aliases=["--imagenet-val"],
    )
    zeroshot_frequency: int = flag(
        1, "Epochs between zero-shot evaluations; 0 for none.", minimum=0
    )
    classnames: str | Mapping[str, str] | None = flag(
        None,
        "A file with one class name on each line, for --zeroshot-data and for the captions that "
        "--templates makes. NAME=FILE applies to the set of that name alone.",
        named=True,
        unset="the data's own, or ImageNet's",
    )
    templates: str | Mapping[str, str] | None = flag(
        None,
        "A file with one template on each line, where {c} stands for the class. They make the "
        "prompts for --zeroshot-data, and captions for training data that has only labels. "
        "NAME=FILE applies to the set of that name alone.",
        named=True,
        unset="for prompts, the data's own or the CLIP paper's",
    )
    probe_train_data: str | None = flag(
        None, "Labelled data to fit a linear probe on during training."
    )
    probe_test_data: str | None = flag(
        None,
        "Labelled data to test a linear probe on during training.",
        unset="the held-out split of --probe-train-data",
    )
    probe_shots: int | None = flag(
        None, "Fit the probe on only this many samples of each class.", unset="all", minimum=1
    )
    probe_frequency: int = flag(1, "Epochs between linear probes; 0 for none.", minimum=0)
    eval_by_steps: bool = flag(
        False,
        "Count --val-frequency, --zeroshot-frequency and --probe-frequency in steps, not epochs.",
    )
    eval_batch_size: int = flag(
        256, "The batch size for evaluation during training, and for computing val_loss.", minimum=1
    )

    def __post_init__(self) -> None:
        if self.probe_test_data and not self.probe_train_data:
            raise UserError("--probe-test-data needs --probe-train-data to fit the probe on.")
        self._require_sets("--classnames", by_name(self.classnames))
        self._require_sets("--templates", by_name(self.templates))

    def _require_sets(self, spelling: str, files: dict[str, str]) -> None:
        names = (by_name(self.val_data) | by_name(self.zeroshot_data)).keys() - {UNNAMED}
        for name, file in files.items():
            if name != UNNAMED and name not in names:
                choose = f"Use one of {', '.join(sorted(names))}, or name" if names else "Name"
                raise UserError(
                    f"{spelling} {name}={file} is neither a file nor for any set. {choose} a set "
                    f"with --zeroshot-data {name}=DATA or --val-data {name}=DATA."
                )
