"""Instruments a function with an access log and a cache model, so both run at compiled speed."""

import math
from dataclasses import dataclass

from tvm import DataType, tirx

from mlckit.ir.nest import loop_id
from mlckit.ir.nodes import Node, find, key, loads, loops_in, stores_in, walk
from mlckit.ir.program import Module
from mlckit.ir.records import Param
from mlckit.ir.rewriter import Access, Code, Rewriter, as_int64, load, sequence, store, when
from mlckit.ir.signature import parameters, shape_of

MAX_CACHE_LINES = 2**22


@dataclass(frozen=True)
class Cache:
    """A model cache with LRU eviction and write-allocation. Sizes are in bytes."""

    size: int = 32 * 1024
    line: int = 64
    ways: int = 8

    def __post_init__(self) -> None:
        if not all(isinstance(n, int) and n > 0 for n in (self.size, self.line, self.ways)):
            raise ValueError(f"size, line and ways must be positive whole numbers, but got {self}.")
        if self.size % (self.line * self.ways):
            raise ValueError(f"size must be a multiple of line × ways ({self.line * self.ways}).")
        if self.size // self.line > MAX_CACHE_LINES:
            raise ValueError(f"The model holds at most {MAX_CACHE_LINES:,} lines.")


@dataclass(frozen=True)
class TraceOptions:
    """What an instrumented function should record. With `cache`, it counts misses."""

    cache: Cache | None = None
    frames: int = 0  # log this many statements with their accesses, then stop
    indices: tuple[str, str, int] | None = None  # or log this many of one buffer's reads or writes
    first_touches: bool = False


@dataclass(frozen=True)
class Traced:
    """An instrumented `module`, which takes the original arguments and then the `extra` logs.

    counts   the numbers of frames and of events
    frames   a row for each statement run: its number, then the values of the loops around it
    events   a row for each access: its frame, its site, its flat index, and whether it missed
    indices  the flat indices that were asked for
    misses   a count for each buffer
    first N  for buffer N, when each element was first touched; 0 for never
    """

    module: Module
    extra: tuple[Param, ...]
    buffers: tuple[Param, ...]
    sites: tuple[tuple[int, str], ...]  # a buffer's number, and "reads" or "writes"
    statements: tuple[tuple[int, tuple[str, ...]], ...]  # a node's identity, and its loops' ids


def add_tracing(module: Module, options: TraceOptions) -> Traced:
    """Instrument a module's `main`. Its indices must already be known to be in bounds."""
    return _Tracer(module, options).run()


class _Tracer(Rewriter):
    """Inserts logging code before each statement and each access of a function."""

    def __init__(self, module: Module, options: TraceOptions) -> None:
        super().__init__(module)
        self.options = options
        body = self.func.body
        self.numbers: dict[int, int] = {}
        self.buffers: list[Param] = []
        self.addresses = [0]  # each buffer starts on a new line, straight after the one before
        self.first: list[Node] = []
        self.sites: list[tuple[int, str]] = []
        self.statements: list[tuple[int, tuple[str, ...]]] = []

        statements = list(walk(body))
        depth = max(len(loops_in(path)) for _, path in statements)
        widest = 1 + max((len(loads(store)) for store in stores_in(body)), default=0)
        cache = options.cache or Cache(1, 1, 1)
        self.counts = self.new_buffer([2], "int64", "counts")
        self.frames = self.new_buffer([options.frames + 1, depth + 1], "int32", "frames")
        self.events = self.new_buffer([options.frames * min(widest, 16) + 1, 4], "int32", "events")
        logged = options.indices[2] if options.indices else 1
        self.indices = self.new_buffer([logged], "int32", "indices")
        self.tags = self.new_buffer([cache.size // cache.line], "int64", "tags")
        self.carry = self.new_buffer([1], "int64", "carry")
        most_buffers = len(statements) + len(find(body, tirx.Var))
        self.misses = self.new_buffer([most_buffers], "int64", "misses")

    def run(self) -> Traced:
        for param in filter(tirx.is_buffer_var, self.func.params):
            self.on_allocate(param)
        module = self.finish(self.statement(self.func.body))
        extra = parameters(module)[len(self.func.params) :]
        return Traced(module, extra, tuple(self.buffers), tuple(self.sites), tuple(self.statements))

    def on_allocate(self, buffer: Node) -> Code:
        param = Param(self.print.define(buffer), shape_of(buffer), str(buffer.dtype))
        self.numbers[key(buffer)] = len(self.buffers)
        line = self.options.cache.line if self.options.cache else 1
        self.addresses.append(self.addresses[-1] + -(-param.nbytes // line) * line)
        if self.options.first_touches:
            name = f"first {len(self.first)}"
            self.first.append(self.new_buffer([math.prod(param.sizes)], "int64", name))
        self.buffers.append(param)
        return []

    def statement(self, stmt: Node) -> Code:
        touches = isinstance(stmt, tirx.BufferStore | tirx.Bind | tirx.IfThenElse | tirx.Evaluate)
        head = getattr(stmt, "condition", stmt)
        is_frame = touches and (isinstance(stmt, tirx.BufferStore) or loads(head))
        if not (self.options.frames and is_frame):
            return super().statement(stmt)
        row = [tirx.const(len(self.statements)), *(loop.loop_var for loop in self.loops)]
        self.statements.append((key(stmt), tuple(map(loop_id, self.loops))))
        return self.append(self.frames, 0, row) + super().statement(stmt)

    def append(self, log: Node, counter: int, row: list[Node]) -> Code:
        """Return code that appends a row to a log, or ends the run if the log is full."""
        count = load(self.counts, counter)
        code = when(count >= as_int64(log.shape[0]) - 1, [tirx.Return(tirx.const(0))])
        code += [
            store(log, value.astype("int32"), count, as_int64(n)) for n, value in enumerate(row)
        ]
        return [*code, store(self.counts, count + 1, counter)]

    def on_read(self, access: Access) -> Code:
        return self.touch(access.root, "reads")

    def on_write(self, access: Access) -> Code:
        return self.touch(access.root, "writes")

    def touch(self, access: Access, verb: str) -> Code:
        """Return the code that records one access."""
        number = self.numbers[key(access.buffer)]
        flat = as_int64(0)
        for index, size in zip(access.indices, access.buffer.shape, strict=True):
            flat = flat * as_int64(size) + as_int64(index)
        code, missed = self.look_up(number, flat)
        count = load(self.counts, 1)
        if self.options.frames:
            row = [load(self.counts, 0) - 1, tirx.const(len(self.sites)), flat, missed]
            self.sites.append((number, verb))
            return code + self.append(self.events, 1, row)
        if self.options.indices and self.options.indices[:2] == (self.buffers[number].name, verb):
            note = store(self.indices, flat.astype("int32"), count)
            code += when(count < self.options.indices[2], [note])
            code.append(store(self.counts, count + 1, 1))
        if self.options.first_touches:
            stamp = [store(self.counts, count + 1, 1), store(self.first[number], count, flat)]
            code += when(tirx.EQ(load(self.first[number], flat), as_int64(0)), stamp)
        return code

    def look_up(self, number: int, flat: Node) -> tuple[Code, Node]:
        """Return code that moves a line to the front of its set, and an expression for a miss."""
        cache = self.options.cache
        if not cache:
            return [], tirx.const(0)
        tag, first, way, old = (tirx.Var(name, "int64") for name in ("tag", "first", "way", "old"))
        itemsize = DataType(self.buffers[number].dtype).itemsize
        line = tirx.truncdiv(flat * itemsize + self.addresses[number], as_int64(cache.line))
        sets = as_int64(cache.size // cache.line // cache.ways)
        carry = load(self.carry, 0)
        push = [
            tirx.Bind(old, load(self.tags, first + way)),
            store(self.tags, carry, first + way),
            store(self.carry, old, 0),
        ]
        push += when(tirx.EQ(old, tag), [tirx.Evaluate(tirx.break_loop())])
        slow = [
            tirx.For(way, as_int64(0), as_int64(cache.ways), tirx.ForKind.SERIAL, sequence(push))
        ]
        count_miss = store(self.misses, load(self.misses, number) + 1, number)
        slow += when(tirx.NE(carry, tag), [count_miss])
        # An empty way holds 0, so a tag is its line's number plus 1.
        code = [
            tirx.Bind(tag, line + 1),
            tirx.Bind(first, tirx.truncmod(tag - 1, sets) * cache.ways),
            store(self.carry, tag, 0),
        ]
        code += when(tirx.NE(load(self.tags, first), tag), slow)
        return code, tirx.NE(carry, tag)
