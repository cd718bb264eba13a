"""Asynchronous copies. One may land at any time from its start to its thread's wait for it."""

from dataclasses import replace

import numpy as np

from mlckit.simulator.machine import Machine, Pointer, Value
from mlckit.simulator.races import EVENTS, WRITE
from mlckit.simulator.storage import Copy


def start(m: Machine, target: Pointer, source: Pointer, size: int, copied: Value) -> None:
    """Copy `size` bytes for each thread. Where `copied` is false, fill them with zeros."""
    target, source = (_of_bytes(pointer, size) for pointer in (target, source))
    outer, value = m.mask, 0
    m.mask = m.narrow(m.wide(copied) != 0, True)
    if m.mask.count:
        m.require_alignment(source, "reads")
        value = m.load(*source)
    m.mask = outer
    pattern = m.store(*target, value)
    memory, indices = m.memories[target.place.memory], pattern.flat + target.offset
    columns = pattern.threads - m.batch.first
    m.copies.append(Copy(memory, indices, columns, m.committed[columns], m.event))
    if m.observer:
        m.observer.has_in_flight(m.copies)


def _of_bytes(pointer: Pointer, size: int) -> Pointer:
    first, count = pointer.place.steps[0], size // np.dtype(pointer.place.dtype).itemsize
    return pointer._replace(place=replace(pointer.place, steps=tuple(range(first, first + count))))


def commit(m: Machine) -> None:
    m.committed += m.mask.active


def wait(m: Machine, groups_left: int) -> None:
    """Let the active threads' copies land, but for those of their last `groups_left` groups."""
    flying = []
    for copy in m.copies:
        columns = copy.columns
        lands = m.mask.active[columns] & (copy.groups < m.committed[columns] - groups_left)
        # Other threads may rely on it only after a barrier that follows this wait.
        claims = (m.batch.first + columns[lands]) * EVENTS + m.event
        copy.memory.claim(copy.indices[lands], (0, copy.memory.data.size), claims, WRITE)
        if not lands.all():
            left = {name: getattr(copy, name)[~lands] for name in ("indices", "columns", "groups")}
            flying.append(replace(copy, **left))
    m.copies = flying
    if m.observer:
        m.observer.has_in_flight(m.copies)


def wait_for_all(m: Machine) -> None:
    commit(m)
    wait(m, 0)
