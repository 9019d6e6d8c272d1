"""A simulated accelerator named "sim", which computes on the CPU but is as strict as a GPU.

It raises on mixed devices, has its own random generator, and records each time that the host would wait for it.
Like CUDA, it divides by a scalar by multiplying with the reciprocal. It cannot run Triton, autocast, Inductor or NCCL.
Installing it cannot be undone, so it needs its own process.
"""

import os
import traceback
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch
from torch._C import DispatchKey
from torch._library.custom_ops import OPDEFS
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from linf_plugins.certification import propagation

aten = torch.ops.aten
READ_VALUES = {aten._local_scalar_dense, aten.equal, aten.allclose, aten.is_nonzero}
SIZED_BY_VALUES = {aten.nonzero, aten.masked_select, aten._unique2, aten.unique_dim, aten.bincount}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}

LACKS_FLOAT64 = bool(os.environ.get("SIMULATE_APPLE"))

waits = []
"""The reason for each wait of the host, and the line of the package that caused it."""

uses_cpu_kernels = False
"""If True, the package's operators run their fast CPU kernels. Otherwise their own code runs on the device."""


def wait(reason):
    ours = [frame for frame in traceback.extract_stack() if "linf_plugins" in Path(frame.filename).parts]
    waits.append(f"{reason} at {Path(ours[-1].filename).name}:{ours[-1].lineno}" if ours else reason)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        if LACKS_FLOAT64 and values.dtype == torch.float64:
            raise TypeError("Cannot convert a tensor to float64, as the device does not support it")
        self = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device="sim:0"
        )
        self.held = values
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return run(op, args, kwargs or {})

    def tolist(self):
        return self.cpu().tolist()

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def __repr__(self):
        return f"sim({self.held})"

    def __reduce_ex__(self, protocol):
        return self.cpu().__reduce_ex__(protocol)


class Backend(_DummyBackendModule):
    generator = torch.Generator()

    def manual_seed_all(self, seed):
        self.generator.manual_seed(seed)

    def get_rng_state(self, device=None):
        return self.generator.get_state()

    def set_rng_state(self, state, device=None):
        self.generator.set_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


@contextmanager
def own_generator():
    on_host = torch.get_rng_state()
    torch.set_rng_state(Backend.generator.get_state())
    try:
        yield
    finally:
        Backend.generator.set_state(torch.get_rng_state())
        torch.set_rng_state(on_host)


def pinned(tensor):
    copy = tensor.clone()
    copy.is_in_pinned_memory = True
    return copy


def note_copy(source, to_device, non_blocking):
    if isinstance(source, OnDevice) and not to_device:
        wait("a copy to the host")
    if not isinstance(source, OnDevice) and to_device and not (non_blocking and hasattr(source, "is_in_pinned_memory")):
        wait("a copy from ordinary memory")


def check(op, args, kwargs, to_device):
    """Raise where a GPU would, and record a wait where a GPU would make the host wait."""
    kind = op.overloadpacket
    if kind is aten._to_copy:
        return note_copy(args[0], to_device, kwargs.get("non_blocking"))
    if kind is aten.copy_:
        return note_copy(args[1], isinstance(args[0], OnDevice), args[2:] == (True,))
    operands = tree_leaves((args, kwargs))
    if kind in INDEXING:
        indices = [index for index in args[1] if index is not None]
        if any(index.dtype == torch.bool or not isinstance(index, OnDevice) for index in indices):
            wait("a mask, or indices on the host")
        operands = [args[0], *args[2:]]
    if kind in READ_VALUES | SIZED_BY_VALUES or op is aten.repeat_interleave.Tensor:
        wait(str(op))
    on_host = [t for t in operands if isinstance(t, torch.Tensor) and not isinstance(t, OnDevice)]
    writes_to_host = op._schema.is_mutable and on_host and on_host[0] is args[0]
    if "device" not in kwargs and (writes_to_host or any(tensor.ndim for tensor in on_host)):
        raise RuntimeError(f"{op} expected all tensors to be on the same device, but found sim and cpu")
    return None


@cache
def is_composite(op):
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), DispatchKey.CompositeImplicitAutograd)


def run(op, args, kwargs):
    if op.namespace == "linf_plugins" and not uses_cpu_kernels:
        with Factories():
            return OPDEFS[op.name()]._init_fn(*args, **kwargs)
    # Autograd splits operators such as item() and to() into the primitives that `check` knows, but it is switched off
    # inside a custom operator.
    if op.namespace == "aten" and is_composite(op):
        with Factories():
            return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
    to_device = kwargs.get("device") is None or kwargs["device"].type == "sim"
    check(op, args, kwargs, to_device)
    given = {id(t.held): t for t in tree_leaves((args, kwargs)) if isinstance(t, OnDevice)}
    held_args, held_kwargs = tree_map(lambda t: t.held if isinstance(t, OnDevice) else t, (args, kwargs))
    if "device" in kwargs:
        held_kwargs["device"] = torch.device("cpu")
    if op in (aten.div.Tensor, aten.div_.Tensor) and not isinstance(args[1], OnDevice) and args[0].is_floating_point():
        op, held_args = aten.mul_.Tensor if op is aten.div_.Tensor else aten.mul.Tensor, (held_args[0], 1 / args[1])
    if torch.Tag.nondeterministic_seeded in op.tags:
        with own_generator():
            result = op(*held_args, **held_kwargs)
    else:
        result = op(*held_args, **held_kwargs)
    if op.overloadpacket is aten.copy_:
        return args[0]

    def wrapped(tensor):
        if not isinstance(tensor, torch.Tensor) or not to_device:
            return tensor
        if op._schema.is_mutable and id(tensor) in given:
            own = given[id(tensor)]
            if own.shape != tensor.shape:  # as after unsqueeze_
                own.data = OnDevice(tensor)
            return own
        return OnDevice(tensor)

    return tree_map(wrapped, result)


class Factories(TorchDispatchMode):
    """Intercept operators such as torch.zeros, which have a device argument but no tensor on the device."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if getattr(kwargs.get("device"), "type", None) == "sim" or OnDevice in types:
            return run(op, args, kwargs)
        return op(*args, **kwargs)


_library = torch.library.Library("aten", "IMPL")


def install():
    _setup_privateuseone_for_python_backend("sim", Backend())
    # torch.tensor(..., device=) reaches these with Python's dispatch switched off.
    for op in (aten.empty_strided.default, aten.empty.memory_format, aten.copy_.default):
        _library.impl(op, lambda *args, op=op, **kwargs: run(op, args, kwargs), "PrivateUse1")
    torch.Tensor.pin_memory = pinned
    propagation.PLAIN_TENSORS += (OnDevice,)
    torch.autograd.set_multithreading_enabled(False)
    Factories().__enter__()
