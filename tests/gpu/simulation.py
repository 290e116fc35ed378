"""A CUDA device for machines without one: tensors that claim to be on cuda:0 and hold CPU data.

Mixing devices raises as on a GPU, the main rules of CUDA's autocast apply, and each wait for the
device is counted by its line in hvdclip. It says nothing of NCCL, speed or CUDA's
rounding. It uses torch's private hooks and cannot be undone, so `start` it in a process of its own.
`FakeTensorMode` does not serve, because a step needs real values.
"""

import collections
import sys
import types

import torch
import torch._dynamo  # It takes stock of torch.cuda on import, which must come before the changes.
from torch.overrides import TorchFunctionMode
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.gpu import simulated_streams

aten = torch.ops.aten
CUDA = torch.device("cuda", 0)
# Autograd wants a driver for real CUDA tensors, so C++ is told another device than Python is.
_HIDDEN = torch.device("meta", 7)

_LISTS = (list, tuple)
_INDEXING = {
    aten.index.Tensor,
    aten.index_put.default,
    aten.index_put_.default,
    aten._index_put_impl_.default,
}
# Their result, or its size, has to reach the host.
_WAITING = {
    aten._local_scalar_dense.default,
    aten._unique2.default,
    aten.bincount.default,
    aten.equal.default,
    aten.is_nonzero.default,
    aten.masked_select.default,
    aten.nonzero.default,
}
# The part of CUDA's autocast lists that these models meet.
_IN_16_BITS = {
    *("linear", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "einsum"),
    *("conv1d", "conv2d", "scaled_dot_product_attention", "multi_head_attention_forward"),
}
_IN_32_BITS = {
    *("layer_norm", "group_norm", "softmax", "log_softmax", "cross_entropy", "normalize"),
    *("sum", "cumsum", "exp", "log", "pow", "__pow__", "rsqrt"),
}

waits = collections.Counter()
"""By the file and line of hvdclip that caused them."""
operations = collections.Counter()


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    device = property(lambda _: CUDA)
    is_cuda = property(lambda _: True)
    is_meta = property(lambda _: False)
    missing_guards = frozenset()

    @staticmethod
    def __new__(cls, held):
        self = torch.Tensor._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device=_HIDDEN
        )
        self.held = held
        return self

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return _dispatch(function, args, kwargs or {})

    @property
    def data(self):
        return torch.Tensor.data.__get__(self)

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.held = other.held

    def __repr__(self):
        return f"OnDevice({self.held})"

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        copy._is_param = getattr(self, "_is_param", False)
        return copy

    def __format__(self, spec):
        return format(self.detach().cpu(), spec)

    def tolist(self):
        return self.detach().cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy.")
        return self.detach().cpu().numpy()

    def untyped_storage(self):
        return self.held.untyped_storage()

    def data_ptr(self):
        return self.held.data_ptr()

    def record_stream(self, stream):
        self.missing_guards -= {"record_stream"}

    def set_(self, source):
        """As Horovod's optimiser hands over a sum."""
        return self.copy_(source)


def _dispatch(function, args, kwargs):
    if function in (aten._pin_memory.default, aten.pin_memory.default):
        return args[0].clone()
    flat = (y for x in (*args, *kwargs.values()) for y in (x if type(x) in _LISTS else [x]))
    tensors = [x for x in flat if isinstance(x, torch.Tensor)]
    on_device = [x for x in tensors if isinstance(x, OnDevice)]
    target = kwargs.get("device")
    ends_on_device = bool(on_device) if target is None else _is_the_device(target)
    if not on_device and not ends_on_device:
        return function(*args, **kwargs)
    simulated_streams.check_use(on_device)
    if function is aten.copy_.default:
        ends_on_device = isinstance(args[0], OnDevice)
    elif on_device:
        _refuse_mixed_devices(function, args, tensors)
    operations[function] += 1
    if _waits(function, args, kwargs):
        waits[_calling_line()] += 1
        simulated_streams.note_wait()
    if target is not None:
        kwargs = kwargs | {"device": torch.device("cpu")}
    if kwargs.get("pin_memory"):
        kwargs = kwargs | {"pin_memory": False}
    args, kwargs = _mapped(lambda x: x.held if isinstance(x, OnDevice) else x, (args, kwargs))
    with torch._C._DisableAutocast():
        result = function(*args, **kwargs)
    if function is aten._to_copy.default and not on_device and kwargs.get("non_blocking"):
        simulated_streams.note_copy(args[0], copy := OnDevice(result))
        return copy
    changed = {id(x.held): x for x in on_device} if function._schema.is_mutable else {}
    return _mapped(lambda x: _wrapped(x, changed), result) if ends_on_device else result


def _mapped(function, nest):
    """torch's own `tree_map` would take most of a test's time."""
    if type(nest) is dict:
        return {key: _mapped(function, x) for key, x in nest.items()}
    return (
        type(nest)([_mapped(function, x) for x in nest]) if type(nest) in _LISTS else function(nest)
    )


def _is_the_device(device):
    return torch.device(device).type == "cuda" or torch.device(device) == _HIDDEN


def _refuse_mixed_devices(function, args, tensors):
    """Like CUDA, it lets pass a scalar, an index into a tensor on the device, and cat's empty."""
    indices = args[1] if function in _INDEXING and isinstance(args[0], OnDevice) else ()
    for tensor in tensors:
        is_index = any(tensor is x for x in indices)
        is_filler = function is aten.cat.default and tensor.shape == (0,)
        is_scalar = tensor.dim() == 0 and not (function._schema.is_mutable and tensor is args[0])
        if not (isinstance(tensor, OnDevice) or is_scalar or is_index or is_filler):
            raise RuntimeError(
                "Expected all tensors to be on the same device, but "
                f"{function} got one of shape {list(tensor.shape)} on the CPU"
            )


def _waits(function, args, kwargs):
    """A copy to the device does too, unless it is non-blocking."""
    if function in _INDEXING:
        indices = [x for x in args[1] if x is not None]
        return any(x.dtype == torch.bool or not isinstance(x, OnDevice) for x in indices)
    if function is aten._to_copy.default:
        source, target = isinstance(args[0], OnDevice), _is_the_device(kwargs.get("device") or CUDA)
        return source != target and (source or not kwargs.get("non_blocking"))
    if function is aten.copy_.default:
        target, source = (isinstance(x, OnDevice) for x in args[:2])
        return source != target and (source or not any(args[2:]))
    return function in _WAITING


def _calling_line():
    frame = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("hvdclip."):
        frame = frame.f_back
    return f"{frame.f_globals['__name__']}:{frame.f_lineno}" if frame else "elsewhere"


def _wrapped(result, changed):
    if not isinstance(result, torch.Tensor):
        return result
    if (wrapper := changed.get(id(result))) is None:
        return OnDevice(result)
    if (wrapper.shape, wrapper.stride()) != (result.shape, result.stride()):
        with no_dispatch():
            before = torch._C._meta_in_tls_dispatch_include()
            torch._C._set_meta_in_tls_dispatch_include(True)
            try:
                if wrapper.numel() < result.numel():
                    wrapper.resize_(result.shape)
                wrapper.as_strided_(result.shape, result.stride(), result.storage_offset())
            finally:
                torch._C._set_meta_in_tls_dispatch_include(before)
    return wrapper


class _Operators(TorchDispatchMode):
    """Catches the operations that put a first tensor on the device."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return _dispatch(function, args, kwargs or {})


class _Functions(TorchFunctionMode):
    """What torch decides above its dispatcher: autocast, and kernels chosen by the device."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if function is torch.Tensor.to:
            args, kwargs = _mapped(_hidden, (args, kwargs))
        if (name in _IN_16_BITS or name in _IN_32_BITS) and torch.is_autocast_enabled("cuda"):
            dtype = torch.get_autocast_dtype("cuda") if name in _IN_16_BITS else torch.float32
            args, kwargs = _mapped(lambda x: _autocast(x, dtype), (args, kwargs))
        if function in (torch.tensor, torch.as_tensor) and _is_the_device(
            kwargs.get("device") or "cpu"
        ):
            return function(*args, **kwargs | {"device": None}).to(_HIDDEN)
        if function is torch.Tensor.new_tensor and isinstance(args[0], OnDevice):
            return torch.tensor(args[1], dtype=kwargs.get("dtype", args[0].dtype)).to(_HIDDEN)
        if name == "scaled_dot_product_attention" and isinstance(args[0], OnDevice):
            return _attention(*args, **kwargs)
        return function(*args, **kwargs)


def _hidden(argument):
    is_device = isinstance(argument, str | torch.device) and _is_the_device(argument)
    return _HIDDEN if is_device else argument


def _autocast(argument, dtype):
    fits = isinstance(argument, OnDevice) and argument.is_floating_point()
    return argument.to(dtype) if fits and argument.dtype != torch.float64 else argument


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        zeros = torch.zeros_like(attn_mask, dtype=query.dtype)
        attn_mask = zeros.masked_fill(~attn_mask, -torch.inf)
    arguments = query, key, value, attn_mask, dropout_p, is_causal
    return aten._scaled_dot_product_attention_math(*arguments, **options)[0]


def start():
    """From here on, torch sees one H100 on this thread."""
    card = types.SimpleNamespace(major=9, minor=0, name="Simulated H100", total_memory=80 << 30)
    card.multi_processor_count = 132
    answers = {
        "device_count": 1,
        "current_device": 0,
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "get_device_properties": card,
        "get_device_capability": (9, 0),
        "get_device_name": "Simulated GPU",
        "mem_get_info": (card.total_memory,) * 2,
        **dict.fromkeys(["memory_allocated", "max_memory_allocated"], 0),
        **dict.fromkeys(["_lazy_init", "set_device", "set_rng_state", "reset_peak_memory_stats"]),
        **dict.fromkeys(["manual_seed", "manual_seed_all"]),  # The CPU's generator stands in.
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch.cuda.graphs.is_current_stream_capturing = torch.cuda.is_current_stream_capturing
    simulated_streams.start()
    torch.cuda.get_rng_state = lambda *_, **__: torch.get_rng_state()
    run_backward = torch.autograd._engine_run_backward

    def run_backward_with_autocast(*args, **kwargs):  # For checkpointing's second forward pass.
        with _Functions():
            return run_backward(*args, **kwargs)

    torch.autograd._engine_run_backward = run_backward_with_autocast
    torch._C._ensureCUDADeviceGuardSet()
    torch.__future__.set_swap_module_params_on_conversion(True)
    torch.autograd.set_multithreading_enabled(False)
    _Functions().__enter__()
    _Operators().__enter__()
