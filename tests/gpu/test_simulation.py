"""The simulated device catches what the other tests rely on it for."""

import pytest
import torch

from tests.gpu import device


def misuse():
    from tests.gpu.simulation import waits

    x, seen = torch.ones(3).to("cuda", non_blocking=True), {}
    for name, mixed in {
        "add": lambda: x + torch.ones(3),
        "index": lambda: torch.ones(3)[x.long()],
        "into a scalar": lambda: torch.zeros(()).add_(x.sum()),
        "numpy": x.numpy,
    }.items():
        with pytest.raises((RuntimeError, TypeError), match="device"):
            mixed()
        seen[name] = "refused"
    for name, action in {
        "nothing": lambda: (x * torch.tensor(2.0)).sum(),
        "item": lambda: x.sum().item(),
        "tolist": x.tolist,
        "mask": lambda: x[x > 0],
        "blocking copy": lambda: torch.ones(3).to("cuda"),
    }.items():
        waits.clear()
        action()
        seen[name] = waits.total()
    with torch.autocast("cuda", torch.bfloat16):
        product = x[None] @ x[:, None]
        seen["autocast"] = [str(product.dtype), str(product.softmax(0).dtype)]
    return seen


@pytest.mark.skipif(not device.SIMULATED, reason="the device is real")
def test_mixed_devices_raise_and_waits_are_counted():
    assert device.call(misuse) == {
        **dict.fromkeys(["add", "index", "into a scalar", "numpy"], "refused"),
        **{"nothing": 0, "item": 1, "tolist": 1, "mask": 1, "blocking copy": 1},
        "autocast": ["torch.bfloat16", "torch.float32"],
    }
