import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from hvdclip.config.model import ModelConfig
from hvdclip.models.open_clip.fast_path import accumulating
from hvdclip.models.open_clip.fast_path.token_tree import pack_tokens
from hvdclip.models.registry import build_model
from tests.datasets import write_model

CAPTIONS = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=5), min_size=1, max_size=8)


@given(CAPTIONS, st.booleans())
def test_cells_share_a_token_only_where_all_before_them_is_equal(captions, in_order):
    captions = sorted(captions) if in_order else captions
    tokens = torch.tensor([x + [0] * (6 - len(x)) for x in captions])  # 0 is also a real token.
    packed = pack_tokens(tokens, torch.tensor([len(x) for x in captions]))
    spread, width = packed["spread"].view_as(packed["real"]), packed["real"].shape[1]
    origins = [divmod(cell, width) for cell in packed["collect"].tolist()]
    prefixes = [captions[row][: column + 1] for row, column in origins]
    assert packed["tokens"].tolist() == [x[-1] for x in prefixes]
    assert packed["positions"].tolist() == [len(x) - 1 for x in prefixes]
    for caption, cells, last in zip(captions, spread, packed["pooled"], strict=True):
        assert [prefixes[x] for x in cells] == [caption[: i + 1] for i in range(width)]
        assert prefixes[last] == caption
    assert not in_order or len(set(map(tuple, prefixes))) == len(prefixes)


class AtomicAdds(TorchDispatchMode):
    """Rounds after each addition, as a GPU does. A CPU rounds once, at the end."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if "index_add" not in str(function) or args[0].dtype != torch.bfloat16:
            return function(*args, **kwargs or {})
        total, _, index, rows = args
        for place, row in zip(index.tolist(), rows, strict=True):
            total[place] += row
        return total


@pytest.mark.parametrize("in_float32", [True, False])
def test_the_gradient_of_a_token_that_all_share_is_summed_in_float32(
    tmp_path, monkeypatch, in_float32
):
    if not in_float32:
        monkeypatch.setattr(accumulating, "repeat_rows", lambda rows, x: rows.index_select(0, x))
    model = build_model(ModelConfig(model=write_model(tmp_path)))
    packed = model.b.collate([f"a photo of {n % 50} and {n // 50}" for n in range(2048)])
    table, gradients = model.network.positional_embedding, []
    for dtype in (torch.float32, torch.float64):
        model.network.to(dtype)
        with torch.autocast("cpu", torch.bfloat16):  # It leaves float64 alone.
            vectors = model.b.encode(packed)
        with AtomicAdds():
            gradients.append(torch.autograd.grad(vectors[:, 0].sum(), table)[0][0].double())
    error = (gradients[0] - gradients[1]).norm() / gradients[1].norm()
    assert (error < 0.03) == in_float32, error
