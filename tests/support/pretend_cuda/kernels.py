"""A Triton driver with no GPU: each kernel is really compiled for the target, and then run by the interpreter."""

from types import SimpleNamespace

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.driver import GPUDriver
from triton.backends.nvidia.driver import CudaDriver
from triton.runtime import interpreter as ti
from triton.runtime.jit import JITFunction

from support import pretend_cuda as device

_scopes, _interpreted = [], {}


def _rewritten(function):
    if function.fn not in _interpreted:  # hashing `function` itself would walk the patched language
        _interpreted[function.fn] = ti.InterpretedFunction(function.fn).rewrite()
    return _interpreted[function.fn]


def _scalar(value, kind):
    kind = tl.str_to_ty(kind, None)
    data = np.array([value], np.uint64 if kind.is_ptr() else ti._get_np_dtype(kind))
    return tl.tensor(ti.TensorHandle(data, kind), kind)


class Launcher:
    def __init__(self, source, metadata):
        self._source = source

    def __call__(self, x, y, z, stream, function, metadata, launch_metadata, enter, leave, *arguments):
        source, values = self._source, {}
        given = iter(arguments)
        for index, name in enumerate(source.fn.arg_names):
            kind = source.signature.get(name, "constexpr")
            value = next(given, None)
            if isinstance(value, torch.Tensor):
                if not value.is_cuda:
                    raise ValueError(f"Pointer argument (at {index}) cannot be accessed from Triton (cpu tensor?)")
                value = value.data_ptr()
            constant = source.constants.get((index,), value)
            declared = source.fn.params[index].is_constexpr
            values[name] = (
                _scalar(value, kind) if kind != "constexpr" else constant if declared else tl.constexpr(constant)
            )

        def run():
            _scopes.append(ti._patch_lang(source.fn.fn))
            _scopes.append(ti._patch_lang(_scalar))
            try:
                ti.interpreter_builder.set_grid_dim(x, y, z)
                with np.errstate(all="ignore"):
                    for place in np.ndindex(x, y, z):
                        ti.interpreter_builder.set_grid_idx(*place)
                        _rewritten(source.fn)(**values)
            finally:
                while _scopes:
                    _scopes.pop().restore()

        device.launch(source.name, run, [a for a in arguments if isinstance(a, torch.Tensor)])


core = tl.core  # so that `_patch_lang` finds both modules among this file's globals


def _to_float(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return ti.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _to_bf16(data):
    bits = np.ascontiguousarray(data, np.float32).view(np.uint32).reshape(np.shape(data))
    rounded = np.where(np.isnan(data), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)  # to nearest even
    return ti.TensorHandle(rounded.astype(np.uint16), tl.bfloat16)


def _mend_interpreter():
    """As it comes, it treats bf16 as integers and truncates when it casts."""
    builder = ti.InterpreterBuilder
    cast, binary, dot = builder.cast_impl, builder.binary_op, builder.create_dot

    def cast_impl(self, source, target, *_):
        source = _to_float(source)
        return _to_bf16(source.data.astype(np.float32)) if target.scalar == tl.bfloat16 else cast(self, source, target)

    def binary_op(self, left, right, op):
        result = binary(self, _to_float(left), _to_float(right), op)
        return _to_bf16(result.data) if left.dtype.scalar == tl.bfloat16 and result.data.dtype != bool else result

    builder.cast_impl = builder.create_fp_to_fp = cast_impl
    builder.binary_op = binary_op
    builder.create_dot = lambda self, a, b, *rest: dot(self, _to_float(a), _to_float(b), *rest)
    builder.get_bf16 = lambda self, value: _to_bf16(np.array([value], np.float32))

    call = JITFunction.__call__
    JITFunction.__call__ = lambda self, *a, **k: _rewritten(self)(*a, **k) if _scopes else call(self, *a, **k)


def install(properties):
    limits = {"max_shared_mem": properties.shared_memory_per_block_optin, "multiprocessor_count": 132}
    limits |= {"max_num_regs": 65536, "warpSize": 32}
    driver = CudaDriver.__new__(CudaDriver)
    GPUDriver.__init__(driver)
    driver.launcher_cls = Launcher
    driver.utils = SimpleNamespace(
        load_binary=lambda *_: (object(), object(), 32, 0, 1024), get_device_properties=lambda index: limits
    )
    triton.runtime.driver.set_active(driver)
    _mend_interpreter()
