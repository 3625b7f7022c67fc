"""A stand-in for a GPU, on torch's back end for third-party devices.

Its tensors compute on the CPU, but keep CUDA's rules: they do not mix with CPU tensors, and NumPy
cannot read them. It also notes each point at which CUDA would make the host wait.

Importing this makes it the accelerator of the process, which cannot be undone.
"""

import sys
from functools import partial
from pathlib import Path

import torch
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

import pgfsl

NAME = "standin"
PACKAGE = Path(pgfsl.__file__).parent
aten = torch.ops.aten

INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# The host needs a value, the size of the output, or an error code.
WAITING = {aten._local_scalar_dense, aten.equal, aten.allclose, aten.nonzero, aten.masked_select}
WAITING |= {aten.bincount, aten._unique2, aten.unique_dim, aten.unique_consecutive}
WAITING |= {aten._linalg_check_errors, aten._linalg_eigh, aten._linalg_svd}
FACTORIES = "empty.memory_format empty_strided arange arange.start arange.start_step eye eye.m"
FACTORIES += " linspace randperm tril_indices triu_indices"
FLOATS = torch.float32, torch.bfloat16
AUTOCAST = dict.fromkeys(["linear", "conv2d", "matmul", "scaled_dot_product_attention"], FLOATS[1])
AUTOCAST |= dict.fromkeys(["layer_norm", "cross_entropy_loss"], FLOATS[0])

syncs: list[str] = []  # "file:line operation" for each wait
pinned: list[tuple[torch.dtype, int]] = []  # the type and rank of each tensor that was pinned


class OnDevice(torch.Tensor):
    """A tensor of the stand-in device, whose numbers are in the CPU tensor ``inner``."""

    @staticmethod
    def __new__(cls, inner):
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset()}
        self = cls._make_wrapper_subclass(
            cls, inner.shape, **layout, dtype=inner.dtype, device=DEVICE
        )
        self.inner = inner
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _compute(op, *args, **kwargs or {})

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.inner = other.inner

    def tolist(self):
        _wait("tolist")
        return self.inner.tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert {DEVICE} device type tensor to numpy.")
        return self.detach().cpu().numpy()

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        copy._is_param = getattr(self, "_is_param", False)
        return copy

    def __repr__(self):
        return f"OnDevice({self.inner})"


def _map(function, value):
    """As torch's ``tree_map``, at a fraction of its cost."""
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)([_map(function, x) for x in value])
    if isinstance(value, dict):
        return {key: _map(function, x) for key, x in value.items()}
    return function(value)


def _wait(what):
    frame = sys._getframe()
    while frame.f_back and not frame.f_code.co_filename.startswith(str(PACKAGE)):
        frame = frame.f_back
    syncs.append(f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno} {what}")


def _check(op, args, kwargs):
    """Refuses what CUDA refuses, and notes where it waits."""
    kind = op.overloadpacket
    _map((leaves := []).append, (args, kwargs))
    tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
    if kind in (aten.copy_, aten._to_copy):
        ends = {x.device.type for x in tensors} | {kwargs.get("device", DEVICE).type}
        source, lazy = args[kind is aten.copy_], kwargs.get("non_blocking") or args[2:] == (True,)
        if len(ends) > 1 and not (lazy and (not source.is_cpu or hasattr(source, "pinned"))):
            _wait("copy")
        return
    if kind in INDEXING and not args[0].is_cpu:
        indices = [index for index in args[1] if index is not None]
        fills = len(indices) == 1 and len(args) > 2 and args[2].is_cpu  # becomes masked_fill_
        if any(index.is_cpu or (index.dtype == torch.bool and not fills) for index in indices):
            _wait("index")
        tensors = [x for x in tensors if not any(x is index for index in indices)]
    target_on_cpu = op._schema.is_mutable and getattr(args[0], "is_cpu", False)
    if target_on_cpu or any(x.is_cpu and x.dim() for x in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {op}.")
    if kind in (aten.mm, aten.bmm, aten.mv, aten.dot) and not args[0].is_floating_point():
        raise RuntimeError(f"{op} is not implemented for {args[0].dtype}.")
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"Expected a generator of the device, in {op}.")
    unsized = op is aten.repeat_interleave.Tensor and kwargs.get("output_size") is None
    if kind in WAITING or unsized:
        _wait(kind.__name__)


def _compute(op, *args, **kwargs):
    _check(op, args, kwargs)
    given = {}

    def inward(x):
        if isinstance(x, OnDevice):
            given[id(x.inner)] = x
            return x.inner
        return CPU if isinstance(x, torch.device) else x

    def outward(x):
        if not isinstance(x, torch.Tensor):
            return x
        if id(x) not in given or not op._schema.is_mutable:
            return OnDevice(x)
        same = given[id(x)]
        if (same.shape, same.stride()) != (x.shape, x.stride()):  # as by `squeeze_` or `out=`
            torch.Tensor.data.__set__(same, OnDevice(x))
        return same

    out = op(*_map(inward, args), **_map(inward, kwargs))
    to_cpu = kwargs.get("device") == CPU or (op is aten.copy_.default and args[0].is_cpu)
    return out if to_cpu else _map(outward, out)


class Module(_DummyBackendModule):
    """``torch.standin``: what ``torch.cuda`` is to CUDA."""

    native_bf16 = False

    def is_bf16_supported(self, including_emulation=True):
        return self.native_bf16 or including_emulation

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]

    def get_rng_state(self, device):
        return torch.get_rng_state()

    def set_rng_state(self, state, device):
        torch.set_rng_state(state)


def _autocast(op, dtype, *args, **kwargs):
    def cast(x):
        return x.to(dtype) if isinstance(x, OnDevice) and x.dtype in FLOATS else x

    with torch.autocast(NAME, enabled=False):
        return op(*_map(cast, args), **_map(cast, kwargs))


def _pin(tensor):
    if not hasattr(tensor, "pinned"):
        pinned.append((tensor.dtype, tensor.dim()))
        tensor = tensor.clone()
        tensor.pinned = True
    return tensor


_setup_privateuseone_for_python_backend(NAME, Module())
DEVICE, CPU = torch.device(NAME, 0), torch.device("cpu")
_library = torch.library.Library("aten", "IMPL")
for _name in FACTORIES.split():
    _packet, _, _overload = _name.partition(".")
    _op = getattr(getattr(aten, _packet), _overload or "default")
    _library.impl(_op, partial(_compute, _op), "PrivateUse1")
for _name, _dtype in AUTOCAST.items():
    _library.impl(_name, partial(_autocast, getattr(aten, _name), _dtype), "AutocastPrivateUse1")
_fallbacks = torch.library.Library("_", "IMPL")
_fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
torch.accelerator.synchronize = lambda device=None: _wait("synchronize")
torch.Tensor.pin_memory = _pin
torch.autograd.set_multithreading_enabled(False)
# These two make `torch.tensor` and `Module.to` go through `OnDevice`.
torch._C._set_only_lift_cpu_tensors(True)
torch.__future__.set_overwrite_module_params_on_conversion(True)
