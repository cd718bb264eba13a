"""Generates WGSL, WebGPU's shader language, for a GPU program.

TVM's generator does most of the work. This module works around its gaps, and raises Unsupported
with the name of any construct that WGSL cannot express.
"""

import math
import re
from collections.abc import Iterator
from contextlib import suppress

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from mlckit.gpu import lowering
from mlckit.gpu.lowered_expressions import scalar_type
from mlckit.gpu.lowering import device_source, kernels_of
from mlckit.ir.findings import Unsupported
from mlckit.ir.nodes import (
    Node,
    calls_in,
    constant,
    find,
    key,
    loads,
    loops_in,
    op_name,
    stores_in,
    substitute,
    thread_of,
    walk,
)
from mlckit.ir.program import Module, with_main
from mlckit.ir.signature import written_buffers

_TYPES = ("float32", "float16", "int32", "uint32")
_ONLY_IN_EXPRESSIONS = ("bool", "int64", "uint64")  # TVM narrows a 64-bit index to 32 bits
_SCOPES = {"shared.dyn": "dynamic shared memory", "wmma": "tensor cores"}
_BARRIER = "workgroupBarrier();"


def lower(module: Module) -> Module:
    """Lower a program for WebGPU to a host function and its kernels. Raises Unsupported."""
    module = _with_bytes_in_words(module)
    for construct in _unsupported_before_lowering(module):
        raise Unsupported(construct)
    # With reuse, a kernel could get one buffer both to read and to write, which WebGPU refuses.
    lowered = lowering.lower(module, "webgpu", reuse_memory=False)
    for construct in _unsupported_after_lowering(kernels_of(lowered).values()):
        raise Unsupported(construct)
    return lowered


def source(lowered: Module) -> str:
    """Return a WGSL module for each kernel, concatenated. Raises Unsupported."""
    texts = []
    for name, kernel in kernels_of(lowered).items():
        body = tvm_ffi.structural_map(_without_block_z(kernel.body), (tvm.ir.Call, _signed_power))
        try:
            text = _generate(tvm.IRModule({name: kernel.with_body(body)}))
        except Exception as error:  # TVM raises every kind of exception
            raise Unsupported(_describe_refusal(str(error))) from None
        text = text.replace("-2147483648i", "i32(-2147483648)")  # WGSL negates after it reads
        if _reads_what_it_writes(kernel):  # CUDA's barrier orders global memory too
            text = text.replace(_BARRIER, f"{_BARRIER} storageBarrier();")
        texts.append(text)
    return "".join(texts)


def max_loop_iterations(lowered: Module) -> int:
    """Return the most loop iterations that one thread runs. An unknown extent counts as 1."""

    def iterations(kernel: Node) -> int:
        nests = (loops_in((*path, s)) for s, path in walk(kernel.body) if isinstance(s, tirx.For))
        return sum(math.prod(constant(loop.extent) or 1 for loop in nest) for nest in nests)

    return max(map(iterations, kernels_of(lowered).values()), default=0)


def _generate(kernel: Module) -> str:
    """Generate WGSL for one kernel, with buffers of vectors where that works.

    TVM's pass for such buffers fails on some strides, and does not know that WGSL pads a vector of
    3.
    """
    with suppress(RuntimeError):
        text = device_source(kernel, "webgpu")
        if "array<vec3" not in text:
            return text

    @tvm.ir.instrument.pass_instrument
    class KeepScalars:
        def should_run(self, module: Module, info: Node) -> bool:
            return "PointerValueTypeRewrite" not in info.name

    with tvm.transform.PassContext(instruments=[KeepScalars()]):
        return device_source(kernel, "webgpu")


def _unsupported_before_lowering(module: Module) -> Iterator[str]:
    """Yield unsupported buffer types and scopes, which lowering would hide or rename."""
    funcs = list(module.functions.values())
    buffers = [store.buffer for store in stores_in(funcs)]
    buffers += [load.source for load in loads(funcs)]
    buffers += [allocation.buffer for allocation in find(funcs, tirx.AllocBuffer)]
    buffers += [buffer for block in find(funcs, s_tir.SBlock) for buffer in block.alloc_buffers]
    for buffer in buffers:
        dtype = scalar_type(buffer.dtype)
        scope = buffer.scope()
        for start, construct in _SCOPES.items():
            if scope.startswith(start):
                yield f'{construct} ({buffer.name} is in the scope "{scope}")'
        if dtype not in _TYPES and (dtype, scope) != ("bool", "local"):
            yield f"the type {dtype} (of {buffer.name})"


def _unsupported_after_lowering(kernels: Node) -> Iterator[str]:
    """Yield the unsupported casts, constants and calls in lowered kernels."""
    bodies = [kernel.body for kernel in kernels]
    for cast in find(bodies, tirx.Cast):
        dtype = scalar_type(cast.ty.dtype)
        if dtype not in _TYPES + _ONLY_IN_EXPRESSIONS:
            yield f"the type {dtype}"
        if scalar_type(cast.value.ty.dtype).endswith("int64") and loads(cast.value):
            yield "arithmetic on 64-bit integers"
    for number in find(bodies, tirx.FloatImm):
        if not math.isfinite(number.value):
            yield f"the constant {number.value}"
    for name in map(op_name, calls_in(bodies)):
        if name.startswith("tvm_warp_"):
            yield f"a warp shuffle (T.{name})"
        elif re.search("atomic|extern|ptx|cuda|thread_return", name):
            yield f"a call to T.{name}"


def _describe_refusal(message: str) -> str:
    """Describe the construct that an error from TVM's generator is about."""
    if call := re.search(r'name="tirx\.([\w.]+)"', message):
        return f"the function T.{call[1]}"
    return f'this program (TVM says "{message.strip().splitlines()[0].rpartition(" : ")[2]}")'


def _without_block_z(body: Node) -> Node:
    """Fold blockIdx.z into blockIdx.x, because TVM uses z for grids that are too wide."""
    launches = {t[1]: t for attr in find(body, tirx.AttrStmt) if (t := thread_of(attr))}
    if "blockIdx.z" not in launches:
        return body
    z, _, depth = launches["blockIdx.z"]
    x, _, width = launches.get("blockIdx.x", (None, "", tirx.const(1, z.ty.dtype)))
    block = tirx.Var("block", z.ty.dtype)
    width = width.astype(z.ty.dtype)

    def unbind(attr: Node) -> Node:
        thread = thread_of(attr)
        return attr.body if thread and thread[1] in ("blockIdx.x", "blockIdx.z") else attr

    values = {key(z): tirx.truncdiv(block, width)}
    if x is not None:
        values[key(x)] = tirx.truncmod(block, width).astype(x.ty.dtype)
    body = substitute(tvm_ffi.structural_map(body, (tirx.AttrStmt, unbind)), values)
    axis = tirx.IterVar(None, block, tirx.IterVar.ThreadIndex, "blockIdx.x")
    return tirx.AttrStmt(axis, "thread_extent", depth * width, body)


def _signed_power(call: Node) -> Node:
    """Rewrite `pow` so that it works for any base. WGSL defines it only for a positive one."""
    if op_name(call) != "pow":
        return call
    base, power = call.args
    zero = base * 0
    size = tirx.Select(tirx.EQ(power, zero), zero + 1, tirx.pow(tirx.abs(base), power))
    is_odd = tirx.EQ(power - 2 * tirx.floor(power * 0.5), zero + 1)
    return tirx.Select(tirx.LT(base, zero), tirx.Select(is_odd, -size, size), size)


def _reads_what_it_writes(kernel: Node) -> bool:
    """Return whether a kernel both reads and writes some global buffer."""
    written = {key(store.buffer) for store in stores_in(kernel.body)}
    read = (load.source for load in loads(kernel.body))
    return any(buffer.scope() == "global" and key(buffer) in written for buffer in read)


def _with_bytes_in_words(module: Module) -> Module:
    """Rewrite `main` to read 8-bit inputs from 32-bit words, since WGSL has no 8-bit types.

    This applies to an input that is never written, and whose every load is cast at once.
    """
    func = module["main"]
    cast = {key(each.value) for each in find(func.body, tirx.Cast)}
    excluded = written_buffers(func) | {
        key(x.source) for x in loads(func.body) if key(x) not in cast
    }
    words = {
        key(param): tirx.decl_buffer([(math.prod(param.shape) + 3) // 4], "int32", param.name)
        for param in func.params
        if tirx.is_buffer_var(param) and str(param.dtype) in ("int8", "uint8")
        if key(param) not in excluded and all(map(constant, param.shape))
    }
    if not words:
        return module

    def from_word(cast: Node) -> Node:
        load = cast.value
        if not isinstance(load, tvm.ir.TensorLoad) or key(load.source) not in words:
            return cast
        at = tirx.const(0, "int32")
        for index, size in zip(load.indices, load.source.shape, strict=True):
            at = at * int(size) + index.astype("int32")
        byte = words[key(load.source)][at // 4] >> at % 4 * 8 & 255
        signed = byte - (byte & 128) * 2 if str(load.source.dtype) == "int8" else byte
        return signed.astype(str(cast.ty.dtype))

    def all_words(region: Node) -> Node:
        buffer = words.get(key(region.source))
        return region if buffer is None else buffer[0 : buffer.shape[0]]

    rules = [(tirx.Cast, from_word), (tvm.ir.TensorRegion, all_words)]
    params = [words.get(key(param), param) for param in func.params]
    body = tvm_ffi.structural_map(func.body, rules)
    return with_main(module, tirx.PrimFunc(params, body, func.ret_type, func.attrs))
