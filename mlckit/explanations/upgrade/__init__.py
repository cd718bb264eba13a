"""Rewrites code for older TVM releases into today's spelling.

This module holds the table of the names that TVM has changed or removed. `forms.py` and
`kernels.py` hold the rules for what changes more than a name, each with a row of its own. Both the
rewrite (`walker.upgrade`) and the hints in error messages come from those rows.
"""

from dataclasses import dataclass
from typing import Literal

Kind = Literal[
    "path",  # a dotted name, under whatever alias
    "member",  # an attribute of one of TVM's objects
    "keyword",  # an argument's name
    "key",  # a string that names an attribute
    "form",  # a change of shape, made by the rule of that `name`
    "gone",  # `new` is advice
]


_MOVED_TO_S_TIR = (
    "Schedule ScheduleError ScheduleState TensorIntrin schedule tensor_intrin Trace StmtSRef "
    "MatchBufferRegion"
)
_MOVED_PASSES = (
    "DefaultGPUSchedule LowerInitBlock ConvertBlocksToOpaque LowerOpaqueBlock LowerMatchBuffer "
    "CompactBufferAllocation PlanAndUpdateBufferAllocationLocation LoopPartition ThreadSync "
    "InjectVirtualThread InjectDoubleBuffer InjectSoftwarePipeline LowerCrossThreadReduction "
    "UnifyThreadBinding HoistIfThenElse MergeSharedMemoryAllocations LowerThreadAllreduce"
)
_MOVED_ANALYSES = "verify_gpu_code estimate_tir_flops calculate_allocated_bytes"
_MOVED_TO_SUPPORT = "utils clang cc nvcc tar ndk emcc xcode rocm popen_pool"
_FLAGS = (
    "noalias is_scheduled is_entry_func is_global_func is_host_func disable_vectorize "
    "disable_assert disable_storage_rewrite disable_cse_tir merge_static_smem use_async_copy"
)
_KEYS = f"{_FLAGS} script_parsing_detect_access manifest_shared_memory_local_stage UnrollLoop"
FLAGS = {f"tirx.{name}" for name in _FLAGS.split()}  # keys whose value is a plain bool or int


# A path may be renamed more than once: tvm.tir.Schedule, tvm.tirx.Schedule, tvm.s_tir.Schedule.
_RENAMED_PATHS = {
    "tvm.script.tir": "tvm.script.tirx",
    "tvm.script.tirx.block": "tvm.script.tirx.sblock",
    "tvm.script.tirx.block_attr": "tvm.script.tirx.sblock_attr",
    "tvm.tir": "tvm.tirx",
    "tvm.tirx.transform.Simplify": "tvm.tirx.transform.StmtSimplify",
    "tvm.tirx.SizeVar": "tvm.tirx.Var",
    "tvm.tirx.StringImm": "tvm.ir.StringImm",
    "tvm.tirx.Call": "tvm.ir.Call",
    "tvm.te.size_var": "tvm.te.var",
    "tvm.script.ir_builder.tir": "tvm.script.ir_builder.tirx",
    "tvm.tirx.Block": "tvm.s_tir.SBlock",
    "tvm.tirx.BlockRealize": "tvm.s_tir.SBlockRealize",
    "tvm.s_tir.schedule.BlockRV": "tvm.s_tir.schedule.SBlockRV",
    "tvm.nd": "tvm.runtime",
    "tvm.runtime.ndarray": "tvm.runtime",
    "tvm.runtime.array": "tvm.runtime.tensor",
    "tvm.runtime.NDArray": "tvm.runtime.Tensor",
    "tvm.ndarray": "tvm.runtime",
    "tvm.runtime.PackedFunc": "tvm_ffi.Function",
    "tvm.runtime.relax_vm": "tvm.runtime.vm",
    "tvm.gpu": "tvm.cuda",
    "tvm.runtime.gpu": "tvm.runtime.cuda",
    "tvm.cl": "tvm.opencl",
    "tvm.runtime.context": "tvm.runtime.device",
    "tvm.runtime.container.ShapeTuple": "tvm.runtime.ShapeTuple",
    "tvm.const": "tvm.runtime.const",
    "tvm.context": "tvm.device",
    "tvm.target.create": "tvm.target.Target",
    "tvm.register_func": "tvm.register_global_func",
    "tvm._ffi.register_func": "tvm.register_global_func",
    "tvm._ffi.get_global_func": "tvm.get_global_func",
    "tvm.contrib.util": "tvm.support.utils",
    "tvm.topi.util": "tvm.topi.utils",
    "tvm.ir.base.structural_equal": "tvm_ffi.structural_equal",
    "tvm.arith": "tvm.sym",
    "tvm.relax.vm.build": "tvm.compile",
    "tvm.relax.TensorStructInfo": "tvm.relax.TensorType",
    "tvm.relax.TupleStructInfo": "tvm.relax.TupleType",
    "tvm.relax.ShapeStructInfo": "tvm.relax.ShapeType",
    "tvm.relax.ObjectStructInfo": "tvm.relax.ObjectType",
    "tvm.relax.FuncStructInfo": "tvm.relax.FuncType",
    "tvm.relax.StructInfo": "tvm.relax.Type",
    "tvm.relax.Executable": "tvm.relax.VMExecutable",
    "tvm.relax.expr.Call": "tvm.relax.Call",
    "tvm.relax.DynTensorType": "tvm.relax.TensorType",
    "tvm.relax.Constant": "tvm.ir.GenericConst",
    "tvm.relax.op.nn.dense": "tvm.relax.op.linear",
    "tvm.script.relax.nn.dense": "tvm.script.relax.linear",
    "tvm.relax.expr.Constant": "tvm.ir.GenericConst",
    "tvm.relax.backend.contrib.cublas": "tvm.relax.backend.cuda.cublas",
    "tvm.relax.op.dense": "tvm.relax.op.linear",
    "tvm.relax.op.relu": "tvm.relax.op.nn.relu",
}
_RENAMED_MEMBERS = {
    "get_block": "get_sblock",
    "struct_info": "ty",
    "ret_struct_info": "ret_ty",
    "checked_type": "ty",
    "_checked_type_": "ty",
    "shape_": "ty.shape",
    "get_source": "inspect_source",
    "imported_modules": "imports",
    "asnumpy": "numpy",
}
_RENAMED_KEYWORDS = {
    "out_sinfo": "out_ty",
    "sinfo_args": "ty_args",
    "struct_info": "ty",
    "ret_struct_info": "ret_ty",
}


@dataclass(frozen=True)
class Rename:
    """One older spelling, with its replacement or with advice if it has none."""

    kind: Kind
    old: str
    new: str
    name: str = ""
    silent: str = ""  # what TVM does with it, where that is not an error
    symptom: str = ""  # a pattern for TVM's error, where that does not quote the old word


# The row of an edit that only supports another, and is not reported.
SUPPORT = Rename("form", "", "")
PLAIN_FLAG = Rename(
    "form", '"tirx.noalias": T.bool(True)', '"tirx.noalias": True', symptom="ir.IntImm"
)
OTHER_KEYS = Rename(
    "gone", '"tir.*"', 'These now begin with "tirx." or "s_tir.", if TVM still has them.'
)


def _moved(old: str, new: str, names: str) -> list[Rename]:
    """Return a row for each of several names that moved from the prefix `old` to `new`."""
    return [Rename("path", old + name, new + name) for name in names.split()]


def _gone(names: str, advice: str, lesson: str = "") -> list[Rename]:
    """Return a row for each of several removed names that share their advice."""
    if lesson:
        advice += f" See notebooks/{lesson}.ipynb."
    return [Rename("gone", name, advice) for name in names.split()]


TABLE = (
    *(Rename("path", *pair) for pair in _RENAMED_PATHS.items()),
    *(Rename("member", *pair) for pair in _RENAMED_MEMBERS.items()),
    *(Rename("keyword", *pair) for pair in _RENAMED_KEYWORDS.items()),
    *_moved("tvm.tirx.", "tvm.s_tir.", _MOVED_TO_S_TIR),
    *_moved("tvm.tirx.transform.", "tvm.s_tir.transform.", _MOVED_PASSES),
    *_moved("tvm.tirx.analysis.", "tvm.s_tir.analysis.", _MOVED_ANALYSES),
    *_moved("tvm.", "tvm.te.", "placeholder compute reduce_axis var sum"),
    *_moved("tvm.", "tvm.s_tir.", "meta_schedule dlight"),
    *_moved("tvm.contrib.", "tvm.support.", _MOVED_TO_SUPPORT),
    *_moved("tvm.ir.", "tvm_ffi.", "structural_equal structural_hash"),
    *_moved("tvm.relax.", "tvm.relax.op.", "add multiply"),
    *(Rename("key", f"tir.{k}", f"tirx.{k}", silent="TVM ignores it") for k in _KEYS.split()),
    PLAIN_FLAG,
    *_gone(
        "tvm.te.create_schedule tvm.create_schedule tvm.lower tvm.te.Schedule tvm.te.schedule",
        "Make a function with te.create_prim_func, and transform it with tvm.s_tir.Schedule.",
        "02_tensorir",
    ),
    Rename(
        "gone",
        "tvm.te.scan",
        "Write the recurrence as a loop in TVMScript. See notebooks/10_compute_at.ipynb.",
        symptom="ScanOp",
    ),
    *_gone("tvm.te.hybrid tvm.tirx.ir_builder", "Write the function in TVMScript.", "02_tensorir"),
    *_gone("tvm.te.decl_tensor_intrin", "Register a tvm.s_tir.TensorIntrin.", "06b_tensorization"),
    *_gone(
        "tvm.relay tvm.contrib.graph_executor tvm.contrib.graph_runtime tvm.contrib.debugger "
        "tvm.s_tir.meta_schedule.relay_integration "
        "tvm.driver.tvmc tvm.s_tir.meta_schedule.tune_relay tvm.relax.testing.relay_translator",
        "Relax has replaced Relay.",
        "03_end_to_end",
    ),
    *_gone(
        "tvm.autotvm tvm.auto_scheduler", "MetaSchedule has replaced it.", "04_auto_optimization"
    ),
    *_gone(
        "tvm.s_tir.meta_schedule.TuneConfig tvm.s_tir.meta_schedule.EvolutionarySearchConfig "
        "tvm.s_tir.meta_schedule.ReplayTraceConfig",
        "Pass its fields to tune_tir, and get the schedule from tir_integration.compile_tir.",
        "04_auto_optimization",
    ),
    *_gone(
        "task_name=", "Leave it out: tune_tir uses the function's name.", "04_auto_optimization"
    ),
    *_gone(
        "tvm.topi.generic tvm.topi.x86 tvm.topi.cuda tvm.topi.arm_cpu tvm.relay.op.strategy",
        "TOPI keeps its computes, but schedules and the choice of one are now apart from it.",
        "09_operators",
    ),
    *_gone('"relax.nn.dense"', "Match relax.matmul, which linear makes.", "07_graph_optimization"),
    *_gone(
        "tvm.tirx.stmt_functor tvm.tirx.functor tvm.tirx.PyStmtExprVisitor "
        "tvm.tirx.PyStmtExprMutator",
        "Walk with tvm_ffi.structural_walk.",
    ),
    *_gone(
        "tvm.target.cuda tvm.target.rocm tvm.target.arm_cpu tvm.target.mali tvm.target.rasp "
        "tvm.target.intel_graphics tvm.target.hexagon",
        'Write Target({"kind": ..., "option": ...}), or a tag from tvm.target.list_tags().',
    ),
    *_gone("tvm.target.current_target", "Write tvm.target.Target.current()."),
    *_gone("tvm.TVMError tvm.error.TVMError tvm._ffi.base.TVMError", "Catch RuntimeError."),
    *_gone(
        "tvm.ir.PrimExpr tvm.tirx.PrimExpr",
        "Annotate with tvm.ir.Expr, and test with tvm.ir.is_prim_expr.",
    ),
    *_gone(
        "tvm.script.tirx.allocate tvm.script.tirx.realize",
        "Write T.alloc_buffer(shape, dtype, scope=...), which gives the buffer itself.",
    ),
    *_gone("tvm.script.tirx.load tvm.script.tirx.store", "Index the buffer: B[i] = A[i]."),
    *_gone("tvm.script.tirx.preflattened_buffer", "Leave it out."),
    *_gone("tvm.script.relax.match_shape", "Write R.match_cast(x, R.Tensor(shape, dtype))."),
    *_gone("tvm.relax.op.transpose tvm.script.relax.transpose", "Write permute_dims."),
    *_gone("tvm.relax.PrimValue", "Make one with relax.prim_value."),
    *_gone(".buffer_map", "A function's params are now its buffers."),
    *_gone(".astext", "Write .script()."),
    *_gone(".device_id", "Write .index."),
    *_gone(".type_key", "A module's is now .kind."),
    OTHER_KEYS,
)


def rows(kind: Kind) -> dict[str, Rename]:
    """Return the table's rows of one kind, keyed by their old spelling."""
    return {row.old: row for row in TABLE if row.kind == kind}


_PATHS = rows("path")
GONE = rows("gone")


def renamed(path: str) -> tuple[str, list[Rename]]:
    """Return the current name for a dotted path, and the rows that were applied to reach it."""
    used = []
    while row := _longest_prefix(path, _PATHS):
        path = row.new + path.removeprefix(row.old)
        used.append(row)
    return path, used


def removed(path: str) -> Rename | None:
    """Return the row that says a dotted path has been removed from TVM, if any."""
    return _longest_prefix(renamed(path)[0], GONE)


def _longest_prefix(path: str, known: dict[str, Rename]) -> Rename | None:
    """Return the row for the longest prefix of a dotted path that is in `known`, if any."""
    while path and path not in known:
        path = path.rpartition(".")[0]
    return known.get(path)
