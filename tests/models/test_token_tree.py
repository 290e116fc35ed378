import torch
from hypothesis import given
from hypothesis import strategies as st

from hvdclip.models.token_tree import pack_tokens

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
