"""What breaks the contract gets one message that says how, before any step and any folder."""

import dataclasses

import numpy as np
import pytest
import torch
from torch import nn

import hvdclip
from tests.api.parts import Pairs, Towers, sgd, train


def returning(change):
    class Changed(Towers):
        def forward(self, x, y, is_rare):
            return change(*super().forward(x, y, is_rare))

    return {"model": Changed()}


def with_attribute(name, value):
    setattr(model := Towers(), name, value)
    return {"model": model}


def items(get):
    return {"train_data": type("Items", (Pairs,), {"__getitem__": get})()}


class Counting(Towers):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, y, is_rare):
        self.calls += 1
        return super().forward(x + self.calls, y, is_rare)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter([])


class Lightning:
    def on_train_end(self):
        pass


class Centring(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(4))

    def forward(self, a, b):
        self.centre.lerp_(a.detach().mean(0), 0.1)
        return ((a - self.centre) * b).sum()


@dataclasses.dataclass
class Item:
    x: np.ndarray


def padded():
    """Most items have the greatest length, as truncated texts do."""

    class Averaging(Towers):
        def forward(self, x):
            return self.a(x.mean(1)), self.b(x[:, 0])

    def pad(items):
        return nn.utils.rnn.pad_sequence(items, batch_first=True)

    data = [torch.ones(2 if 20 <= n < 25 else 3, 6) * n for n in range(40)]
    return {"model": Averaging(), "train_data": data, "collate_fn": pad}


OUTSIDE = nn.Parameter(torch.ones(4))
OWN = np.random.default_rng(0)
BROKEN = {
    "a class": ({"model": Towers}, "an instance of torch.nn.Module"),
    "one output": (returning(lambda a, b: a), r"returned a float64 tensor of \[4, 4\]"),
    "a loss": (returning(lambda a, b: {"loss": a.sum()}), "under a and b"),
    "two widths": (returning(lambda a, b: (a, b[:, :2])), r"\[4, 2\].*same width"),
    "fewer rows": (returning(lambda a, b: (a[:1], b[:1])), "for 4 sample"),
    "tokens": (returning(lambda a, b: (a[:, None], b[:, None])), r"\[4, 1, 4\]"),
    "a third": (returning(lambda a, b: (a, b, b)), "where logit_scale stands"),
    "unused": (returning(lambda a, b: {"a": a, "b": b, "negatives": b}), "clip does not take"),
    "mixed": (returning(lambda a, b: (a - a.mean(0), b)), "depend on the other samples"),
    "own noise": (returning(lambda a, b: (a + OWN.random(), b)), "called again"),
    "state": ({"model": Counting()}, "changes the buffer calls"),
    "a bank": ({"loss": Centring()}, "two values for the same features"),
    "outside": ({"loss": lambda a, b: (a * b * OUTSIDE).sum()}, "would never be trained"),
    "a failing loss": ({"loss": lambda a, b: a.typo}, "loss failed on a trial.*AttributeError"),
    "padding": (padded(), "depend on the other samples"),
    "a data class": ({"train_data": Pairs}, "is a class"),
    "own draws inside": (items(lambda self, x: Item(OWN.random(6))), "two different items"),
    "detached": (returning(lambda a, b: (a.detach(), b.detach())), "no gradient"),
    "an error": (returning(lambda a, b: a @ b[:3]), r"RuntimeError.*test_contract.py, line"),
    "plain scale": (with_attribute("logit_scale", nn.Parameter(torch.tensor(20.0))), "logarithm"),
    "a float": (with_attribute("logit_scale", 2.0), "one number in an nn.Parameter"),
    "lazy": (with_attribute("later", nn.LazyLinear(2)), "is lazy"),
    "sparse": (with_attribute("table", nn.Embedding(2, 2, sparse=True)), "sparse"),
    "frozen": ({"model": Towers().requires_grad_(False)}, "no parameter to train"),
    "wrapped": ({"model": nn.DataParallel(Towers())}, r"\.module"),
    "a stream": ({"train_data": Stream()}, "__len__ and __getitem__"),
    "a loader": ({"train_data": torch.utils.data.DataLoader(Pairs())}, r"\.dataset"),
    "files": ({"train_data": "pairs.csv"}, "Give a Dataset"),
    "too few": ({"train_data": Pairs(5)}, "fewer than one batch"),
    "two items": (items(lambda self, x: (self.x[x], self.x[x])), "missing 1 required.*is spread"),
    "a bug": (items(lambda self, x: self.typo), "none of 40.*AttributeError.*test_contract.py"),
    "ragged": (items(lambda self, x: torch.ones(1 + x)), "cannot be collated.*collate_fn"),
    "own draws": (items(lambda self, x: OWN.random(6)), "two different items"),
    "bad held out": ({"val_data": [None] * 4}, "none of 4 samples"),
    "built optimiser": ({"optimizer": sgd(Towers().parameters())}, "function of the parameter"),
    "half of them": ({"optimizer": lambda groups: sgd(groups[:1])}, r"lacks 4 parameter"),
    "no optimiser": ({"optimizer": list}, "returned a list"),
    "betas": ({"optimizer": sgd, "beta1": 0.5}, "--beta1 does nothing"),
    "a lock": ({"lock_image": True}, "--lock-image does nothing with a module of your own"),
    "a callback": ({"callbacks": [Lightning()]}, "on_train_end, which would never be called"),
    "more inputs": ({"loss": lambda a, b, weights: a.sum()}, "takes weights"),
    "a typo": ({"learning_rate": 1}, "unknown setting 'learning_rate'"),
    "open_clip's": ({"use_bn_sync": True}, "--fixed-micro-batches"),
    "an object": ({"lr": object()}, "lr is a object"),
}


@pytest.mark.parametrize("case", BROKEN)
def test_one_message(tmp_path, case):
    arguments, message = BROKEN[case]
    with pytest.raises(hvdclip.UserError, match=message):
        train(tmp_path, **arguments)
    assert not list(tmp_path.iterdir())


def test_fixed_micro_batches_allow_samples_to_mix(tmp_path):
    assert train(tmp_path, **BROKEN["mixed"][0], fixed_micro_batches=True).step == 9


def test_the_trials_leave_batch_norm_alone(tmp_path):
    model = Towers()
    model.a.insert(1, nn.BatchNorm1d(8))
    train(tmp_path, model, batch_size=5)
    assert model.a[1].num_batches_tracked == 2 * 9


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (lambda model: model.a.requires_grad_(False), "froze or unfroze"),
        (lambda model: hvdclip.embed(model="tiny", data="x", output="y"), "within another call"),
    ],
)
def test_what_a_callback_must_not_do(tmp_path, callback, message):
    model = Towers()
    with pytest.raises(hvdclip.UserError, match=message):
        train(tmp_path, model, callbacks=[lambda _: callback(model)])


def changed(change):
    change(model := Towers())
    return {"model": model}


def wider():
    model = Towers()
    model.a = nn.Linear(6, 4)
    return model


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train_data": Pairs(seed=1)}, "item 0 is another"),
        ({"train_data": Pairs(41)}, "40 samples, now 41"),
        ({"model": wider()}, r"a.0.weight was \[8, 6\], and is absent"),
        ({"optimizer": lambda x: torch.optim.SGD(x, lr=0.2)}, "--lr was 0.1, and is 0.2"),
        ({"optimizer": lambda x: torch.optim.SGD(x, lr=0.1, momentum=0.5)}, "momentum=0.5"),
        ({"loss": "siglip"}, "--loss was <lambda>"),
        ({"loss": lambda a, b: 2 * (a * b).mean()}, "computes other values"),
        (changed(lambda x: x.a.add_module("1", nn.ReLU())), "computes other values"),
        (changed(lambda x: x.b.requires_grad_(False)), r"b.weight was .* is \[4, 6\] frozen"),
    ],
)
def test_a_run_is_not_continued_with_other_parts(tmp_path, change, message):
    usual = {"optimizer": lambda x: torch.optim.SGD(x, lr=0.1), "loss": lambda a, b: (a * b).mean()}
    train(tmp_path, **usual, stop_at_step=2)
    with pytest.raises(hvdclip.UserError, match=f"would not continue.*{message}"):
        train(tmp_path, **usual | change)
