"""Compiled towers give the model's own results, and are not compiled again for other sizes."""

import contextlib
import copy

import numpy as np
import pytest
import torch
from torch import nn

from hvdclip.config.model import ModelConfig, TowerConfig
from hvdclip.models import compiling
from hvdclip.models.custom import CustomModel
from hvdclip.models.registry import build_model
from hvdclip.models.text_masks import masks_without_waits
from tests.datasets import write_model
from tests.text.encoders import write_encoder

COMPILED = TowerConfig(torchcompile=True)
# The first are equal to sizes of the models, which the compiler must not take for the same.
ROWS = 8, 16, 5, 1, 2, 3, 37
SEVERAL = [x for x in ROWS if x > 1]


@contextlib.contextmanager
def counting(backend="eager"):
    """The graphs that get compiled. Building their kernels would take minutes."""
    graphs = []

    def without_kernels(graph, inputs, **_):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=without_kernels):
        yield graphs


def texts(rows):
    return [" ".join(["a", *"bcdefgh"[: n % rows % 7], str(n // 2)]) for n in range(rows)]


def images(rows):
    return list(np.random.default_rng(rows).integers(0, 256, (rows, 16, 16, 3), np.uint8))


def results(model, rows):
    """Both towers' vectors, and every gradient."""
    model.network.zero_grad()
    inputs = [images(rows) if x.modality == "image" else texts(rows) for x in (model.a, model.b)]
    vectors = [x.encode(x.collate(y)) for x, y in zip((model.a, model.b), inputs, strict=True)]
    if torch.is_grad_enabled():
        (vectors[0] * vectors[1].roll(1, 0)).sin().sum().backward()
    return vectors, {k: x.grad for k, x in model.network.named_parameters() if x.grad is not None}


def pair(name, config=COMPILED, **options):
    """A compiled model, and the same one with its own forward pass."""
    models = [build_model(ModelConfig(model=name, **x)) for x in (options, {"fast_path": False})]
    models[1].network.load_state_dict(models[0].network.state_dict())
    for model in models:
        model.network.double().eval()
    models[0].configure_training(config)
    return models


def assert_alike(ours, own, rows):
    torch.testing.assert_close(results(ours, rows), results(own, rows), rtol=1e-9, atol=1e-10)


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("vit"), {"layers": 3}, {"layers": 3})


def test_patch_dropout_keeps_the_compilers_own_draws(tmp_path):
    ours, _ = pair(write_model(tmp_path, {"patch_dropout": 0.5}))
    assert ours.b.fast and not ours.a.fast


def test_the_fast_path_compiles_two_blocks_a_tower_for_all_sizes(vit):
    ours, own = pair(vit)
    with counting() as graphs:
        for rows in ROWS:
            assert_alike(ours, own, rows)
            assert len(graphs) == 4, rows
        with torch.no_grad():
            for rows in ROWS:
                assert_alike(ours, own, rows)
                ours.network.train(not ours.network.training)
        assert len(graphs) == 8 and ours.a.fast and ours.b.fast


def test_many_versions_of_a_block_are_all_compiled(vit):
    ours, _ = pair(vit)
    with counting() as graphs, torch.no_grad():
        for dtype in (torch.float64, torch.float32, torch.bfloat16):
            ours.network.to(torch.promote_types(dtype, torch.float32))
            with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
                results(ours, 4)
    assert len(graphs) == 12


def test_hooks_are_heard_whenever_they_are_added(vit):
    ours, own = pair(vit)
    with counting() as graphs, torch.no_grad():
        for depth in range(2):
            for model in (ours, own):
                block = model.network.transformer.resblocks[depth]
                block.mlp.register_forward_hook(lambda _, given, out: 2 * out)
            assert_alike(ours, own, 4)
            assert len(graphs) == 3 + depth and not ours.b.fast


@pytest.mark.parametrize("kind", ["open_clip", "clip", "text"])
def test_other_towers_are_compiled_once_for_one_row_and_once_for_more(
    kind, vit, folder_of, tmp_path
):
    if kind == "open_clip":
        ours, own = pair(vit, fast_path=False)
    else:
        ours, own = pair(f"hf:{write_encoder(tmp_path) if kind == 'text' else folder_of(kind)}")
    counts = []
    with counting() as graphs:
        for rows in (*SEVERAL, 1, *SEVERAL):
            with masks_without_waits(torch.device("cuda")):
                found = results(ours, rows)
            torch.testing.assert_close(found, results(own, rows), rtol=1e-9, atol=1e-10)
            counts.append(len(graphs))
    assert 0 < counts[0] == counts[len(SEVERAL) - 1] < counts[len(SEVERAL)] == counts[-1], counts


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.linear = nn.Embedding(9, 8), nn.Linear(8, 8)

    def forward(self, points, text):
        return self.linear(points), self.words(text["ids"]).mean(1)


def test_a_users_module_is_compiled_once_for_one_row_and_once_for_more():
    model = CustomModel(Bag(), ())
    own = copy.deepcopy(model.network)
    model.configure_training(COMPILED)
    with counting() as graphs:
        for rows in ROWS:
            inputs = torch.randn(rows, 8), {"ids": torch.randint(9, (rows, max(2, 16 - rows)))}
            torch.testing.assert_close(model.forward(*inputs), own(*inputs))
    assert len(graphs) == 2


@pytest.mark.parametrize("while_compiling", [False, True])
def test_running_out_of_memory_is_raised_as_such_and_may_be_tried_again(vit, while_compiling):
    (ours, own), errors = pair(vit), [torch.OutOfMemoryError()]

    def fail_once():
        if errors:
            raise errors.pop()

    def backend(graph, inputs, **_):
        if while_compiling:
            fail_once()
        return lambda *inputs: fail_once() or graph(*inputs)

    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=backend), torch.no_grad():
        with pytest.raises(torch.OutOfMemoryError):
            results(ours, 4)
        assert_alike(ours, own, 2)


@pytest.mark.skipif(torch.__version__ < "2.10", reason="it has no such option")
def test_the_compiler_still_has_the_option_that_depends_on_rows():
    from torch._inductor import list_options

    assert compiling._DEPENDS_ON_ROWS in list_options()
