"""The tensor-core instructions.

A fragment is a small matrix that a warp's 32 threads hold together.

For WMMA, CUDA does not say which thread moves which element. Here each lane takes 16 bytes of one
row, as `ldmatrix` does, and a larger tile takes several requests of whole rows.

PTX's `ldmatrix` and `mma` work on 8 × 8 matrices of 16-bit floats. Lane `4 r + c` holds elements
`2 c` and `2 c + 1` of row `r` in one register. Larger operands are several such matrices (PTX ISA,
"Matrix Fragments for mma.m16n8k16 with floating point type").
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from mlckit.gpu.records import WARP, bytes_of
from mlckit.gpu.simulator.machine import Machine, Pointer, Value
from mlckit.gpu.simulator.memory import Fragments
from mlckit.gpu.simulator.values import load_through, reinterpret
from mlckit.ir.records import Array

# What a tile's address and its stride must be multiples of (the CUDA C++ Programming Guide, on
# load_matrix_sync).
_START_BYTES = 32
_ROW_BYTES = 16

TENSOR_CORE_VERB = "tensor-core step"  # what a bug's thread was doing


_SIDE = 8  # of the matrices in PTX's `ldmatrix` and `mma`


def fill_fragment(m: Machine, where: Pointer, *sizes_index_value: Value) -> None:
    """Set every element of a fragment to one value."""
    *sizes, index, value = sizes_index_value
    _set(m, where, sizes, index, _same_in_warp(m, value, "value")[:, None, None])


def load_fragment(m: Machine, where: Pointer, *rest: Value) -> None:
    """Load a tile from memory into a fragment. `rest` is m, n, k, index, source, stride, layout."""
    *sizes, index, source, stride, layout = rest
    rows, columns = _shape(m, where, sizes, layout)
    tile = np.empty((len(_whole_warps(m)), rows, columns), source.place.dtype)
    for pointer, places in _requests(m, source, rows, columns, stride, "reads"):
        pieces = m.mask.take(m.load(*pointer))
        tile[places] = pieces.T.reshape(len(tile), WARP, -1)
    _set(m, where, sizes, index, tile if layout == "row_major" else tile.swapaxes(1, 2))


def store_fragment(m: Machine, where: Pointer, *rest: Value) -> None:
    """Store a fragment to a tile in memory. `rest` is m, n, k, index, target, stride, layout."""
    *sizes, index, target, stride, layout = rest
    rows, columns = _shape(m, where, sizes, layout)
    tile = _get(m, where, index)
    tile = tile if layout == "row_major" else tile.swapaxes(1, 2)
    for pointer, places in _requests(m, target, rows, columns, stride, "writes"):
        pieces = tile[places].reshape(m.mask.count, -1)
        m.store(*pointer, m.mask.spread(pieces.T))


def multiply_fragments(m: Machine, result: Pointer, index: Value, *operands: Value) -> None:
    """Compute `result = a @ b + c`. The products are exact, and their sum is rounded once."""
    a, b, c = (_get(m, *operands[n : n + 2]) for n in (0, 2, 4))
    m.tensor_products += len(c)
    exact = np.int64 if c.dtype.kind == "i" else np.float64
    _set(m, result, [*c.shape[1:], 0], index, a.astype(exact) @ b.astype(exact) + c)


def load_matrices(m: Machine, pointer: Pointer, count: int, transposed: bool) -> Value:
    """Run `ldmatrix` for `count` matrices. Lane `8 n + r` points at row `r` of matrix `n`."""
    _whole_warps(m)
    with m.only(m.batch.lanes < count * _SIDE):
        rows = load_through(m, pointer, "shared", "uint16", _SIDE)
    matrices = rows.T.reshape(-1, 4, _SIDE, _SIDE)[:, :count]
    return reinterpret(_as_pairs(matrices.swapaxes(2, 3) if transposed else matrices), "uint32")


def multiply_registers(m: Machine, a: Value, b: Value, c: Value, dtype: str, depth: int) -> Value:
    """Run `mma`: return `a @ b + c` in float32, for a of 16 × `depth` and b of `depth` × 8."""
    m.use_taint("multiplies it")
    _whole_warps(m)
    steps = depth // _SIDE
    left = _as_matrices(reinterpret(m.wide(a, 2 * steps), dtype).astype(np.float64))
    right = _as_matrices(reinterpret(m.wide(b, steps), dtype).astype(np.float64))
    # The registers of a go down its rows first. Those of b hold its columns.
    products = np.einsum("wsirk,wsck->wirc", left.reshape(-1, steps, 2, _SIDE, _SIDE), right)
    return _as_pairs(products) + c


def _shape(
    m: Machine, where: Pointer, sizes: list[int], layout: str = "row_major"
) -> tuple[int, int]:
    """Return a fragment's rows and columns, given the product's sizes m, n and k.

    They are swapped for a tile that is stored in a column-major layout.
    """
    rows, columns, depth = sizes
    shapes = {"wmma.matrix_a": (rows, depth), "wmma.matrix_b": (depth, columns)}
    shape = shapes.get(m.fragments[where.place.memory].scope, (rows, columns))
    return shape if layout == "row_major" else shape[::-1]


def _whole_warps(m: Machine) -> Array:
    """Return the numbers of the active warps. Stops the run if a warp is only partly active."""
    lanes = m.mask.active.reshape(-1, WARP)
    absent = lanes.any(axis=1, keepdims=True) & ~lanes
    if absent.any():
        column = absent.argmax()
        if m.batch.everyone.active[column]:
            raise m.stop("absent-lane", column, TENSOR_CORE_VERB)
        raise m.stop("partial-warp", column - 1, TENSOR_CORE_VERB)
    return np.flatnonzero(lanes[:, 0])


def _same_in_warp(m: Machine, value: Value, what: str) -> Array:
    """Return an argument's value for each active warp. Stops the run if its lanes disagree."""
    warps = _whole_warps(m)
    values = m.wide(value).reshape(-1, WARP)
    m.forbid((values != values[:, :1]).ravel(), "lanes-disagree", detail=what)
    return np.asarray(values[warps, 0])


def _requests(
    m: Machine, pointer: Pointer, rows: int, columns: int, stride: Value, verb: str
) -> Iterator[tuple[Pointer, Any]]:
    """Check a tile's alignment, and yield each request that moves it.

    A request is the lanes' pointer into memory, and the index of the tile's part that it covers.
    """
    place = pointer.place
    itemsize = bytes_of(place.dtype)
    starts = _same_in_warp(m, pointer.start, "address") + pointer.offset + place.steps[0]
    strides = _same_in_warp(m, stride, "stride")
    memory = m.memories[place.memory]
    first_byte = memory.first * memory.data.itemsize
    for kind, values, wrong in (
        ("fragment-stride", strides, strides * itemsize % _ROW_BYTES != 0),
        ("fragment-start", starts, (first_byte + starts * itemsize) % _START_BYTES != 0),
    ):
        if wrong.any():
            n = wrong.argmax()
            m.report(
                kind,
                _whole_warps(m)[n] * WARP,
                verb,
                buffer=memory.name,
                index=int(values[n]),
                size=itemsize,
            )
    each = min(rows * columns // WARP, _ROW_BYTES // itemsize)
    steps = tuple(range(place.steps[0], place.steps[0] + each))
    lanes = m.batch.lanes
    pieces = rows * columns // each
    for first in range(0, pieces, WARP):
        if pieces == WARP:
            piece, row = np.divmod(lanes, rows)
        else:
            row, piece = np.divmod(first + lanes, columns // each)
        key = "tile", id(pointer.start), rows, columns, each, first, int(strides[0])
        if key not in m.cache or np.ndim(stride):  # the same start, so that its pattern is reused
            m.remember(key, (pointer.start, pointer.start + row * stride + piece * each))
        places = ..., row[:WARP, None], piece[:WARP, None] * each + np.arange(each)
        yield Pointer(replace(place, steps=steps), m.cache[key][1], pointer.offset), places


def _select(m: Machine, fragments: Fragments, index: Value, verb: str) -> tuple[Array, Array]:
    """Return the bounds-checked (warps, fragments) index of a fragment in each active warp."""
    indices = _same_in_warp(m, index, "fragment")
    count = fragments.defined.shape[1]
    named = m.wide(index)
    outside = (named < 0) | (named >= count)
    m.forbid(outside, "no-such-fragment", verb, buffer=fragments.name, index=named, size=count)
    return _whole_warps(m), indices


def _set(m: Machine, where: Pointer, sizes: list[int], index: Value, tiles: Array) -> None:
    """Write a matrix into one fragment of each active warp."""
    m.use_taint("stores it")
    fragments = m.fragments[where.place.memory]
    fragments.cut_into(_shape(m, where, sizes))
    chosen = _select(m, fragments, index, "writes")
    fragments.data[chosen] = tiles
    fragments.defined[chosen] = True


def _get(m: Machine, where: Pointer, index: Value) -> Array:
    """Return one fragment of each active warp, with the shape (warps, rows, columns)."""
    fragments = m.fragments[where.place.memory]
    if fragments.defined.size:
        chosen = _select(m, fragments, index, "reads")
        if fragments.defined[chosen].all():
            return np.asarray(fragments.data[chosen])
    raise m.stop("empty-fragment", m.mask.columns[0], "reads", buffer=fragments.name)


def _as_matrices(pairs: Array) -> Array:
    """Rearrange registers of shape (2 × matrices, threads) to (warps, matrices, 8, 8)."""
    by_lane = pairs.reshape(-1, 2, pairs.shape[1] // WARP, _SIDE, 4)
    return by_lane.transpose(2, 0, 3, 4, 1).reshape(by_lane.shape[2], -1, _SIDE, _SIDE)


def _as_pairs(matrices: Array) -> Array:
    """Rearrange (warps, matrices, 8, 8) to registers of shape (2 × matrices, threads)."""
    by_lane = matrices.reshape(len(matrices), -1, _SIDE, 4, 2)
    return by_lane.transpose(1, 4, 0, 2, 3).reshape(-1, len(matrices) * WARP)
