"""Says what a pass did to a program.

A sentence has two parts. The first is the job of a pass of TVM's, which is true of any program. The
second is what changed here. It is read from the program before and after, and never from the pass's
name, so it is as true of a user's own pass.
"""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice

import tvm
from tvm import s_tir, tirx

from mlckit.core.changes import Change
from mlckit.ir.nodes import Node, calls_in, find, op_name, stores_in
from mlckit.ir.program import Module, function_bodies
from mlckit.ir.records import Buffer, Loop, Nest, Statement, describe
from mlckit.text import listed, plural

# Each completes the sentence "Its job is to ...".
_JOBS = {
    "BindTarget": "record the target that each function is compiled for",
    "CanonicalizeLoop": "make each loop start at 0 and count in steps of 1",
    "LowerCrossThreadReduction": "split a reduction over threads into partial results to combine",
    "LowerInitBlock": "turn each init into an ordinary test for the start of its reduction",
    "PlanAndUpdateBufferAllocationLocation": "allocate each buffer just around all of its uses",
    "ConvertBlocksToOpaque": "replace each block axis by its value in terms of the loops",
    "LiftThreadBinding": "merge the loops that are bound to the same thread axis",
    "UnifyThreadBinding": "give each thread axis one variable for the whole kernel",
    "CompactBufferAllocation": "size each buffer to the region that is used while it exists",
    "LowerMatchBuffer": "replace each view of a region by the buffer that holds it",
    "StmtSimplify": "simplify expressions, using the ranges of the loops",
    "InjectSoftwarePipeline": "overlap the stages of neighbouring iterations",
    "LowerOpaqueBlock": "dissolve the blocks, leaving loops, conditions and allocations",
    "LowerTIRx": "replace TIRx's thread ids and tile operations by plain code on flat buffers",
    "FlattenBuffer": "give each buffer one dimension, as memory has",
    "NarrowDataType": "compute indices in 32 bits where they are sure to fit",
    "LoopPartition": "cut a loop into ranges, so that some need no guard",
    "VectorizeLoop": "turn vectorized loops into operations on vectors, where it can",
    "InjectVirtualThread": "interleave the work of virtual threads within each real one",
    "InjectDoubleBuffer": "give a buffer two halves, so that one fills while the other is read",
    "BF16ComputeLegalize": "do bfloat16 arithmetic in float32, where the target lacks it",
    "BF16StorageLegalize": "store bfloat16 as 16-bit integers, where the target lacks it",
    "RewriteUnsafeSelect": "turn a selection into a branch, if one side could read out of bounds",
    "LowerTIRxOpaque": "turn TIRx's remaining constructs into allocations, loops and attributes",
    "InjectPTXAsyncCopy": "turn marked copies into the GPU's asynchronous ones",
    "StorageRewrite": "move allocations out of loops, and to reuse memory that is free again",
    "HoistIfThenElse": "move tests out of the loops that they do not depend on",
    "UnrollLoop": "write out an unrolled loop's body once for each iteration",
    "RenormalizeSplitPattern": "put index arithmetic into a standard form",
    "RemoveNoOp": "delete statements that have no effect",
    "CommonSubexprElim": "compute a repeated expression once, in a variable",
    "AnnotateEntryFunc": "mark the function that callers enter",
    "ThreadSync": "add a barrier wherever threads may meet in shared memory",
    "InferFragment": "record the shape and layout of each tensor-core fragment",
    "LowerThreadAllreduce": "write the code with which threads combine their partial results",
    "MergeSharedMemoryAllocations": "place shared buffers in one allocation",
    "SplitHostDevice": "move the GPU's code into kernels, which a host function launches",
    "MakePackedAPI": "make the function unpack and check a list of arguments from any language",
    "LowerTVMBuiltin": "expand calls to TVM's runtime, such as launches and large allocations",
    "LowerIntrin": "pick the target's own form of operations such as division and multiply-add",
}
# What is worth counting among calls, by a pattern in the callee's name.
_CALLS = {
    "storage_sync": "barrier",
    "warp_shuffle|shfl": "shuffle",
    "thread_allreduce": "cross-thread reduction",
    "llvm_pure_intrin": "LLVM intrinsic",
}
_ACCESS = re.compile(r"(\w+)\[[^][]*\]")
_MAX_FACTS = 3
_MAX_EXAMPLE = 80  # characters


def describe_pass(name: str, change: Change, before: Module, after: Module) -> str:
    """Return the job of the pass of this name, if it is known, and what it changed here."""
    if before.script() == after.script():
        facts = ["changes nothing"]
    else:
        facts = list(islice(_facts(change, before, after), _MAX_FACTS))
    first, *others = facts or ["changes only details, which the TVMScript diff shows"]
    sentences = [f"Its job is to {_JOBS[name]}."] if name in _JOBS else []
    sentences.append(f"Here it {first}.")
    if others:
        sentences.append(f"It also {', and '.join(others)}.")
    return " ".join(sentences)


def _facts(change: Change, before: Module, after: Module) -> Iterator[str]:
    """Yield what changed, as phrases that follow "it", with the most telling first."""
    old = {row.id: row for row in change.before.rows}
    kept = [(old[row.id], row) for row in change.after.rows if row.id in old]
    for was, now in kept:
        if isinstance(was, Buffer) and isinstance(now, Buffer):
            types = [describe(buffer.dtype, buffer.shape) for buffer in (was, now)]
            if types[0] != types[1]:
                yield f"turns {now.name} from {types[0]} into {types[1]}"
            elif change.marks.get(now.id) == "moved":
                yield f"allocates {now.name} {_place(change.after, now)}"

    counts = _census(after)
    counts.subtract(_census(before))
    for noun, more in counts.items():
        if more:
            yield f"{'adds' if more > 0 else 'removes'} {plural(abs(more), noun)}"

    for kind, noun in (Buffer, "buffer"), (Loop, "loop"):
        was_named, is_named = (_names(nest, kind) for nest in (change.before, change.after))
        for verb, names in ("removes", was_named - is_named), ("adds", is_named - was_named):
            if names.total() > 3 or names.total() > len(names):
                yield f"{verb} {plural(names.total(), noun)}"
            elif names:
                yield f"{verb} the {noun}{'s' if len(names) > 1 else ''} {listed(names)}"

    rewritten = []
    for was, now in kept:
        if isinstance(was, Statement) and isinstance(now, Statement) and was.text != now.text:
            if heading := re.fullmatch(r"def (.*):  # (.*)", now.text):
                yield f'labels {heading[1]} "{heading[2]}"'
            else:
                rewritten.append((was.text, now.text))
    if rewritten:
        yield f"rewrites {plural(len(rewritten), 'line')}{_example(rewritten)}"


def _census(module: Module) -> Counter[str]:
    """Count the constructs that passes add and remove, by their names in a sentence."""
    bodies = function_bodies(module)
    blocks = [block for block in find(bodies, s_tir.SBlock) if block.name_hint != "root"]
    stores = stores_in(bodies)
    vector_stores = sum("x" in str(store.value.ty.dtype) for store in stores)  # as in float32x8
    calls = [_callee(call) for call in calls_in(bodies)]
    return Counter(
        {
            "function": len(bodies),
            "assertion": len(find(bodies, tirx.AssertStmt)),
            "init": sum(block.init is not None for block in blocks),
            "block axis": sum(len(block.iter_vars) for block in blocks),
            "block": len(blocks),
            **{noun: len(re.findall(pattern, " ".join(calls))) for pattern, noun in _CALLS.items()},
            "vector store": vector_stores,
            "condition": len(find(bodies, tirx.IfThenElse)),
            "variable": len(find(bodies, tirx.Bind)),
            "scalar store": len(stores) - vector_stores,
            "view": len(find(bodies, tirx.DeclBuffer)),
        }
    )


def _callee(call: Node) -> str:
    """Return the name of what a call calls. That of an outside function is its first argument."""
    is_named = call.args and isinstance(call.args[0], tvm.ir.StringImm) and "call_" in op_name(call)
    return str(call.args[0].value) if is_named else op_name(call)


def _names(nest: Nest, kind: type[Buffer | Loop]) -> Counter[str]:
    return Counter(row.name for row in nest.rows if isinstance(row, kind))


def _place(nest: Nest, buffer: Buffer) -> str:
    loops = nest.loops_around(buffer)
    return f"directly inside loop {loops[-1].name}" if loops else "outside all the loops"


def _example(rewritten: list[tuple[str, str]]) -> str:
    """Return the words for one short access or line that was rewritten, or "" if there is none."""
    candidates = []
    for was, now in rewritten:
        old, new = (list(_ACCESS.finditer(text)) for text in (was, now))
        if [access[1] for access in old] == [access[1] for access in new]:
            candidates += [(first[0], second[0]) for first, second in zip(old, new, strict=True)]
    for was, now in (*candidates, *rewritten):
        if was != now and len(was + now) <= _MAX_EXAMPLE:
            return f", where {was.rstrip(':')} becomes {now.rstrip(':')}"
    return ""
