"""The fast path is taken only where nobody could tell."""

import copy
import functools
import logging

import numpy as np
import pytest
import torch
from open_clip.transformer import ResidualAttentionBlock
from torch import nn
from torch.nn.modules import module as torch_module
from torch.nn.utils import parametrize

from hvdclip.cli.main import main
from hvdclip.config.model import ModelConfig
from hvdclip.models.open_clip.fast_path import pooled_transformer
from hvdclip.models.registry import build_model
from tests.datasets import write_model
from tests.runs import assert_same_run

TEXTS = ["a red thing", "a red thing, twice", "a red thing", "blue"]
IMAGES = list(np.random.default_rng(0).integers(0, 256, (4, 16, 16, 3), np.uint8))


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    model = build_model(ModelConfig(model=write_model(tmp_path_factory.mktemp("model"))))
    model.network.double()
    return model


class Side:
    """One tower of a copy of the model, with a batch that was collated before any change."""

    def __init__(self, model, name):
        self.model, self.is_image = copy.deepcopy(model), name == "image"
        self.network = network = self.model.network
        self.tower = self.model.a if self.is_image else self.model.b
        self.block = (network.visual if self.is_image else network).transformer.resblocks[0]
        self.batch = self.tower.collate(IMAGES if self.is_image else TEXTS)

    def own_vectors(self):
        if not self.is_image:
            return self.network.encode_text(self.tower.tokenizer(TEXTS))
        settings = self.network.visual.preprocess_cfg
        pixels = (np.stack(IMAGES) / 255 - settings["mean"]) / settings["std"]
        return self.network.encode_image(torch.from_numpy(pixels).permute(0, 3, 1, 2))

    def assert_as_its_own(self):
        weights = list(self.block.parameters())
        found = []
        for encode in (lambda: self.tower.encode(self.batch), self.own_vectors):
            self.network.zero_grad()
            for _ in range(2):  # The second adds to a gradient that is there.
                (vectors := encode()).square().sum().backward()
            found.append([vectors, *(x.grad for x in weights)])
        torch.testing.assert_close(*found, rtol=1e-9, atol=1e-10)


@pytest.fixture(params=["image", "text"])
def side(built, request):
    return Side(built, request.param)


def doubled(gradients):
    return tuple(None if x is None else 2 * x for x in gradients)


def in_blocks(hook):
    return lambda module, *rest: hook(*rest) if type(module) is ResidualAttentionBlock else None


HOOKS = {
    "forward": lambda x: x.register_forward_hook(lambda _, given, out: 2 * out),
    "before forward": lambda x: x.mlp.c_fc.register_forward_pre_hook(lambda _, y: 2 * y[0]),
    "backward": lambda x: x.mlp.register_full_backward_hook(lambda _, y, __: doubled(y)),
    "before backward": lambda x: x.mlp.register_full_backward_pre_hook(lambda _, y: doubled(y)),
    "on a weight": lambda x: x.mlp.c_fc.weight.register_hook(lambda gradient: 2 * gradient),
    "global": lambda _: torch_module.register_module_forward_hook(in_blocks(lambda _, y: 2 * y)),
    "global, before forward": lambda _: torch_module.register_module_forward_pre_hook(
        in_blocks(lambda given: 2 * given[0])
    ),
}


@pytest.mark.parametrize("hook", HOOKS)
def test_it_steps_aside_for_a_hook_while_that_is_there(side, hook):
    assert side.tower.fast
    with HOOKS[hook](side.block):
        assert not side.tower.fast
        side.assert_as_its_own()
    assert side.tower.fast
    side.assert_as_its_own()


class LowRank(nn.Module):
    """As PEFT's wrappers do, it shows its base layer's weight as its own."""

    def __init__(self, base):
        super().__init__()
        self.base, self.extra = base, nn.Linear(base.in_features, base.out_features).double()

    weight = property(lambda self: self.base.weight)
    bias = property(lambda self: self.base.bias)

    def forward(self, x):
        return self.base(x) + self.extra(x)


class Twice(nn.Module):
    def forward(self, x):
        return 2 * x


def subclass(block, _):
    class Louder(type(block.attn)):
        def forward(self, *arguments, **options):
            return 2 * super().forward(*arguments, **options)

    block.attn.__class__ = Louder


def louder(function):
    return functools.wraps(function)(lambda *x, **options: 2 * function(*x, **options))


ADAPTERS = {
    "wrapper": lambda x, _: setattr(x.attn, "out_proj", LowRank(x.attn.out_proj)),
    "unused slot": lambda x, _: setattr(x.attn, "ln_inner", Twice()),
    "subclass": subclass,
    "parametrization": lambda x, _: parametrize.register_parametrization(
        x.mlp.c_fc, "weight", Twice()
    ),
    "patched forward": lambda x, _: setattr(x, "forward", louder(x.forward)),
    "patched method": lambda x, _: setattr(x, "attention", louder(x.attention)),
    "patched class": lambda x, patch: patch.setattr(type(x), "forward", louder(type(x).forward)),
    "dropout": lambda x, _: setattr(x.attn.out_drop, "p", 1.0),
}


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_it_steps_aside_for_an_adapter(side, monkeypatch, adapter):
    assert side.tower.fast
    ADAPTERS[adapter](side.block, monkeypatch)
    assert not side.tower.fast
    side.assert_as_its_own()


def test_one_towers_hook_leaves_the_other_on_it(side):
    HOOKS["forward"](side.block)
    assert [side.model.a.fast, side.model.b.fast] == [not side.is_image, side.is_image]


def test_a_class_that_was_patched_before_the_build_is_noticed(tmp_path, monkeypatch):
    forward = ResidualAttentionBlock.forward
    same = functools.wraps(forward)(lambda *x, **options: forward(*x, **options))
    monkeypatch.setattr(ResidualAttentionBlock, "forward", same)
    model = build_model(ModelConfig(model=write_model(tmp_path)))
    assert not model.a.fast and not model.b.fast


@pytest.mark.parametrize("fault", [lambda x: x.roll(1, 1), lambda x: x * torch.nan, lambda x: x.no])
def test_on_a_mismatch_it_says_so_once_and_steps_aside(side, monkeypatch, caplog, fault):
    last = pooled_transformer._last_block
    monkeypatch.setattr(pooled_transformer, "_last_block", lambda *x: fault(last(*x)))
    with caplog.at_level(logging.WARNING):
        side.assert_as_its_own()
    (warning,) = caplog.messages
    assert f"fast path of the {side.tower.modality} tower" in warning and not side.tower.fast


def test_the_check_leaves_no_trace(tmp_path):
    model = build_model(ModelConfig(model=write_model(tmp_path, vision={"patch_dropout": 0.5})))
    network = model.network.train()
    network.ln_final.eval()
    modes = [x.training for x in network.modules()]
    weights, random = copy.deepcopy(network.state_dict()), torch.get_rng_state()
    with torch.autocast("cpu", torch.bfloat16):
        assert model.a.fast and model.b.fast
    assert torch.equal(torch.get_rng_state(), random)
    assert [x.training for x in network.modules()] == modes
    assert all(x.grad is None for x in network.parameters())
    torch.testing.assert_close(network.state_dict(), weights, rtol=0, atol=0)


def test_a_run_may_go_on_without_it(training, tmp_path, monkeypatch):
    short = "--steps", 4, "--warmup", 1
    reference = training.here(tmp_path / "reference", *short)
    training.here(tmp_path / "run", *short, "--stop-at-step", 2)
    monkeypatch.delattr(pooled_transformer, "pool_images")
    monkeypatch.delattr(pooled_transformer, "pack_tokens")
    assert_same_run(training.here(tmp_path / "run", *short, "--no-fast-path"), reference)
    assert main(["export", str(reference), "--output", f"{tmp_path}/out", "--no-fast-path"]) == 0
