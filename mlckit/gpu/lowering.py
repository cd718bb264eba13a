"""Lowers a GPU program with TVM's own passes, and generates its device source code.

Nothing here needs a GPU or a toolkit. Lowering flattens indices and drops source locations, so
this module also has the helpers that save both for the simulator beforehand.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from mlckit.core.compiling import run_pipeline
from mlckit.gpu.instruction_set import INSTRUCTIONS, table_name
from mlckit.ir import program as programs
from mlckit.ir.kernels import is_tirx, pipeline_of, with_body, with_launches
from mlckit.ir.nodes import (
    Node,
    SourcePlace,
    calls_in,
    find,
    key,
    keys,
    loads,
    loops_in,
    op_name,
    place_of,
    scalar_variables,
    walk,
)
from mlckit.ir.printer import Printer
from mlckit.ir.program import Module

INDEX_TEST = "mlckit_index_test"  # a function that only the simulator has
REGION_TEST = "mlckit_region_test"  # likewise; it checks a corner of a tile
TILE_OPERATION = "mlckit.tile_operation"  # the attribute around a lowered tile operation

_QUOTED_STATEMENTS = (
    tirx.BufferStore,
    tirx.Evaluate,
    tirx.Bind,
    tirx.TilePrimitiveCall,
    tirx.IfThenElse,
    tirx.While,
    tirx.For,
)


MAX_THREADS = 1024
MAX_SHARED_BYTES = 48 * 1024
OLDEST_ARCH = "sm_75"  # the oldest architecture that CUDA 13 compiles for
LANGUAGES = ("cuda", "metal", "webgpu", "opencl")


def gpu_target(language: str = "cuda", arch: str = OLDEST_ARCH) -> Node:
    """Return the TVM target for a language in `LANGUAGES`, with the kit's launch limits."""
    config = {"kind": language, "max_num_threads": MAX_THREADS}
    if language == "cuda":
        config |= {
            "arch": arch,
            "max_threads_per_block": MAX_THREADS,
            "max_shared_memory_per_block": MAX_SHARED_BYTES,
        }
    return tvm.target.Target(config, host="llvm")


def arch_for(module: Module, arch: str = OLDEST_ARCH) -> str:
    """Return `arch`, or "sm_80" if that is newer and the module needs its instructions."""
    is_newer = _needs_ampere(with_launches(module)["main"])
    # For an older card TVM turns bfloat16 into float32, which it cannot do for TIRx's instructions.
    is_newer |= is_tirx(module["main"]) and _has_bfloat16(module["main"])
    return max(arch, "sm_80" if is_newer else arch, key=lambda name: int(name[3:]))


def pass_config(module: Module) -> dict[str, bool]:
    """Return the PassContext options that let a software pipeline copy asynchronously."""
    return {"tirx.use_async_copy": _needs_async_copies(module["main"])}


def prepared_for(
    module: Module, language: str, readable: bool = False
) -> tuple[Module, dict[str, bool]]:
    """Return the module and the PassContext options with which to lower it for a language."""
    config = pass_config(module) if language == "cuda" else {}
    if pipeline_of(module) == "tirx" and (readable or language != "cuda"):
        module = _with_portable_barriers(module)
    return module, config


def lower(
    module: Module,
    language: str = "cuda",
    readable: bool = False,
    until: str = "MakePackedAPI",
    reuse_memory: bool = True,
    unroll: bool = True,
) -> Module:
    """Lower a GPU program to a host function `main` and its kernels.

    `readable` and `until` are as in `run_pipeline`. `reuse_memory` lets scratch buffers share their
    storage, and `unroll=False` keeps the loops that are marked for unrolling.
    """
    target = gpu_target(language, arch_for(module))
    pipeline = pipeline_of(module)
    module, config = prepared_for(module, language, readable)
    config["tirx.disable_storage_rewrite"] = not reuse_memory
    skipped = [] if unroll else ["UnrollLoop"]
    return run_pipeline(module, pipeline, target, config, readable, until, skipped)


def lower_to_simulate(module: Module, unroll: bool = True) -> Module:
    """Lower a program without merging its buffers in dynamic shared memory.

    Each buffer then keeps its own name and type in the simulator's findings.
    """
    whole = lower(module, readable=True, until="MergeSharedMemoryAllocations", unroll=unroll)
    static = programs.load(programs.save(whole).replace('"shared.dyn"', '"shared"'))
    return tirx.transform.SplitHostDevice()(static)


def device_source(lowered: Module, language: str = "cuda") -> str:
    """Return the source code of a lowered program's kernels."""
    kernels = tvm.IRModule(kernels_of(lowered))
    passes = tirx.transform
    target = next(iter(kernels.functions.values())).attrs["target"]
    with target:  # it says whether the device has these types
        kernels = passes.BF16StorageLegalize()(passes.FP8StorageLegalize()(kernels))
    kernels = tirx.get_tir_pipeline("s_tir")[2]()(kernels)
    with source_only():
        build = tvm.get_global_func(f"target.build.{language}")
        return str(build(kernels, gpu_target(language)).inspect_source(""))


def kernels_of(lowered: Module) -> dict[str, Node]:
    """Return the kernels of a lowered program by name, without the host function."""
    return {
        str(var.name_hint): func
        for var, func in lowered.functions_items()
        if var.name_hint != "main"
    }


def with_index_tests(module: Module) -> Module:
    """Add a bounds check for each axis to a TIRx kernel, before lowering flattens its indices.

    The check is a call that returns 0 and is added to the last index. Accesses in a vectorized loop
    get none, so that they stay vectors. A tile operation has its first and last elements checked,
    and is wrapped in an attribute so that a finding can quote it.
    """
    func = module["main"]
    accesses = tvm.ir.TensorLoad, tirx.BufferStore
    vectorized = [f for f in find(func.body, tirx.For) if f.kind == tirx.ForKind.VECTORIZED]
    in_vectors = keys(find(vectorized, *accesses))

    def tested(buffer: Node, indices: Node) -> Node:
        if len(indices) < 2:
            return indices
        # The test evaluates the indices again, so they must have no cost and no side effect.
        reads_memory = any(load.source.scope() != "local" for load in loads(indices))
        if reads_memory or find(indices, tvm.ir.Call, tirx.Ramp):
            return indices
        test = tirx.call_pure_extern("int32", INDEX_TEST, *indices, *buffer.shape)
        return [*indices[:-1], indices[-1] + test]

    def checked(old: Node) -> Node:
        if key(old) in in_vectors:
            return old
        if isinstance(old, tvm.ir.TensorLoad):
            return old.source[tuple(tested(old.source, old.indices))]
        indices = tested(old.buffer, old.indices)
        return tirx.BufferStore(old.buffer, old.value, indices, span=old.span)

    def marked(call: Node) -> Node:
        tests = []
        for tile in (arg for arg in call.args if isinstance(arg, tvm.ir.TensorRegion)):
            if tile.source.scope().startswith(("global", "shared")) and len(tile.region) > 1:
                first = [axis.min for axis in tile.region]
                last = [axis.min + axis.extent - 1 for axis in tile.region]
                for corner in (first, last):
                    pointer = tirx.address_of(tile.source[tuple(tested(tile.source, corner))])
                    tests.append(tirx.Evaluate(tirx.call_extern("int32", REGION_TEST, pointer)))
        body = tirx.SeqStmt([*tests, call]) if tests else call
        return tirx.AttrStmt(0, TILE_OPERATION, tirx.const(0), body, span=call.span)

    rules = [(accesses, checked), (tirx.TilePrimitiveCall, marked)]
    return with_body(module, func, tvm_ffi.structural_map(func.body, rules))


def lines_as_written(module: Module) -> dict[SourcePlace, str]:
    """Map the source location of each statement outside a TensorIR block to its text."""
    body = module["main"].body
    show = Printer(scalar_variables(body))
    lines = {}
    for stmt, path in walk(body):
        in_block = any(isinstance(s, s_tir.SBlockRealize) and s.block.iter_vars for s in path)
        if isinstance(stmt, _QUOTED_STATEMENTS) and not in_block and (place := place_of(stmt)):
            with show.scope():  # two kernels may each have a `t`
                lines[place] = show.header(stmt)
    return lines


def loops_as_written(module: Module) -> dict[tuple[str, SourcePlace], SourcePlace]:
    """Map (loop variable, location of a statement in the loop) to the loop's own location.

    Lowering keeps the locations of most statements, but drops those of loops.
    """
    return {
        (str(loop.loop_var.name), place_of(stmt)): place_of(loop)
        for stmt, path in walk(module["main"].body)
        for loop in loops_in(path)
        if stmt.span
    }


def _with_portable_barriers(module: Module) -> Module:
    """Replace CUDA's block barrier in a TIRx kernel by TVM's, which every language supports."""

    def own_barrier(call: Node) -> Node:
        return tirx.op.tvm_storage_sync("shared") if op_name(call) == "cuda.cta_sync" else call

    func = with_launches(module)["main"]
    return with_body(module, func, tvm_ffi.structural_map(func.body, (tvm.ir.Call, own_barrier)))


def _needs_async_copies(func: Node) -> bool:
    """Return whether a function has asynchronous copies, or a software pipeline that adds them."""
    loops = find(func.body, tirx.For)
    if any("software_pipeline_async_stages" in loop.annotations for loop in loops):
        return True
    return any("cp_async" in op_name(call) for call in calls_in(func.body))


def _has_bfloat16(func: Node) -> bool:
    """Return whether any value or buffer in a function has the type bfloat16."""
    values = find(func.body, tvm.ir.TensorLoad, tirx.Cast, tirx.FloatImm)
    dtypes = [value.ty for value in values]
    dtypes += [var.dtype for var in find(func.body, tirx.Var) if tirx.is_buffer_var(var)]
    return any(str(dtype).startswith("bfloat16") for dtype in dtypes)


def _needs_ampere(func: Node) -> bool:
    """Return whether a function uses an instruction that needs compute capability 8.0."""
    for call in calls_in(func.body):
        name = table_name(op_name(call))
        if name in INSTRUCTIONS and INSTRUCTIONS[name].needs_ampere:
            return True
        uses_a_fragment = name.endswith(("_matrix_sync", "_fragment"))
        if uses_a_fragment and call.args[0].ty.element_type.dtype == "bfloat16":
            return True
    return _needs_async_copies(func)


@contextmanager
def source_only() -> Iterator[None]:
    """Make TVM stop after generating source code, even on a machine where it could compile it."""
    name = "TVM_COMPILE_FORCE_FALLBACK"
    already = name in os.environ
    os.environ.setdefault(name, "1")
    try:
        yield
    finally:
        if not already:
            del os.environ[name]
