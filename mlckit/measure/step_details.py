"""Computes the stepper's optional tabs: evaluation order, plain Python, generated code and a chart.

Each tab costs a compilation or a run for every step, so `mk.steps` asks for them only with `show=`.
"""

import keyword
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import tvm
from tvm import s_tir, tirx

from mlckit.core.backend import resolve
from mlckit.core.compiling import lower_for_cpu
from mlckit.core.kernel import build
from mlckit.core.steps import Details, Step, Steps
from mlckit.explanations.errors import describe_error
from mlckit.gpu.lowering import lower
from mlckit.ir import nodes
from mlckit.ir.cost import read_cost
from mlckit.ir.findings import Unsupported
from mlckit.ir.nest import LOOP_KINDS
from mlckit.ir.nodes import Node, children, constant, launches_as_loops, op_name, thread_of
from mlckit.ir.printer import Printer
from mlckit.ir.program import Module, isolate, script_of
from mlckit.measure.accesses import accesses, order_pictures
from mlckit.measure.bench import Timings, bench
from mlckit.measure.charts import as_image, line_chart
from mlckit.measure.machine import natural_target

TOPICS = ("order", "python", "code", "chart")
_MAX_LINES = 200
_FAILURES = (RuntimeError, ValueError, Unsupported)
_NOISE = re.compile(
    r"^\s*(#dbg|call void @llvm\.dbg|\.loc|\.file|\.cfi|\.p2align|\.Ltmp|#DEBUG|;)|^\s*$"
)


_FORMS = {
    "rsqrt": "(1 / np.sqrt({}))",
    "sigmoid": "(1 / (1 + np.exp(-({}))))",
    "erf": "math.erf({})",
    "likely": "({})",
    "if_then_else": "({1} if {0} else {2})",
    "break_loop": "break",
    "continue_loop": "continue",
}
_NODE_FORMS = {
    tirx.Select: _FORMS["if_then_else"],
    tirx.Min: "min({}, {})",
    tirx.Max: "max({}, {})",
    tirx.Mod: "np.fmod({}, {})",
}
_PLAIN_STATEMENTS = (tirx.BufferStore, tirx.Bind, tirx.IfThenElse, tirx.While, tirx.Evaluate)


def with_details(steps: Steps, show: str | Iterable[str]) -> Steps:
    """Return the steps with the requested topics computed before and after each step."""
    if isinstance(show, str):
        show = TOPICS if show == "all" else [show]
    topics = set(show)
    if unknown := topics - {*TOPICS}:
        raise ValueError(f'show= takes "all" or some of {TOPICS}, not {min(unknown)!r}.')
    latest: dict[str, Details] = {}
    detailed = []
    for step in steps:
        before = latest.get(step.func) or _details(isolate(step.before, step.func), topics)
        latest[step.func] = _details(isolate(step.after, step.func), topics)
        detailed.append(replace(step, details=(before, latest[step.func])))
    return replace(steps, steps=tuple(detailed))


def python_loops(module: Module) -> str:
    """Translate `main` to plain Python loops over NumPy arrays. Raises Unsupported."""
    func = module["main"]
    show = _PythonPrinter()
    lines = [f"def main({', '.join(map(show.define, func.params))}):"]
    lines += _indented(show.statement(launches_as_loops(func.body)))
    text = "\n".join(lines)
    imports = "import math\nimport numpy as np" if "math." in text else "import numpy as np"
    return f"{imports}\n\n\n{text}\n"


def _details(module: Module, topics: set[str]) -> Details:
    """Compute the topics for one version of a function. A topic that fails holds the reason."""
    on_gpu = bool(read_cost(module).threads)
    details = Details(draw_order=order_pictures)
    if "python" in topics:
        details = replace(details, python=_text(lambda: python_loops(module)))
    if "code" in topics:
        details = replace(details, code=_code(module, on_gpu))
    if "order" in topics:
        try:
            details = replace(details, order=accesses(module).first_touches())
        except _FAILURES as error:
            details = replace(details, order=describe_error(error))
    if "chart" in topics:
        details = replace(details, draw_chart=_chart)
        with suppress(*_FAILURES):
            details = replace(details, misses=sum(accesses(module).misses().values()))
        with suppress(*_FAILURES):
            target = natural_target(module)
            if not resolve(target).simulated:
                timings = bench({"": module}, target, repeats=3)
                assert isinstance(timings, Timings)
                details = replace(details, seconds=timings[""].median)
    return details


def _code(module: Module, on_gpu: bool) -> dict[str, str]:
    """Return a function's code at each level of lowering, keyed by the tab's title."""

    def lowered() -> str:
        if not on_gpu:
            build(module)  # refuses what would take too long to lower
            return script_of(lower_for_cpu(module, readable=True), "main")
        build(module, "sim")
        return str(lower(module, readable=True).script())

    def compute_part(language: str) -> str:
        """Return LLVM or assembly code without its argument checks and debugging records."""
        text = build(module).source(language)
        start = re.search(r"^(define .*@|\S*)\w*(_compute_|parallel_lambda)", text, re.MULTILINE)
        body = text[start.start() if start else 0 :]
        lines = (line for line in body.splitlines() if not _NOISE.match(line))
        kept = re.split(r"\n(?:attributes #|\s*\.section\s+\.debug)", "\n".join(lines))[0]
        return re.sub(r", !.*", "", kept)

    def cuda() -> str:
        text = build(module, "sim").source()
        return text[text.index('extern "C"') :]

    if on_gpu:
        return {"Lowered": _text(lowered), "CUDA": _text(cuda)}
    return {
        "Lowered": _text(lowered),
        "LLVM": _text(lambda: compute_part("llvm")),
        "Assembly": _text(lambda: compute_part("asm")),
    }


def _text(make: Callable[[], str]) -> str:
    """Return generated text, cut to `_MAX_LINES` lines, or the reason why it is not available."""
    try:
        lines = [line for line in make().strip().splitlines() if "T.func_attr(" not in line]
    except _FAILURES as error:
        return f"Not available at this step. {describe_error(error)}"
    if len(lines) > _MAX_LINES:
        lines[_MAX_LINES:] = [f"... and {len(lines) - _MAX_LINES:,} more lines"]
    return "\n".join(lines)


def _indented(lines: Iterator[str]) -> list[str]:
    return [f"    {line}" for line in lines] or ["    pass"]


class _PythonPrinter(Printer):
    """Prints TensorIR as Python that runs on NumPy arrays."""

    def spell(self, name: str) -> str:
        name = re.sub(r"\W|^(?=\d)", "_", name)
        reserved = keyword.iskeyword(name) or name in ("np", "math", "min", "max", "range", "int")
        return f"{name}_" if reserved else name

    def __call__(self, expr: Node, tightness: int = 0) -> str:
        match expr:
            case tirx.FloatImm(value=value):
                return repr(value) if math.isfinite(value) else f'float("{value}")'
            case tirx.Cast():
                return f"np.{expr.ty.dtype}({self(expr.value)})"
            case tirx.Div() if "int" in str(expr.ty):
                return f"int({super().__call__(expr)})"
            case tirx.Ramp():
                lanes = f"np.arange({self(expr.lanes)})"
                return f"({self(expr.base)}) + {lanes} * ({self(expr.stride)})"
            case tirx.Broadcast():
                return self(expr.value, tightness)
            case tirx.Let():
                return f"({self.define(expr.var)} := {self(expr.value)}, {self(expr.body)})[1]"
        if type(expr) in _NODE_FORMS:
            return _NODE_FORMS[type(expr)].format(*map(self, nodes.operands(expr)))
        if not isinstance(expr, tvm.ir.Call):
            return super().__call__(expr, tightness)
        name = op_name(expr)
        if name in _FORMS:
            return _FORMS[name].format(*map(self, expr.args))
        if not hasattr(np, name):
            raise Unsupported(f"a call to T.{name}")
        return f"np.{name}({self.join(expr.args)})"

    def statement(self, stmt: Node) -> Iterator[str]:
        """Yield the lines of a statement, without indentation at the top level."""
        match stmt:
            case tirx.SeqStmt() | tirx.AttrStmt():
                for child in children(stmt):
                    yield from self.statement(child)
            case s_tir.SBlockRealize():
                with self.scope():
                    yield from self.guarded(stmt.predicate, self.block(stmt))
            case tirx.AllocBuffer():
                yield self.allocation(stmt.buffer)
            case tirx.For(loop_var=var):
                with self.scope():
                    header = f"for {self.define(var)} in range({self.join(nodes.range_of(stmt))}):"
                    thread = thread_of(stmt)
                    kind = thread[1] if thread else LOOP_KINDS[stmt.kind]
                    yield header if kind == "serial" else f"{header}  # {kind}"
                    yield from _indented(self.statement(stmt.body))
            case tirx.Evaluate(value=tvm.ir.Call()) if op_name(stmt.value) == "assume":
                yield "pass"
            case _ if isinstance(stmt, _PLAIN_STATEMENTS):
                yield self.header(stmt)
                for position, child in enumerate(children(stmt)):
                    if position:
                        yield "else:"
                    yield from _indented(self.statement(child))
            case _:
                raise Unsupported(f"a {type(stmt).__name__} statement")

    def guarded(self, test: Node, body: Iterator[str]) -> list[str]:
        """Return lines inside an `if`, unless the test is always true."""
        return list(body) if constant(test) == 1 else [f"if {self(test)}:", *_indented(body)]

    def allocation(self, buffer: Node) -> str:
        return f'{self.define(buffer)} = np.zeros([{self.join(buffer.shape)}], "{buffer.dtype}")'

    def block(self, realize: Node) -> Iterator[str]:
        """Yield the lines of a block: its axes, buffers, initialisation and body."""
        block = realize.block
        if block.iter_vars:
            values = self.join(realize.iter_values)
            axes = ", ".join(self.define(axis.var) for axis in block.iter_vars)
            yield f"{axes} = {values}  # block {str(block.name_hint)!r}"
        yield from map(self.allocation, block.alloc_buffers)
        for view in block.match_buffers:
            parts = (f"{self(p.min)} : {self(p.min + p.extent)}" for p in view.source.region)
            source = f"{self(view.source.source)}[{', '.join(parts)}]"
            yield f"{self.define(view.buffer)} = {source}.reshape([{self.join(view.buffer.shape)}])"
        if block.init is not None:
            reduced = [a for a in block.iter_vars if a.iter_type == tirx.IterVar.CommReduce]
            at_start = [tirx.EQ(a.var, a.dom.min.astype(a.var.ty.dtype)) for a in reduced]
            first = tirx.all(*at_start) if at_start else tirx.const(True)
            yield from self.guarded(first, self.statement(block.init))
        yield from self.statement(block.body)


def _chart(steps: Sequence[Step]) -> str:
    """Return an image of the time and the modelled cache misses after each step."""
    versions = [steps[0].details[0], *(step.details[1] for step in steps)]
    labels = ["start", *(f"{step.number}. {step.primitive}" for step in steps)]
    times = [version.seconds * 1e3 if version.seconds else None for version in versions]
    misses: list[float | None] = [version.misses for version in versions]
    return as_image(line_chart(labels, "", {"measured ms": times, "modelled misses": misses}))
