"""Says which of a function's parameters are inputs, which are outputs, and which are both.

The rest of the kit knows one order: the inputs that stay unchanged, then those that are updated in
place, then the outputs. `Roles.arrange` puts a function's parameters in that order.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from enum import IntEnum
from itertools import pairwise

from tvm import s_tir, tirx

from mlckit.ir import nodes
from mlckit.ir.kernels import ATOMICS, written_through_pointers
from mlckit.ir.nodes import Node, buffers_in, calls_in, key, keys, loads, stores_in
from mlckit.ir.program import Module, is_model, with_main
from mlckit.ir.records import count_inputs
from mlckit.ir.signature import parameters
from mlckit.ir.uses import data_flow

_ORDER = "mlckit.declared_positions"  # an attribute of a function whose parameters were moved


@dataclass(frozen=True)
class Roles:
    """The positions of the declared parameters, grouped by role.

    Each group is in ascending order.
    """

    unchanged: tuple[int, ...]
    updated: tuple[int, ...]
    outputs: tuple[int, ...]

    @classmethod
    def of(cls, total: int, inputs: Collection[int], updated: Collection[int] = ()) -> "Roles":
        """Make the roles for `total` parameters. Those that are not `inputs` are outputs."""
        return cls(
            tuple(n for n in range(total) if n in inputs and n not in updated),
            tuple(sorted(updated)),
            tuple(n for n in range(total) if n not in inputs),
        )

    @property
    def order(self) -> tuple[int, ...]:
        """The declared positions, in the kit's order."""
        return (*self.unchanged, *self.updated, *self.outputs)

    @property
    def inputs(self) -> list[int]:
        """The positions of the arrays that a caller passes, or that a reference takes."""
        return sorted([*self.unchanged, *self.updated])

    @property
    def results(self) -> list[int]:
        """The positions of the arrays that a kernel or a reference returns."""
        return sorted([*self.updated, *self.outputs])

    @property
    def moves_parameters(self) -> bool:
        return list(self.order) != sorted(self.order)

    def arrange(self, module: Module) -> Module:
        """Return the module with the parameters of `main` in the kit's order."""
        if not self.moves_parameters:
            return module
        func = module["main"]
        params = [func.params[position] for position in self.order]
        moved = tirx.PrimFunc(params, func.body, func.ret_type, func.attrs)
        return with_main(module, moved.with_attr(_ORDER, list(self.order)))


def declared_order(module: Module) -> list[int]:
    """Return, for each declared parameter of `main`, its position after `Roles.arrange`."""
    func = module["main"]
    order = list(map(int, func.attrs.get(_ORDER, range(len(func.params)))))
    return sorted(range(len(order)), key=order.__getitem__)


def as_declared(module: Module) -> Module:
    """Undo `Roles.arrange`, for code that the user reads."""
    return Roles(tuple(declared_order(module)), (), ()).arrange(module)


class FirstUse(IntEnum):
    """How a function uses a parameter. The lower the value, the more surely it is an input."""

    READ_ONLY = 0
    READ_FIRST = 1  # it is read, and then written
    UNUSED = 2
    WRITTEN_FIRST = 3  # it is written, and then read, perhaps where old values remain
    OVERWRITTEN = 4  # it reads only what it has stored


def roles_of(module: Module, count: int | None = None, known: Collection[int] = ()) -> Roles:
    """Decide the parameters' roles in a call with `count` inputs.

    An input that the function writes counts as updated in place. Without `count`, the inputs are
    the parameters whose values the function seems to need. The `known` positions are always inputs.
    """
    params = parameters(module)
    if is_model(module):
        return Roles.of(len(params), range(count_inputs(params) if count is None else count))
    accesses = first_uses(module)
    if count is None:
        inputs = [n for n, access in enumerate(accesses) if access <= FirstUse.UNUSED]
        inputs += _scattered_into(module)
    else:

        def rank(position: int) -> tuple[bool, FirstUse]:
            # An input that the program forgets is likelier than an output before it.
            is_leading = accesses[position] == FirstUse.UNUSED and position < count
            return position not in known, FirstUse.READ_ONLY if is_leading else accesses[position]

        inputs = sorted(range(len(params)), key=rank)[:count]
    return Roles.of(len(params), inputs, {n for n in inputs if params[n].written})


def roles_to_draw(module: Module) -> Roles:
    """Decide the parameters' roles when there is no reference, and inputs are drawn at random.

    A buffer that follows the inputs and accumulates a sum is taken for an output whose initial
    value was forgotten.
    """
    roles = roles_of(module)
    params = parameters(module)
    buffers = [position for position in roles.unchanged if not params[position].scalar]
    if not (roles.updated and buffers and min(roles.updated) > max(buffers)):
        return roles
    func = module["main"]
    sums = keys(_summed_into(func.body))
    if all(key(func.params[position]) in sums for position in roles.updated):
        return Roles.of(len(params), roles.unchanged)
    return roles


def first_uses(module: Module) -> list[FirstUse]:
    """Return how `main` uses each of its parameters, judging by the order of its statements."""
    func = module["main"]
    owners = {key(param): position for position, param in enumerate(func.params)}
    stored = defaultdict[int, list[Node]](list)  # by position, the statements that have written
    reads: dict[int, FirstUse] = {}
    for stmt, path in nodes.walk(func.body):
        excluded = _in_other_branches((*path, stmt))
        for view, source in nodes.views(stmt):
            for buffer in buffers_in(source)[:1]:
                if key(buffer) in owners:
                    owners[key(view)] = owners[key(buffer)]
        written = _written_by(stmt)
        for buffer in _read_by(stmt, written):
            if (position := owners.get(key(buffer))) is None:
                continue
            earlier = [each for each in stored[position] if key(each) not in excluded]
            if not earlier:
                reads[position] = FirstUse.READ_FIRST
            elif not _reads_back(stmt, buffer, earlier):
                reads.setdefault(position, FirstUse.WRITTEN_FIRST)
        for buffer in written:
            if key(buffer) in owners:
                stored[owners[key(buffer)]].append(stmt)

    accesses = []
    for position, param in enumerate(parameters(module)):
        if param.written:
            accesses.append(reads.get(position, FirstUse.OVERWRITTEN))
        elif param.scalar or position in reads:
            accesses.append(FirstUse.READ_ONLY)
        else:
            accesses.append(FirstUse.UNUSED)
    return accesses


def sources_of(module: Module) -> list[set[int]]:
    """Return, for each parameter, the positions of the parameters that its values come from."""
    func = module["main"]
    return list(map(data_flow(func), func.params))


def _in_other_branches(path: nodes.Path) -> set[int]:
    """Return the keys of the statements in the `then` branches that a path bypasses."""
    return {
        key(stmt)
        for outer, inner in pairwise(path)
        if isinstance(outer, tirx.IfThenElse) and inner.same_as(outer.else_case)
        for stmt, _ in nodes.walk(outer.then_case)
    }


def _written_by(stmt: Node) -> list[Node]:
    if nodes.children(stmt):
        return []
    stores = [stmt.buffer] if isinstance(stmt, tirx.BufferStore) else []
    return stores + written_through_pointers(stmt)


def _read_by(stmt: Node, written: list[Node]) -> Iterator[Node]:
    """Yield the buffers that a statement itself mentions, other than as the target of a write."""
    if isinstance(stmt, tirx.DeclBuffer):
        return
    own = stmt
    if isinstance(stmt, s_tir.SBlockRealize):
        own = [stmt.predicate, stmt.iter_values]
    elif nodes.children(stmt):
        own = [getattr(stmt, field, None) for field in ("condition", "min", "extent", "value")]
    targets = Counter(map(key, written))
    if calls_in(own, *ATOMICS):
        targets.clear()  # an atomic reads its target
    for buffer in buffers_in(own):
        targets[key(buffer)] -= 1
        if targets[key(buffer)] < 0:
            yield buffer


def _reads_back(stmt: Node, buffer: Node, earlier: list[Node]) -> bool:
    """Return whether a statement reads a buffer, and only at the indices of earlier stores."""
    stores = [store for store in earlier if isinstance(store, tirx.BufferStore)]
    places = {str(store.indices) for store in stores}
    own = loads(stmt, buffer)
    return bool(own) and all(str(load.indices) in places for load in own)


def _summed_into(body: Node) -> Iterator[Node]:
    """Yield the buffers whose elements accumulate many terms, along a loop or from atomics."""
    depends = nodes.Dependencies(body)
    for stmt, path in nodes.walk(body):
        if not nodes.children(stmt) and calls_in(stmt, *ATOMICS):
            yield from written_through_pointers(stmt)
        if isinstance(stmt, tirx.BufferStore):
            loops = {key(loop.loop_var) for loop in nodes.loops_in(path)}
            if nodes.accumulates(stmt) and loops - depends.of(stmt.indices):
                yield stmt.buffer


def _scattered_into(module: Module) -> list[int]:
    """Return the positions of leading buffers that are written at data-dependent indices.

    Such a buffer, like a key-value cache, is updated in place.
    """
    func = module["main"]
    params = parameters(module)
    arrays = [param for param in params if not param.scalar]
    leading = arrays[: count_inputs(arrays)]
    if not any(param.written for param in leading):
        return []
    flow = data_flow(func)
    targets = {key(store.buffer) for store in stores_in(func.body) if flow(store.indices)}
    return [n for n, var in enumerate(func.params) if key(var) in targets and params[n] in leading]
