"""The memory that a lowered program's kernels declare, and what they misplace."""

import math
import re

import tvm
from tvm import tirx

from mlckit.ir import nodes
from mlckit.ir.nodes import Node, constant, find, key, op_name
from mlckit.ir.program import Module
from mlckit.records import kernels as k


def footprints(lowered: Module) -> dict[str, k.Footprint]:
    def sizes(func: Node, scope: str) -> tuple[tuple[str, int], ...]:
        buffers = [allocation.buffer for allocation in find(func.body, tirx.AllocBuffer)]
        chosen = (buffer for buffer in buffers if re.fullmatch(scope, buffer.scope()))
        return tuple((str(b.name), size_of(b) * max(1, b.dtype.bits // 8)) for b in chosen)

    kernels = ((str(v.name_hint), f) for v, f in lowered.functions_items() if v.name_hint != "main")
    scopes = ("shared", "shared.dyn", "local.*", "global.*")
    return {name: k.Footprint(name, *(sizes(f, scope) for scope in scopes)) for name, f in kernels}


def stranded_buffers(lowered: Module) -> list[tuple[str, str]]:
    """Shared and local buffers that the host allocates and hands to a kernel: name and scope."""
    body = lowered["main"].body
    launches = [call for call in find(body, tvm.ir.Call) if op_name(call) == "call_ffi_kernel"]
    passed = nodes.variables(launches)
    buffers = [stmt.buffer for stmt in find(body, tirx.AllocBuffer, tirx.DeclBuffer)]
    return [(str(b.name), b.scope()) for b in buffers if b.scope() != "global" and key(b) in passed]


def overwide_vectors(lowered: Module) -> list[str]:
    """Find 32-bit values spread over more than 4 lanes, for which TVM's CUDA does not compile."""
    spread = find(list(lowered.functions.values()), tirx.Broadcast)
    dtypes = (vector.ty.dtype for vector in spread)
    return sorted({str(dtype) for dtype in dtypes if dtype.bits == 32 and dtype.lanes > 4})


def size_of(buffer: Node) -> int:
    return int(math.prod(constant(size) or 0 for size in buffer.shape) * buffer.dtype.lanes)
