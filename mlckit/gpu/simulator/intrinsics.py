"""The behaviour of atomics, asynchronous copies, and warp-wide and block-wide instructions.

`INTRINSICS`, at the end, maps each instruction's name to a function that takes the Machine and
then the call's arguments. The arguments were already checked against `gpu/instruction_set.py`.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from mlckit.gpu.instruction_set import SHUFFLES
from mlckit.gpu.records import WARP, Evaluate
from mlckit.gpu.simulator.machine import (
    BREAK,
    BY_NUMBER,
    CONTINUE,
    EXIT,
    REVERSED,
    Machine,
    Pointer,
    Value,
)
from mlckit.gpu.simulator.memory import EVENTS, WARPGROUP, WRITE, Copy
from mlckit.gpu.simulator.tensor_cores import (
    fill_fragment,
    load_fragment,
    load_matrices,
    multiply_fragments,
    multiply_registers,
    store_fragment,
)
from mlckit.gpu.simulator.values import (
    aligned,
    as_type,
    elements_covering,
    load_through,
    reinterpret,
    saturated,
    store_through,
    undefined,
)
from mlckit.ir.findings import Unsupported
from mlckit.ir.records import Array

_MAX_POLLS = 200


EVERY_LANE = 0xFFFFFFFF
IDLE_LANE = "an idle lane"  # in place of a buffer, as the source of an undefined value
_LANES = np.arange(WARP)
_COMBINE = {"sum": np.add, "max": np.fmax, "min": np.fmin}


def _atomic_add(m: Machine, pointer: Pointer, value: Value) -> Value:
    """Add a value to each thread's element, and return the previous values."""
    amounts = m.mask.take(m.wide(value))
    return _update(m, pointer, lambda old, threads: old + amounts[threads])


def _atomic_cas(m: Machine, pointer: Pointer, expected: Value, value: Value) -> Value:
    """Store `value` where the element equals `expected`, and return the previous values."""
    wanted, new = (m.mask.take(m.wide(each)) for each in (expected, value))
    return _update(
        m, pointer, lambda old, threads: np.where(old == wanted[threads], new[threads], old)
    )


def _start_copy(
    m: Machine, target: Pointer, source: Pointer, size: int, read: Value, _: str
) -> None:
    """Start an asynchronous copy of `size` bytes for each thread.

    Only the first `read` bytes come from the source, and the rest are zeros. The values are stored
    at once, but reading them is a bug until the thread has waited for the copy.
    """
    amounts = m.wide(read)
    m.forbid((amounts < 0) | (amounts > size), "copy-size", index=amounts, size=size)
    staged = np.zeros((size, m.batch.size), np.uint8)
    for amount in np.unique(m.mask.take(amounts)):
        if amount:
            with m.only(amounts == amount):
                m.require_alignment(source, size, "reads")
                part = reinterpret(m.load(*elements_covering(m, source, int(amount))), "uint8")
                np.copyto(staged[:amount], part, where=m.mask.active)
    target = aligned(m, target, size, "writes")
    pattern = m.store(*target, reinterpret(staged, target.place.dtype))
    columns = pattern.threads - m.batch.first
    indices = pattern.flat + target.offset
    m.copies.append(Copy(pattern.memory, indices, columns, m.committed[columns], m.event))
    if m.observer:
        m.observer.on_copies(m.copies)


def _commit_copies(m: Machine) -> None:
    """Close each active thread's current group of asynchronous copies."""
    m.committed += m.mask.active


def _wait_for_copies(m: Machine, groups_left: int) -> None:
    """Complete the active threads' copies, except those in their last `groups_left` groups."""
    in_flight = []
    for copy in m.copies:
        columns = copy.columns
        lands = m.mask.active[columns] & (copy.groups < m.committed[columns] - groups_left)
        # Other threads may rely on it only after a barrier that follows this wait.
        claims = (m.batch.first + columns[lands]) * EVENTS + m.event
        copy.memory.claim(copy.indices[lands], (0, copy.memory.data.size - 1), claims, WRITE)
        if not lands.all():
            left = ~lands
            in_flight.append(
                Copy(copy.memory, copy.indices[left], columns[left], copy.groups[left], copy.event)
            )
    m.copies = in_flight
    if m.observer:
        m.observer.on_copies(m.copies)


def _wait_for_all_copies(m: Machine) -> None:
    _commit_copies(m)
    _wait_for_copies(m, 0)


def _active_mask(m: Machine) -> Array:
    return _lane_bits(m, m.mask.active).astype(np.uint32)


def _shuffle(
    m: Machine, mask: Value, value: Value, amount: Value, width: int, *_: int, way: str
) -> Value:
    """Return `value` from another lane for each thread.

    An inactive source lane taints the result.
    """
    masks = _require_lanes(m, mask, "shuffle")
    own = np.arange(m.batch.size)
    lane = m.batch.lanes
    first = lane - lane % width  # of its group
    amount = amount & (WARP - 1)  # the instruction reads only five bits of it
    moves = {"_down": lane + amount, "_up": lane - amount, "_xor": lane ^ amount}
    other = moves.get(way, first + amount % width)
    # A lane that asks another group keeps its own value, but xor may read an earlier group.
    is_allowed = (other < first + width) & ((other >= first) | (way == "_xor"))
    source = np.where(is_allowed, own - lane + other, own)
    taint = m.taint
    m.taint = None
    m.add_taint(~m.mask.active[source] | (masks >> source % WARP & 1 == 0), IDLE_LANE)
    if taint is not None:
        m.add_taint(taint[0][source], taint[1])
    return value[..., source] if np.ndim(value) and value.shape[-1] > 1 else value


def _reduce_warp(m: Machine, value: Value, how: str, width: int) -> Value:
    """Reduce a value over groups of `width` lanes with a butterfly of shuffles, as TVM does."""
    _require_lanes(m, EVERY_LANE, "warp reduction")
    while width := width // 2:
        own = m.taint
        value = _COMBINE[how](value, _shuffle(m, EVERY_LANE, value, width, WARP, way="_xor"))
        if own:
            m.add_taint(*own)
    return value


def _reduce_block(m: Machine, value: Value, how: str, warps: int, scratch: Pointer) -> Value:
    """Reduce a value over a block, as TVM's `cta_reduce` does.

    Each warp writes its result to `scratch`, the first warp reduces those, and all read the total.
    """
    value = m.wide(value)
    scratch = as_type(scratch, value.dtype)
    warp = m.batch.warps
    lane = m.batch.lanes

    def read(threads: Array, index: Value) -> Value:
        with m.only(threads):
            return m.load(scratch.place, scratch.start + index, scratch.offset)

    def write(threads: Array, index: Value, partial: Value) -> None:
        with m.only(threads):
            m.store(scratch.place, scratch.start + index, scratch.offset, partial)
        m.barrier("block")

    write(lane == 0, warp, _reduce_warp(m, value, how, WARP))
    partials = read((warp == 0) & (lane < warps), lane)  # the other lanes get 0
    if how != "sum":  # C++ makes an integer a float, to choose between it and an infinity
        is_integer = value.dtype.kind in "iub"
        padded = partials.astype(np.float32) if is_integer else partials
        padded = np.where(lane < warps, padded, -np.inf if how == "max" else np.inf)
        partials = saturated(padded, value.dtype.name) if is_integer else padded
    write((warp == 0) & (lane == 0), 0, _reduce_warp(m, partials, how, WARP))
    return read(m.mask.active, 0)


def _ballot(m: Machine, mask: Value, test: Value) -> Array:
    """Return, for each thread, the bit mask of the lanes in its warp for which `test` holds."""
    m.use_taint("votes on it")
    return _require_lanes(m, mask, "vote") & _lane_bits(m, m.mask.active & (m.wide(test) != 0))


def _reduce_lanes(m: Machine, mask: Value, value: Value, how: str) -> Array:
    """Return the sum or the minimum of a uint32 value over the lanes in `mask`."""
    m.use_taint("reduces it")
    masks = _require_lanes(m, mask, "warp reduction") & _active_mask(m)
    members = (masks[:, None] >> _LANES & 1).astype(bool)
    values = np.repeat(m.wide(value).astype(np.uint32).reshape(-1, WARP), WARP, axis=0)
    start = 0 if how == "sum" else EVERY_LANE
    return np.asarray(_COMBINE[how].reduce(values, axis=1, where=members, initial=start))


def _block_vote(m: Machine, test: Value, everyone: bool) -> Array:
    """Wait at a block barrier, and return whether `test` holds for all, or any, of the block."""
    m.use_taint("votes on it")
    m.barrier("block")
    decisive = m.mask.active & ((m.wide(test) != 0) != everyone)
    slots = m.batch.shape.slots
    return np.asarray(np.repeat(decisive.reshape(-1, slots).any(axis=1), slots) != everyone)


def _warp_barrier(m: Machine) -> None:
    _require_lanes(m, EVERY_LANE, "warp barrier")
    m.barrier("warp")


def _warpgroup_barrier(m: Machine, number: Value) -> None:
    """Run `bar.sync number, 128`, assuming that it joins the four warps of each warpgroup."""
    if m.batch.shape.threads % WARPGROUP:
        raise Unsupported(f"T.cuda.warpgroup_sync in a block of {m.batch.shape.threads} threads")
    m.barrier("warpgroup")


INTRINSICS: dict[str, Callable[..., Value]] = {
    "thread_return": partial(Machine.leave, how=EXIT),
    "break_loop": partial(Machine.leave, how=BREAK),
    "continue_loop": partial(Machine.leave, how=CONTINUE),
    **dict.fromkeys(("tvm_warp_activemask", "cuda.__activemask"), _active_mask),
    **{name: partial(_shuffle, way=way) for name, way in SHUFFLES.items()},
    "cuda.warp_reduce": _reduce_warp,
    "cuda.cta_reduce": _reduce_block,
    "cuda.ballot_sync": _ballot,
    "cuda.any_sync": lambda m, mask, test: _ballot(m, mask, test) != 0,
    "cuda.reduce_add_sync_u32": partial(_reduce_lanes, how="sum"),
    "cuda.reduce_min_sync_u32": partial(_reduce_lanes, how="min"),
    "cuda.syncthreads_and": partial(_block_vote, everyone=True),
    "cuda.syncthreads_or": partial(_block_vote, everyone=False),
    "cuda.warp_sync": _warp_barrier,
    "cuda.warpgroup_sync": _warpgroup_barrier,
    "cuda.thread_fence": lambda m: m.fences.append(m.event),
    "cuda.nano_sleep": lambda m, nanoseconds: None,
    "cuda.atomic_add": _atomic_add,
    "cuda.atomic_cas": _atomic_cas,
    "tvm_fill_fragment": fill_fragment,
    "tvm_load_matrix_sync": load_fragment,
    "tvm_store_matrix_sync": store_fragment,
    "tvm_mma_sync": multiply_fragments,
    "ptx.ld": load_through,
    "ptx.st": store_through,
    "ptx.ldmatrix": load_matrices,
    "ptx.mma": multiply_registers,
    "undefined": undefined,
    "copy": _start_copy,
    "ptx.cp_async_commit_group": _commit_copies,
    "ptx.cp_async_wait_group": _wait_for_copies,
    "ptx.cp_async_wait_all": _wait_for_all_copies,
}


def _arrivals(m: Machine) -> Array:
    """Return the positions of the active threads, in the order in which they reach an atomic."""
    threads = np.arange(m.mask.count)
    if m.order == BY_NUMBER:
        return threads
    if m.order == REVERSED:
        return threads[::-1]
    return np.random.default_rng(m.event).permutation(threads)


def _update(m: Machine, pointer: Pointer, updated: Callable[[Array, Array], Array]) -> Value:
    """Apply an atomic update for each active thread, and return the value that each one found.

    `updated(old, threads)` gives the new values. Threads with the same element go one at a time, so
    each round handles the threads that have the same rank in their element's queue.
    """
    memory, indices = m.locate_atomic(pointer)
    arrivals = _arrivals(m)
    by_element = arrivals[np.argsort(indices[arrivals], kind="stable")]
    ranks = np.arange(len(indices)) - np.searchsorted(indices[by_element], indices[by_element])
    by_rank = by_element[np.argsort(ranks, kind="stable")]
    found = np.empty(len(indices), memory.data.dtype)
    for threads in np.split(by_rank, np.cumsum(np.bincount(ranks))[:-1]):
        found[threads] = memory.data[indices[threads]]
        memory.data[indices[threads]] = updated(found[threads], threads)
    if not isinstance(m.trace[-1], Evaluate):
        m.signals.append(m.event)
        _detect_spinning(m, indices, found)
    return m.mask.spread(found)


def _detect_spinning(m: Machine, indices: Array, found: Array) -> None:
    """Stop the run if threads keep reading the same value in an open-ended loop.

    They are waiting for another thread, which cannot run because all threads are in lockstep.
    """
    seen = indices.tobytes() + found.tobytes() + m.mask.active.tobytes()
    before, count = m.polls.get(id(m.trace[-1]), (b"", 0))
    count = count + 1 if seen == before and m.open_loops else 0
    m.polls[id(m.trace[-1])] = seen, count
    if count >= _MAX_POLLS:
        shape = m.batch.shape
        others = shape.blocks * shape.threads > m.mask.count
        raise m.stop("waiting" if others else "waiting-alone", m.mask.columns[0])


def _lane_bits(m: Machine, threads: Array) -> Array:
    """Return, for each thread, the bit mask of the lanes of its warp that `threads` marks."""
    return np.repeat(threads.reshape(-1, WARP) @ (1 << _LANES), WARP)


def _require_lanes(m: Machine, mask: Value, what: str) -> Array:
    """Check that exactly the lanes in `mask` take part, and return each thread's mask."""
    masks = m.wide(mask).astype(np.int64) & EVERY_LANE
    m.forbid(masks >> m.batch.lanes & 1 == 0, "outside-mask", what, index=masks)
    missing = m.mask.take(masks & _lane_bits(m, m.running() & ~m.mask.active))
    if missing.any():
        first = (missing != 0).argmax()
        lane = (missing[first] >> _LANES & 1).argmax()
        raise m.stop("absent-lane", m.mask.columns[first] // WARP * WARP + lane, what)
    if np.ndim(mask):
        by_warp = masks.reshape(-1, WARP)
        named = (by_warp[:, :, None] >> _LANES & 1 == 1) & m.mask.active.reshape(-1, 1, WARP)
        disagrees = (named & (by_warp[:, :, None] != by_warp[:, None, :])).any(axis=2).ravel()
        m.forbid(disagrees, "masks-differ", what, index=masks)
    return masks
