"""Maps a lowered kernel's flat buffers and statements back to the program as it was written.

Lowering flattens each buffer, copies it for virtual threads, and may store it in the memory of a
buffer that is no longer needed. Findings and views undo all that to use the student's own terms.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import tvm
from tvm import s_tir, tirx

from mlckit.gpu.lowering import lower
from mlckit.gpu.records import Statement
from mlckit.ir.kernels import is_tirx
from mlckit.ir.nodes import (
    Node,
    Path,
    children,
    constant,
    find,
    is_call,
    loads,
    op_name,
    place_of,
    stores_in,
    thread_of,
    walk,
)
from mlckit.ir.printer import Printer
from mlckit.ir.program import Module

_ACCESSED = re.compile(r"([\w.]+)\[")


@dataclass(frozen=True)
class Tile:
    """A buffer's shape and strides, in elements.

    For a shared or local buffer, this is only the part that one block or thread keeps.
    """

    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def stop(self) -> int:
        """The flat position just past the last row."""
        return self.shape[0] * self.strides[0]

    def index(self, flat: int) -> list[int]:
        """Convert a flat position to indices. Out of bounds, the first axis takes the excess."""
        index = []
        for stride in self.strides:
            position, flat = divmod(flat, stride)
            index.append(position)
        return index


@dataclass(frozen=True)
class SourceStore:
    """A store in the program as it was written, with the buffers that it writes and reads."""

    block: str
    text: str
    target: str
    sources: frozenset[str]


class Origins:
    """The buffer shapes and the stores of one program, for describing its lowered kernels."""

    def __init__(self, module: Module) -> None:
        self._own = buffer_names(module)
        shaped = module["main"]
        if not is_tirx(shaped):  # TIRx buffers already have their final shapes
            shaped = lower(module, readable=True, until="FlattenBuffer")["main"]
        self.layouts = {t.name: t for t in map(layout_of, _buffers(shaped)) if t.name in self._own}
        show = Printer()
        self._stores = [
            SourceStore(
                block_name(path),
                show.header(stmt),
                str(stmt.buffer.name),
                frozenset(str(load.source.name) for load in loads(stmt)),
            )
            for stmt, path in walk(module["main"].body)
            if isinstance(stmt, tirx.BufferStore)
        ]

    def source_of(self, lowered: Statement) -> SourceStore | None:
        """Return the store that a lowered statement came from, if exactly one has its buffers."""
        names = _ACCESSED.findall(lowered.text)
        if not names or not lowered.text.startswith(f"{names[0]}["):
            return None
        if self._own.issuperset(names):
            fits = [s for s in self._stores if s.target == names[0] and s.sources == {*names[1:]}]
        else:  # TVM adds buffers of its own for a reduction across threads
            updates = (store for store in self._stores if store.target in store.sources)
            fits = [s for s in updates if self._own.intersection(names) <= s.sources]
        return fits[0] if len(fits) == 1 else None

    def quote(self, statement: Statement) -> str:
        """Return a statement's location and text, such as `line 7:  S[i] = 0`."""
        if len(statement.lines) > 1:  # it is in an inline helper
            caller = statement.lines[0]
            return f"line {statement.line}, called from line {caller}:  {statement.text}"
        if statement.line:
            return f"line {statement.line}:  {statement.text}"
        written = self.source_of(statement)
        if not written:
            return f"the lowered kernel:  {statement.text}"
        where = f'block "{written.block}"' if written.block else "the line"
        return f"{where}:  {written.text}"


def barriers_added(module: Module) -> list[str]:
    """Return the text of the statement after each barrier that TVM inserts.

    The list is empty unless the author wrote the stores to shared memory by hand.
    """
    func = module["main"]
    stores = (s for s in stores_in(func.body) if "shared" in s.buffer.scope())
    if is_tirx(func) or not any(map(place_of, stores)):
        return []
    synchronised = lower(module, readable=True, until="InferFragment")["main"]
    written = {place_of(stmt): stmt for stmt, _ in walk(func.body) if stmt.span}
    statements = [stmt for stmt, _ in walk(synchronised.body)]
    lines = []
    for n, stmt in enumerate(statements):
        is_barrier = isinstance(stmt, tirx.Evaluate) and is_call(stmt.value, "tvm_storage_sync")
        if is_barrier and not stmt.span:
            doing = (
                s for s in statements[n + 1 :] if isinstance(s, tirx.BufferStore | tirx.Evaluate)
            )
            after = next(doing, stmt)
            lines.append(Printer().header(written.get(place_of(after), after)))
    return lines


def buffer_names(module: Module) -> set[str]:
    """Return the names of the buffers in the program as it was written."""
    return {str(buffer.name) for buffer in _buffers(module["main"])}


def layout_of(buffer: Node) -> Tile:
    """Return a buffer's shape and strides. A size that is not constant counts as 1."""
    shape = tuple(constant(size) or 1 for size in buffer.shape)
    dense = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return Tile(
        str(buffer.name),
        shape,
        tuple([constant(stride) or 1 for stride in buffer.strides] or dense),
    )


def read_tiles(module: Module) -> dict[str, dict[str, list[Tile]]]:
    """Return the program's buffers that each kernel keeps in each of its flat memories.

    The keys are the kernel's name and then the memory's. Tiles in one memory may overlap.
    """
    versions = [module] * 3  # TIRx keeps its buffers as they were written
    if not is_tirx(module["main"]):
        shaped = lower(module, readable=True, until="FlattenBuffer")
        apart = lower(module, readable=True, until="StorageRewrite")
        versions = [shaped, apart, tirx.transform.StorageRewrite()(apart)]
    stages = [_kernels(version["main"].body) for version in versions]
    found = {}
    for number, (with_shapes, flat, reused) in enumerate(zip(*stages, strict=False)):
        layouts = defaultdict[str, set[Tile]](set)
        for layout in map(layout_of, _accessed_buffers(with_shapes)):
            layouts[layout.name].add(layout)
        memories = defaultdict[str, list[Tile]](list)
        for own, host in zip(_accessed_buffers(flat), _accessed_buffers(reused), strict=False):
            for layout in layouts.pop(str(own.name), ()):
                memories[str(host.name)].append(_tile(own, layout))
        found[f"main_kernel_{number}" if number else "main_kernel"] = dict(memories)
    return found


def block_name(path: Path) -> str:
    """Return the name of the innermost TensorIR block on a path, or "" if there is none."""
    names = [str(s.block.name_hint) for s in path if isinstance(s, s_tir.SBlockRealize)]
    return names[-1] if names and names[-1] != "root" else ""


def _buffers(func: Node) -> list[Node]:
    """Return the buffers that a function takes, allocates or declares."""
    found = [param for param in func.params if tirx.is_buffer_var(param)]
    found += [buffer for block in find(func.body, s_tir.SBlock) for buffer in block.alloc_buffers]
    return found + [stmt.buffer for stmt in find(func.body, tirx.AllocBuffer, tirx.DeclBuffer)]


def _tile(flat: Node, layout: Tile) -> Tile:
    """Return a flattened buffer's tile, with an extra first axis if lowering replicated it."""
    shape = layout.shape or (1,)
    strides = layout.strides or (1,)
    span = shape[0] * strides[0]
    copies = math.prod(constant(size) or 0 for size in flat.shape) // max(1, span)
    if copies > 1:  # one for each virtual thread, or two for a double buffer
        shape = (copies, *shape)
        strides = (span, *strides)
    return Tile(str(flat.name), shape, strides)


def _kernels(stmt: Node) -> Iterator[Node]:
    """Yield the parts of a function that will each become a kernel."""
    if thread_of(stmt) or getattr(stmt, "attr_key", "") == "tirx.device_entry":
        yield stmt
    else:
        for child in children(stmt):
            yield from _kernels(child)


def _accessed_buffers(stmt: Node) -> Iterator[Node]:
    """Yield the buffer of each load, each store and each pointer passed to a tensor core."""
    for node in find(stmt, tvm.ir.TensorLoad, tirx.BufferStore, tvm.ir.Call):
        match node:
            case tirx.BufferStore(buffer=buffer) | tvm.ir.TensorLoad(source=buffer):
                yield buffer
            case _ if op_name(node) == "tvm_access_ptr" and is_call(node.args[1], "buffer_data"):
                yield node.args[1].args[0]
