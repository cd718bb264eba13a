"""Compares a program's parameters with the arrays that it is given and must produce."""

from collections.abc import Sequence
from typing import Any

from mlckit.ir.program import Array, Param, describe
from mlckit.report import Finding


def mismatch(
    params: Sequence[Param], inputs: Sequence[Array], outputs: Sequence[Any]
) -> Finding | None:
    """Each of `outputs` is a shape, and a dtype or None."""
    wanted = [(array.shape, array.dtype.name) for array in inputs]
    wanted += [(tuple(shape), dtype) for shape, dtype in outputs]
    if len(params) != len(wanted):
        return Finding(
            "signature",
            f"The program has {_count(len(params), 'parameter')} "
            f"({', '.join(param.name for param in params)}), but the reference takes "
            f"{_count(len(inputs), 'input')} and gives {_count(len(outputs), 'output')}.\n"
            "List the inputs first and the outputs last. Make any other buffer with "
            "T.sblock_alloc_buffer; in Tensor Expression, leave it out of the list.",
        )
    given, results = params[: len(inputs)], params[len(inputs) :]
    if any(param.written for param in given) and not any(param.written for param in results):
        written = ", ".join(param.name for param in given if param.written)
        return Finding(
            "signature",
            f"The program writes {written}, "
            f"but its output is {', '.join(p.name for p in results)}.\n"
            "List the inputs first and the outputs last, and store the result in the output.",
        )
    for position, (param, (shape, dtype)) in enumerate(zip(params, wanted, strict=True)):
        is_input = position < len(inputs)
        scalar_result = not is_input and shape == () and set(param.shape) == {1}
        if (param.shape != shape and not scalar_result) or dtype not in (None, param.dtype):
            return Finding(
                "signature",
                f"{'Input' if is_input else 'Output'} {param.name} is declared "
                f"{describe(param.dtype, param.shape)}, but should be "
                f"{describe(dtype or param.dtype, shape)}.\n"
                "Check its shape and dtype, and the order of the parameters.",
            )
    return None


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
