"""Reads GPU kernels that are written by hand, as far as the core needs to.

A TIRx kernel can write memory through an instruction's pointer, and it names its threads in its own
way. The core must know both to tell inputs from outputs and to measure a program. Everything else
about kernels is in `gpu/`.
"""

import re
from functools import lru_cache

import tvm
import tvm_ffi
from tvm import tirx

from mlckit.ir.findings import Finding, KernelError
from mlckit.ir.nodes import (
    Node,
    calls_in,
    constant,
    find,
    key,
    op_name,
    place_of,
    pointer_variables,
    scalar_variables,
    thread_of,
    tile_operations,
    walk,
)
from mlckit.ir.printer import Printer, ptx_parts
from mlckit.ir.program import Module, with_main

ATOMICS = frozenset(["cuda.atomic_add", "cuda.atomic_cas"])


# The position of the pointer through which an instruction writes. For these copies it is 0.
_ASYNC_COPIES = ("ptx.cp_async_ca", "ptx.cp_async_cg")
_WRITTEN_POINTERS = {
    **dict.fromkeys([*ATOMICS, "ptx.st", "ptx.st_vec", "s_tir.cp_async_raw"], 0),
    "cuda.cta_reduce": 3,
    "tvm_store_matrix_sync": 5,
}


_ARCH = "sm_80"
_LATER_ARCHS = {"sm_90a": "Hopper", "sm_100a": "Blackwell"}
_MAX_REASONS = 4
_MAX_WIDTH = 200
_REFUSED_VARIANT = re.compile(r"(?m)^\| (\S+) \(prio=-?\d+\) *\| (.*?)[ |]*$")
_PREFIXES = re.compile(r"(rejected: \S+|declined|exception) — |predicate exception: |\w+Error: ")
_FAILED_CHECK = re.compile(r"Check failed: .*?( is false: | : )")
_ADVICE = "Meet the conditions of one of those, or write the operation as a loop over elements."


def written_through_pointers(root: Node) -> list[Node]:
    """Return the buffers that instructions and tile operations write under `root`."""
    buffers = [region.source for call in tile_operations(root) for region in call.dsts]
    named = pointer_variables(root)
    for call in calls_in(root):
        name = op_name(call)
        position = 0 if name.startswith(_ASYNC_COPIES) else _WRITTEN_POINTERS.get(name)
        if position is not None and position < len(call.args):
            buffers += _pointed_at(call.args[position], named)
        buffers += [register.source for register in ptx_results(call)]
    return buffers


def _pointed_at(pointer: Node, named: dict[int, Node]) -> list[Node]:
    """Return the buffer that a pointer expression points into, in a list, or else []."""
    if isinstance(pointer, tvm.ir.TensorLoad):
        pointer = pointer.source
    if key(pointer) in named:
        return _pointed_at(named[key(pointer)], named)
    if isinstance(pointer, tirx.Add):
        return _pointed_at(pointer.a, named)
    if isinstance(pointer, tvm.ir.Call) and pointer.args:
        position = 1 if op_name(pointer) in ("tvm_access_ptr", "cuda.func_call") else 0
        return _pointed_at(pointer.args[position], named)
    return [pointer] if tirx.is_buffer_var(pointer) else []


def ptx_results(call: Node) -> list[Node]:
    """Return the elements that a PTX load or matrix product writes. They are its first operands."""
    name = op_name(call)
    if name not in ("ptx.ld", "ptx.ld_vec", "ptx.ldmatrix", "ptx.mma"):
        return []
    operands, words, _ = ptx_parts(call)
    counts = {"v2": 2, "v4": 4, "x2": 2, "x4": 4}
    count = 4 if name == "ptx.mma" else max(counts.get(word, 1) for word in words)
    return [result for result in operands[:count] if isinstance(result, tvm.ir.TensorLoad)]


def terms_summed(call: Node) -> int:
    """Return how many values one reduction or matrix instruction adds into each result."""
    name = op_name(call)
    if name in ("cuda.warp_reduce", "cuda.cta_reduce"):
        return (constant(call.args[2]) or 1) * (32 if name == "cuda.cta_reduce" else 1)
    return 16 if name in ("tvm_mma_sync", "ptx.mma") else 0


def is_tirx(func: Node) -> bool:
    """Return whether a function is a TIRx kernel, which enters the device or uses a thread id."""
    found = find(func.body, tirx.ScopeIdDefStmt, tirx.AttrStmt)
    return any(getattr(s, "attr_key", "tirx.device_entry") == "tirx.device_entry" for s in found)


def missing_call(func: Node) -> str:
    """Return the call that a TIRx function lacks and needs for a launch, or ""."""
    if not (entries := _device_entries(func.body)):
        return "T.device_entry()"
    for entry in entries:
        indices = " ".join(str(s.script()) for s in find(entry, tirx.ScopeIdDefStmt))
        is_bound = any(thread_of(stmt) for stmt, _ in walk(entry))
        if not (is_bound or re.search("thread_id|lane_id", indices)):
            return "T.thread_id([n])"
    return ""


def has_nested_kernel(func: Node) -> bool:
    """Return whether one `T.device_entry()` is inside another."""
    return any(len(_device_entries(entry)) > 1 for entry in _device_entries(func.body))


def _device_entries(root: Node) -> list[Node]:
    return [s for s in find(root, tirx.AttrStmt) if s.attr_key == "tirx.device_entry"]


@lru_cache(maxsize=64)
def with_launches(module: Module) -> Module:
    """Rewrite a TIRx kernel to use `T.launch_thread`. Any other module is returned as it is.

    Raises KernelError if TVM cannot lower it.
    """
    written = module["main"]
    if not is_tirx(written) or missing_call(written) or has_nested_kernel(written):
        return module
    launched = lower_tirx(module)

    def plain_warp_id(stmt: Node) -> Node:
        """Drop the shuffle of the warp's number, which is only a hint to the compiler."""
        is_hint = stmt.var.name == "warp_id_in_cta" and isinstance(stmt.value, tvm.ir.Call)
        return tirx.Bind(stmt.var, stmt.value.args[1]) if is_hint else stmt

    func = launched["main"].without_attr("target")
    return with_body(module, func, tvm_ffi.structural_map(func.body, (tirx.Bind, plain_warp_id)))


def with_body(module: Module, func: Node, body: Node) -> Module:
    """Return a copy of the module whose `main` is `func` with another body."""
    return with_main(module, func.with_body(body))


def lower_tirx(module: Module) -> Module:
    """Run LowerTIRx, which picks an implementation for each tile operation.

    Raises KernelError, with TVM's reasons, if that fails.
    """
    result = _try_to_lower(module)
    if isinstance(result, Exception):
        raise KernelError([_refusal(module, result)])
    return result


def _try_to_lower(module: Module, arch: str = _ARCH) -> Module | Exception:
    """Run LowerTIRx for an architecture, and return the module or the exception."""
    target = tvm.target.Target({"kind": "cuda", "arch": arch}, host="llvm")
    try:
        return tirx.transform.LowerTIRx()(tirx.transform.BindTarget(target)(module))
    except Exception as error:  # TVM raises every kind of exception
        return error


def _refusal(module: Module, error: Exception) -> Finding:
    """Make the finding for a failed lowering.

    It blames the first tile operation that fails alone.
    """
    calls = find(module["main"].body, tirx.TilePrimitiveCall)
    if calls and not isinstance(_try_to_lower(_with_one_operation(module, None)), Exception):
        for call in calls:
            alone = _with_one_operation(module, call)
            if isinstance(its_error := _try_to_lower(alone), Exception):
                return _refused_operation(alone, call, its_error)
    return Finding("error", "TVM cannot lower this kernel.", short_reason(error))


def _with_one_operation(module: Module, kept: Node) -> Module:
    """Return the module without any tile operation other than `kept`."""

    def replace(call: Node) -> Node:
        return call if call.same_as(kept) else tirx.Evaluate(0)

    func = module["main"]
    body = tvm_ffi.structural_map(func.body, (tirx.TilePrimitiveCall, replace))
    return with_body(module, func, body)


def _refused_operation(module: Module, call: Node, error: Exception) -> Finding:
    """Make the finding for a tile operation that TVM cannot lower."""
    statement = Printer(scalar_variables(module["main"].body)).header(call)
    name = statement.partition("(")[0]
    place = place_of(call)
    where = f"In line {place[-1][0]}:  {statement}" if place else f"In:  {statement}"
    for arch, generation in _LATER_ARCHS.items():
        if not isinstance(_try_to_lower(module, arch), Exception):
            cause = f"This {name} needs a {generation} GPU, whose instructions the kit cannot run."
            return Finding("unsupported", cause, where)
    cause = f"TVM cannot lower this {name}."
    if variants := _REFUSED_VARIANT.findall(str(error)):
        reasons: dict[str, str] = {}  # several variants may give one reason, each in its own name
        for variant, why in variants:
            line = f'Its variant "{variant}": {short_reason(why)}'
            reasons.setdefault(why.replace(variant, ""), line)
        lines = list(reasons.values())
        return Finding("error", cause, "\n".join([where, *lines[:_MAX_REASONS]]), _ADVICE)
    # With no variant to try, the reason follows an empty table.
    reason = short_reason(str(error).strip().rpartition("\n")[2])
    advice = "Write the operation as a loop over elements."
    return Finding("error", cause, f"{where}\nTVM says: {reason}", advice)


def short_reason(reason: str | Exception) -> str:
    """Return the first line of one of TVM's errors, without its C++ prefixes."""
    line = _FAILED_CHECK.sub("", str(reason).strip().partition("\n")[0])
    return _PREFIXES.sub("", line)[:_MAX_WIDTH]


def pipeline_of(module: Module) -> str:
    """Return the name of TVM's pipeline for a module. Only the one for `s_tir` adds barriers."""
    return "tirx" if is_tirx(module["main"]) else "s_tir"
