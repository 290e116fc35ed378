import pytest
import torch

from hvdclip.models.pixels import PixelScaler

MEAN, STD = (0.48, 0.45, 0.4), (0.26, 0.27, 0.28)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_normalising_is_exact_and_reuses_only_memory_that_is_unused(dtype):
    scale, shape = PixelScaler(MEAN, STD), (5, 200, 160, 3)
    pixels, other = (torch.randint(256, shape, dtype=torch.uint8) for _ in range(2))
    mean, std = (255 * torch.tensor([MEAN, STD], dtype=torch.float64)).to(dtype)
    expected = ((pixels.to(dtype) - mean) / std).permute(0, 3, 1, 2)
    weight = torch.ones((), dtype=dtype, requires_grad=True)
    kept_by_autograd = (scale(pixels, dtype)[2, 1] * weight).sum()
    address = scale(other, dtype).data_ptr()
    images = scale(pixels, dtype)
    assert images.data_ptr() == address and address % 64 == 0
    assert images.is_contiguous() and torch.equal(images, expected)
    scale(other, dtype)
    kept_by_autograd.backward()
    assert weight.grad == images[2, 1].sum() and torch.equal(images, expected)
