"""Rules for a program that does not compile.

TVM's message gives the kind of error, and the loop nest gives the loops and blocks to name.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import starmap

import tvm

from mlckit.explanations import Mistake, Phase, Rule, rule, rules_in
from mlckit.explanations.primitives import reduction_loops
from mlckit.explanations.site import Explanation, frames, is_library_frame
from mlckit.ir.nest import read_nest
from mlckit.ir.program import as_module, function_names
from mlckit.ir.records import Axis, Block, Loop, Nest, Statement
from mlckit.text import listed

_FLOAT_FUNCTIONS = r"r?sqrt|exp\d*|log\d*|tanh|sigmoid|erf"


# Each row has TVM's message, the kinds of an outer and an inner loop, the cause and the advice.
_NESTED_LOOPS = (
    (
        "Nested parallel loop",
        ("parallel", "parallel"),
        "Loop {inner.name} is parallel inside the parallel loop {outer.name}, and TVM cannot nest "
        "them.",
        "Make only {outer.name} parallel, or fuse neighbouring loops and make the fused loop "
        "parallel.",
    ),
    (
        "VectorizeLoop before",
        ("vectorized", "vectorized"),
        "Loop {inner.name} is vectorized inside the vectorized loop {outer.name}, but a vector has "
        "one dimension.",
        "Vectorize only the inner loop, {inner.name}.",
    ),
    (
        "thread_scope_ == op",
        ("parallel", "thread"),
        "Loop {outer.name} is parallel, which is for a CPU's cores, but loop {inner.name} inside "
        "it is bound to {inner.thread}.",
        "Bind {outer.name} to blockIdx in place of making it parallel.",
    ),
)


@dataclass
class FailedBuild:
    """The subject of these rules: one function of the module that TVM could not compile."""

    phase = Phase.COMPILE
    message: str
    nest: Nest

    @property
    def statements(self) -> str:
        return "\n".join(row.text for row in self.nest.rows if isinstance(row, Statement))

    def explain(self, mistake: Mistake) -> Explanation:
        return Explanation((mistake.cause, mistake.advice), self.nest)

    def cross_thread_sums(self) -> Iterator[tuple[Block, list[Loop], str]]:
        """Yield each block that reduces across threads, its reduction loops, and a description."""
        for block in self.nest.blocks:
            reducing = reduction_loops(self.nest, block)
            if bound := listed(loop.name for loop in reducing if loop.thread):
                yield (
                    block,
                    reducing,
                    f'Block "{block.name}" sums across threads, through loop {bound}',
                )


def failed_builds(error: Exception) -> Iterator[FailedBuild]:
    """Yield a subject for each function of the first module found in the traceback's frames."""
    if not any(re.search(each.pattern, str(error)) for each in RULES):
        return  # reading a large module's nests is slow
    for frame in filter(is_library_frame, frames(error)):
        for value in frame.f_locals.values():
            if isinstance(value, tvm.IRModule | tvm.tirx.PrimFunc):
                module = as_module(value)
                for name in function_names(module):
                    yield FailedBuild(str(error), read_nest(module, name))
                return


def _nesting_rule(pattern: str, kinds: tuple[str, str], *templates: str) -> Rule:
    """Return the rule for a loop of one kind that cannot be inside a loop of another."""

    def find(build: FailedBuild) -> Mistake | None:
        for inner in build.nest.loops.values():
            for outer in build.nest.loops_around(inner):
                if (outer.kind, inner.kind) == kinds:
                    cause, advice = (text.format(outer=outer, inner=inner) for text in templates)
                    return Mistake(cause, advice)
        return None

    return Rule(Phase.COMPILE, pattern, find)


@rule(Phase.COMPILE, "Cross-thread reduction requires all the reduction-related")
def reduction_not_innermost(build: FailedBuild) -> Mistake | None:
    for block, reducing, opening in build.cross_thread_sums():
        around = build.nest.loops_around(block)
        inside = around[around.index(reducing[0]) :]
        if below := [loop.name for loop in inside if loop not in reducing]:
            order = ", ".join(below + [loop.name for loop in reducing])
            return Mistake(
                f"{opening}, so its reduction loops must be innermost. But {listed(below)} is "
                "inside them.",
                f"Reorder the loops to {order} before you bind, or bind a spatial loop instead.",
            )
    return None


@rule(Phase.COMPILE, "isn't the last block under")
def consumer_inside_reduction(build: FailedBuild) -> Mistake | None:
    blocks = build.nest.blocks
    for block, (top, *_), opening in build.cross_thread_sums():
        for later in blocks[blocks.index(block) + 1 :]:
            if top.id in later.around:
                return Mistake(
                    f"{opening}. The sum is not ready inside loop {top.name}, where block "
                    f'"{later.name}" is.',
                    f'Compute "{later.name}" at a spatial loop above {top.name}.',
                )
    return None


@rule(Phase.COMPILE, "[Cc]ross-thread reduction.*init")
def reduction_without_init(build: FailedBuild) -> Mistake | None:
    for block, _, opening in build.cross_thread_sums():
        if not block.has_init:
            return Mistake(
                f"{opening}, which needs the block's own T.init. It has none.",
                "Give it a T.init, and do not call decompose_reduction on it.",
            )
    return None


@rule(Phase.COMPILE, "load_remap_|alloc_remap_")
def duplicated_reduction(build: FailedBuild) -> Mistake | None:
    """Explain a cross-thread reduction inside a loop whose body TVM makes copies of."""
    for block, _, opening in build.cross_thread_sums():
        for loop in build.nest.loops_around(block):
            if loop.kind in ("unrolled", "vectorized") or "vthread" in (loop.thread or ""):
                how = f"bound to {loop.thread}" if loop.thread else loop.kind
                return Mistake(
                    f"{opening}. TVM cannot do that inside loop {loop.name}, which is {how}.",
                    f"Leave {loop.name} a plain loop, or bind it to blockIdx.",
                )
    return None


@rule(Phase.COMPILE, r"Cannot treat type `ir\.Var`")
def returned_buffer(build: FailedBuild) -> Mistake | None:
    for buffer in build.nest.buffers:
        if re.search(rf"(?m)^(return |T\.ret\(){buffer.name}\b", build.statements):
            return Mistake(
                f"A TensorIR function cannot return the buffer {buffer.name}.",
                "Delete the `return`. The caller passes the output in, and the function fills it.",
            )
    return None


@rule(Phase.COMPILE, "possible type mismatch: llvm|unknown intrinsic")
def float_function_of_integer(build: FailedBuild) -> Mistake | None:
    integers = {row.name for row in build.nest.rows if isinstance(row, Loop | Axis)}
    plain = re.sub(r"T\.int\d+\((\d+)\)", r"\1", build.statements)
    for name, given in re.findall(rf"T\.({_FLOAT_FUNCTIONS})\(([\w +*/%-]+)\)", plain):
        if all(word.isdigit() or word in integers for word in re.findall(r"\w+", given)):
            return Mistake(
                f"{name} takes a float, but in {name}({given}) it is given an integer.",
                'Convert it: `float(n)` for a size, or `i.astype("float32")` for an index.',
            )
    return None


RULES = [*starmap(_nesting_rule, _NESTED_LOOPS), *rules_in(globals())]
