import pytest
import torch
import transformers
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, AttentionMaskInterface

from hvdclip.models.text_masks import masks_without_waits

GPU = torch.device("cuda")
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 9}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "use_cache": False}


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize(("kind", "more"), [("bert", {}), ("mistral", {"sliding_window": 3})])
def test_a_model_builds_its_own_mask_without_reading_the_padding(
    kind, more, attention, monkeypatch
):
    def attend(*inputs, attn_mask=None, **options):
        masks.append(attn_mask is None)
        return sdpa(*inputs, attn_mask=attn_mask, **options)

    sdpa = torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attend)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **more)
    model = transformers.AutoModel.from_config(config, attn_implementation=attention).eval()
    for lengths in ([2, 2], [6, 6], [6, 2]):
        mask = (torch.arange(lengths[0]) < torch.tensor(lengths)[:, None]).long()
        tokens = torch.randint(9, mask.shape)
        is_padded, masks = len(set(lengths)) > 1, []
        with masks_without_waits(GPU, is_padded=is_padded), torch.profiler.profile() as trace:
            found = model(tokens, mask)[0]
        assert "aten::item" not in [x.name for x in trace.events()]
        torch.testing.assert_close(found, model(tokens, mask)[0])
        if attention == "sdpa":
            assert masks[0] == masks[1], "the kernel must be the one that the model would choose"


def test_it_leaves_no_trace(monkeypatch):
    with masks_without_waits(GPU):
        pass
    monkeypatch.setitem(AttentionMaskInterface._global_mapping, "sdpa", print)
    assert ALL_MASK_ATTENTION_FUNCTIONS["sdpa"] is print
