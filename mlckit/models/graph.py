"""Reads a Relax model into plain records, and draws its dataflow graph.

In the picture, each call has a row of its own, in the order in which it runs, so no edge ever
crosses a box.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Literal

import tvm
import tvm_ffi
from markupsafe import Markup
from tvm import relax

from mlckit.core.display import Displayed, render
from mlckit.core.listing import excerpt_html
from mlckit.ir.nest import read_nest
from mlckit.ir.nodes import Node, calls_in, constant, find, key, op_name, variables
from mlckit.ir.program import Module, callee_of, function_names, graph_names, script_of
from mlckit.ir.records import Nest, describe
from mlckit.ir.signature import tensor_shape
from mlckit.models.rewriting import bindings_of, require_operands_first

Kind = Literal["input", "constant", "operator", "kernel", "library", "function", "other"]
_CALLS = ("operator", "kernel", "library", "function")


Edge = tuple[str, float, float, int]  # an SVG path, then its arrowhead's x, y and angle
_MAX_BOXES = 400
_MAX_TALL_BOXES = 7  # more would not fit on a slide
_MAX_LETTERS = 40
_MAX_LEAF_LETTERS = 16
_LETTER = 7.3  # pixels
_ALLOCATIONS = ("memory.alloc_storage", "builtin.alloc_tensor")
_LEAVES = ("input", "constant")
_SIGNS = {"new": "+ ", "gone": "− ", "": ""}
_TAGS = {"kernel": "TensorIR", "library": "library", "function": "Relax"}


@dataclass(frozen=True)
class Value:
    """One input, constant or binding of a Relax function."""

    name: str
    kind: Kind
    op: str  # "matmul", "nn.relu", or the name of the function called
    type: str
    inputs: tuple[str, ...] = ()  # the names of other values
    in_dataflow: bool = False
    fingerprint: str = ""  # differs with a constant's contents, or a call's attributes
    node: int = field(default=0, compare=False, repr=False)  # the identity of TVM's variable


@dataclass(frozen=True)
class Graph:
    """The dataflow graph of one Relax function. Index it with a value's name."""

    name: str
    values: tuple[Value, ...]  # in the order in which they are computed
    results: tuple[str, ...]
    primitive: bool = False  # whether it has the attribute "Primitive"

    @property
    def calls(self) -> list[Value]:
        """The values that call an operator, a kernel, a library or another function."""
        return [value for value in self.values if value.kind in _CALLS]

    @property
    def ops(self) -> list[str]:
        """The name of what each call calls, in order."""
        return [call.op for call in self.calls]

    def __getitem__(self, name: str) -> Value:
        return {value.name: value for value in self.values}[name]

    def users(self, value: Value) -> list[Value]:
        """Return the values that take this value as an input."""
        return [other for other in self.values if value.name in other.inputs]


@dataclass(frozen=True, repr=False)
class Model(Displayed):
    """The result of `mk.show` for a module with Relax functions. The first graph is its entry."""

    graphs: dict[str, Graph]
    nests: dict[str, Nest]
    script: str = ""

    @property
    def graph(self) -> Graph:
        return next(iter(self.graphs.values()))

    def as_html(self) -> str:
        functions = function_views(self)
        picture = graph_html(self.graph, opens=functions)
        return render("model.html", model=self, picture=picture, functions=functions)

    def as_text(self) -> str:
        kernels = [f"TensorIR functions: {', '.join(self.nests)}"] if self.nests else []
        return "\n\n".join([*map(graph_text, self.graphs.values()), *kernels])


def read_model(module: Module, entry: str = "main", with_script: bool = True) -> Model:
    """Read every function of a module, with the graph `entry` first."""
    require_operands_first(module)
    names = sorted(graph_names(module), key=lambda name: name != entry)
    graphs = {name: _GraphReader(module).read(name) for name in names}
    nests = {name: read_nest(module, name) for name in function_names(module)}
    return Model(graphs, nests, script_of(module) if with_script else "")


def type_text(kind: Node) -> str:
    """Format a Relax type, such as `float32[1, 784]`."""
    if isinstance(kind, relax.TupleType):
        return f"({', '.join(map(type_text, kind.fields))})"
    if isinstance(kind, relax.TensorType):
        return describe(kind.dtype, tensor_shape(kind))
    return str(kind)


def peak_bytes(func: Node) -> int | None:
    """Return the most memory that a Relax function's results hold at once, or None if unknown.

    A result lives from its call to its last use. Once memory is planned, each storage lives
    throughout. Inputs, constants and the kernels' own scratch buffers do not count.
    """
    bindings = bindings_of(func)
    calls = [each for each in bindings if isinstance(each.value, tvm.ir.Call)]
    allocations = [each for each in calls if op_name(each.value) in _ALLOCATIONS]
    sizes: dict[int, int] = {}
    for each in allocations or calls:
        if op_name(each.value) == "memory.alloc_storage":
            size = constant(each.value.args[0].values[0])
        else:
            size = _bytes_of(each.var.ty)
        if size is None:
            return None
        sizes[key(each.var)] = size
    if allocations:
        return sum(sizes.values())

    live = variables(func.body.body) if bindings else set()
    most = 0
    for each in reversed(bindings):
        live |= {key(each.var), *variables(each.value)}
        most = max(most, sum(sizes.get(name, 0) for name in live))
        live.remove(key(each.var))
    return most


def _bytes_of(kind: Node) -> int | None:
    """Return the bytes of the tensors of a Relax type, or None unless their sizes are fixed."""
    total = 0
    for tensor in find(kind, relax.TensorType):
        shape = tensor_shape(tensor)
        if shape is None or not tensor.dtype or not all(isinstance(n, int) for n in shape):
            return None
        total += math.prod(map(int, shape)) * tvm.DataType(str(tensor.dtype)).itemsize
    return total


def _fingerprint(expr: Node) -> str:
    """Return a hash of a constant's contents or of a call's attributes."""
    part = expr if isinstance(expr, tvm.ir.GenericConst) else getattr(expr, "attrs", None)
    return "" if part is None else f"{tvm_ffi.structural_hash(part, map_free_vars=True):x}"


class _GraphReader:
    """Walks one Relax function, and appends a `Value` for each input, constant and binding."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.values = list[Value]()
        self.names: dict[int, str] = {}
        self.taken: Counter[str] = Counter()

    def read(self, name: str) -> Graph:
        func = self.module[name]
        for var in func.params:
            self.add(var, var, "input", "")
        for block in getattr(func.body, "blocks", ()):
            for binding in block.bindings:
                if key(binding.value) in self.names:  # another name for the same value
                    self.names[key(binding.var)] = self.names[key(binding.value)]
                    continue
                expr = binding.value
                inside = isinstance(block, relax.DataflowBlock)
                self.add(binding.var, expr, *self.operation(expr), self.operands(expr), inside)
        results = self.operands(getattr(func.body, "body", func.body))
        return Graph(name, tuple(self.values), results, bool(func.attrs.get("Primitive")))

    def add(
        self,
        node: Node,
        expr: Node,
        kind: Kind,
        op: str,
        inputs: tuple[str, ...] = (),
        inside: bool = False,
    ) -> str:
        """Append a value, and return its name, which gets a number if it is already taken."""
        name = str(getattr(node, "name", "constant"))
        self.taken[name] += 1
        if self.taken[name] > 1:
            name += f" {self.taken[name]}"
        self.names[key(node)] = name
        identity = _fingerprint(expr), key(node)
        self.values.append(Value(name, kind, op, type_text(node.ty), inputs, inside, *identity))
        return name

    def operands(self, expr: Node) -> tuple[str, ...]:
        """Return the names of the values that an expression uses. New constants are added."""
        if key(expr) in self.names:
            return (self.names[key(expr)],)
        if isinstance(expr, tvm.ir.GenericConst):
            is_tensor = isinstance(expr.ty, relax.TensorType)
            return (self.add(expr, expr, "constant", ""),) if is_tensor else ()
        parts = getattr(expr, "args", None) or getattr(expr, "fields", None)
        if parts is None:
            parts = {key(v): v for v in find(expr, tvm.ir.Var) if key(v) in self.names}.values()
        return tuple(name for part in parts for name in self.operands(part))

    def operation(self, expr: Node) -> tuple[Kind, str]:
        """Return an expression's kind, and the name of what it calls."""
        if isinstance(expr, relax.TupleGetItem):
            return "other", f"item {expr.index}"
        if isinstance(expr, relax.If):
            branches = (calls_in(side) for side in (expr.true_branch, expr.false_branch))
            then, otherwise = (", ".join(self.operation(c)[1] for c in calls) for calls in branches)
            return "other", f"if: {then or '–'} | else: {otherwise or '–'}"
        if isinstance(expr, tvm.ir.GenericConst):
            return "other", "constant"
        if not isinstance(expr, tvm.ir.Call):
            return "other", type(expr).__name__.lower()
        if kernel := callee_of(expr, self.module):
            return "kernel", kernel
        packed = (part for part in (expr.op, *expr.args) if isinstance(part, relax.ExternFunc))
        if library := next(packed, None):
            return "library", str(library.global_symbol)
        if isinstance(expr.op, tvm.ir.Op):
            return "operator", op_name(expr)
        name = op_name(expr)
        return "kernel" if name in function_names(self.module) else "function", name


@dataclass(frozen=True)
class Sizes:
    """In pixels: a box's height, the gap below it, and the height of an input's label."""

    box: int
    gap: int
    chip: int


TALL = Sizes(36, 13, 16)  # boxes of two lines
FLAT = Sizes(20, 8, 14)  # boxes of one line


@dataclass(frozen=True)
class Box:
    """One call in the picture. Its chips are the labels of the inputs and constants beside it."""

    value: Value
    y: int
    title: str
    caption: str
    tag: str
    chips: list[tuple[float, Kind, str]]  # height on the page, kind and label
    mark: str


def sizes_for(*graphs: Graph) -> Sizes:
    """Choose tall boxes if all these graphs are short enough, or else flat ones."""
    return FLAT if max(len(_rows(graph)) for graph in graphs) > _MAX_TALL_BOXES else TALL


def graph_html(
    graph: Graph,
    marked: Collection[str] = (),
    mark: str = "",
    opens: Collection[str] = (),
    sizes: Sizes | None = None,
) -> Markup:
    """Draw a graph as SVG.

    The `marked` values get `mark`, and a click can open those in `opens`.
    """
    sizes = sizes or sizes_for(graph)
    known = {value.name: value for value in graph.values}
    boxes = dict[str, Box]()
    y = 4
    for value in _rows(graph)[:_MAX_BOXES]:
        operands = (known[name] for name in dict.fromkeys(value.inputs))
        leaves = [operand for operand in operands if operand.kind in _LEAVES]
        spare = max(0, len(leaves) * sizes.chip - sizes.box - sizes.gap + 1) // 2
        top = y + spare + (sizes.box - (len(leaves) - 1) * sizes.chip) / 2
        chips = [(top + n * sizes.chip, v.kind, _label(v, sizes)) for n, v in enumerate(leaves)]
        caption = _label(value, sizes) + (" → out" if value.name in graph.results else "")
        state = mark if value.name in marked else ""
        title = _SIGNS[state] + _short(value.op)
        tag = _TAGS.get(value.kind, "")
        boxes[value.name] = Box(value, y + spare, title, caption, tag, chips, state)
        y += sizes.box + sizes.gap + 2 * spare

    labels = (label for box in boxes.values() for _, _, label in box.chips)
    left = max((len(label) * _LETTER + 22 for label in labels), default=4)
    letters, tags_below = _letters(boxes.values(), sizes)
    width = letters * _LETTER + 18
    edges, reach = _edges(boxes, left, width, sizes.box)
    total = left + width + reach + 4, y - sizes.gap + 4
    return Markup(
        render(
            "graph.html",
            boxes=boxes.values(),
            edges=edges,
            left=left,
            width=width,
            height=sizes.box,
            total=total,
            is_flat=sizes is FLAT,
            tags_below=tags_below,
            opens=opens,
            text=graph_text(graph),
            left_out=len(_rows(graph)) - len(boxes),
        )
    )


def _rows(graph: Graph) -> list[Value]:
    """Return the values that get a box of their own."""
    return [value for value in graph.values if value.kind not in _LEAVES]


def _short(text: str) -> str:
    return text if len(text) <= _MAX_LETTERS else f"{text[: _MAX_LETTERS - 1]}…"


def _shape(value: Value) -> str:
    """Return a value's type, leaving out "float32", which is the usual dtype."""
    return value.type.replace("float32[", "[").replace("float32 ", "")


def _label(value: Value, sizes: Sizes) -> str:
    """Return a value's name and shape. In a flat graph there may be room for only one."""
    name = "const" if value.kind == "constant" else value.name
    if sizes is TALL:
        return _short(f"{name} {_shape(value)}")
    shape = _shape(value).replace(", ", ",")
    if value.kind not in _LEAVES:
        return "tuple" if shape.startswith("(") else _short(shape)  # its items show their shapes
    # A wide graph is scaled down to fit, and then nothing in it can be read.
    is_short = len(name + shape) < _MAX_LEAF_LETTERS or value.kind == "constant"
    return _short(f"{name} {shape}" if is_short else name)


def _letters(boxes: Iterable[Box], sizes: Sizes) -> tuple[int, bool]:
    """Return the longest line's length, and whether tags go on the second line to shorten it."""
    lengths = [(len(box.title), len(box.caption), len(box.tag)) for box in boxes] or [(0, 0, 0)]
    if sizes is FLAT:
        return max(title + 1 + caption for title, caption, _ in lengths), False
    above = max(max(title + tag, caption) for title, caption, tag in lengths)
    below = max(max(title, caption + tag) for title, caption, tag in lengths)
    return min(above, below), below < above


def _edges(boxes: dict[str, Box], left: float, width: float, height: int) -> tuple[list[Edge], int]:
    """Return the arrows between the boxes, and how far to the right they reach."""
    order = {name: n for n, name in enumerate(boxes)}
    edges = list[Edge]()
    reach = 0
    for box in boxes.values():
        for source in (boxes[name] for name in dict.fromkeys(box.value.inputs) if name in boxes):
            distance = order[box.value.name] - order[source.value.name]
            if distance == 1:
                x = left + width / 2
                edges.append((f"M{x} {source.y + height}V{box.y - 6}", x, box.y, 90))
            else:
                x = left + width
                bulge = min(12 + 7 * distance, 90)
                start = source.y + height * 0.75
                end = box.y + height * 0.25
                path = f"M{x} {start}C{x + bulge} {start} {x + bulge} {end} {x + 6} {end}"
                edges.append((path, x, end, 180))
                reach = max(reach, bulge * 3 // 4 + 2)  # the curve stays short of its handles
    return edges, reach


def graph_text(graph: Graph) -> str:
    """Return a graph as text, with one line for each call."""

    def operand(name: str) -> str:
        return f"const {_shape(known[name])}" if known[name].kind == "constant" else name

    known = {value.name: value for value in graph.values}
    inputs = ", ".join(f"{v.name}: {v.type}" for v in graph.values if v.kind == "input")
    lines = [f"graph {graph.name}({inputs})"]
    for v in _rows(graph):
        tag = f"  # {_TAGS[v.kind]}" if v.kind in _TAGS else ""
        lines.append(f"  {v.name}: {v.type} = {v.op}({', '.join(map(operand, v.inputs))}){tag}")
    return "\n".join([*lines, f"  return {', '.join(graph.results)}"])


def function_views(model: Model) -> dict[str, Markup]:
    """Draw each function other than the entry, in the order in which they are first called."""
    graphs = list(model.graphs)[1:]
    names = dict.fromkeys([*graphs, *model.nests])
    drawn = {name: graph_html(model.graphs[name], opens=names) for name in graphs}
    drawn |= {name: excerpt_html(nest, {}) for name, nest in model.nests.items()}
    called = [call.op for call in model.graph.calls if call.kind != "operator"]
    return {name: drawn[name] for name in (*called, *names) if name in drawn}
