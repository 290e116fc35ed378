"""The GPU's kernels without a GPU: interpreted, compiled, and refused."""

import sys
from unittest import mock

import pytest
import torch

import hvdclip
from hvdclip.losses.fused import choice
from tests.jobs import horovodrun, require, run
from tests.losses import dense


def test_interpreted_kernels_give_the_dense_loss_on_any_shares():
    require("triton")
    words = *horovodrun(2), sys.executable, "-m", "tests.losses.fused_worker"
    assert run(*words, env={"TRITON_INTERPRET": 1}, fresh=True).count("checked the kernels") == 2


@pytest.mark.parametrize(
    ("capability", "shared_bytes", "id_sides"), [(86, 99 << 10, 2), (90, 227 << 10, 0)]
)
def test_kernels_compile_for_tensor_cores_and_fit_their_memory(capability, shared_bytes, id_sides):
    triton = pytest.importorskip("triton", "3.3")
    from triton.backends.compiler import GPUTarget

    from hvdclip.losses.fused import kernels, sweeps

    halves = "a", "b", "grads", "features"
    logits = sweeps._LOGITS | {"IDS": id_sides}
    for kernel, settings, in_float16 in [
        (kernels.logsumexps, logits, halves),
        (kernels.logit_grads, logits, (*halves, "out")),
        (kernels.add_product, sweeps._PRODUCTS | {"TRANSPOSED": True}, halves),
    ]:
        constants = {k: x for k, x in settings.items() if k.isupper()} | {"WIDTH": 512}
        types = dict.fromkeys(kernel.arg_names, "*fp32") | dict.fromkeys(in_float16, "*fp16")
        types |= dict.fromkeys(["rows", "columns", "offset", "depth"], "i32")
        types |= dict.fromkeys(constants, "constexpr")
        types = {name: types[name] for name in kernel.arg_names}
        aligned = {
            (x.num,): [["tt.divisibility", 16]]
            for x in kernel.params
            if not x.do_not_specialize and not x.is_constexpr
        }
        compiled = triton.compile(
            triton.compiler.ASTSource(kernel, types, constants, aligned),
            GPUTarget("cuda", capability, 32),
            {k: x for k, x in settings.items() if k.islower()},
        )
        assert "mma" in compiled.asm["ptx"] and compiled.metadata.shared <= shared_bytes


def test_kernels_that_cannot_run_leave_the_loss_to_torch(monkeypatch, caplog):
    monkeypatch.setattr(choice, "_may_round", lambda _: True)
    monkeypatch.setattr(choice, "FUSED_FROM", 1)
    monkeypatch.setitem(sys.modules, "hvdclip.losses.fused.sweeps", None)
    a, b = (dense.unit_rows(6, 5, seed, torch.float32) for seed in (0, 1))
    for _ in range(2):
        torch.testing.assert_close(hvdclip.ClipLoss()(a, b, 10.0), dense.clip(a, b, 10.0))
    (warning,) = caplog.messages
    assert "cannot run here" in warning


def test_a_trial_that_runs_out_of_memory_does_not_condemn_them():
    require("triton")
    with (
        mock.patch.object(choice, "_trial", side_effect=torch.OutOfMemoryError),
        pytest.raises(torch.OutOfMemoryError),
    ):
        choice.kernels_agree(torch.device("cpu"), 3, 0)


def test_each_of_torchs_switches_allows_tf32():
    switches = [
        "matmul.allow_tf32 = True",
        "torch.set_float32_matmul_precision('high')",
        *["matmul.fp32_precision = 'tf32'"] * hasattr(torch.backends.cuda.matmul, "fp32_precision"),
    ]
    script = "import torch\nfrom hvdclip.losses.fused.choice import allows_tf32\n"
    script += "matmul = torch.backends.cuda.matmul\n"
    for switch in switches:
        script += f"assert not allows_tf32()\n{switch}\nassert allows_tf32()\n"
        script += "matmul.allow_tf32 = False\n"
    run(sys.executable, "-c", script)
