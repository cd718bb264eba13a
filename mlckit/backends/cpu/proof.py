"""Shows that a call on the CPU is safe, without making it: by the analyzer, then by a dry run."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from mlckit.backends import limits
from mlckit.backends.arrays import allocate_together, can_lend, guarded_copy
from mlckit.backends.base import Proof, ShowProgress
from mlckit.backends.cpu.native import UNOPTIMISED, CpuCode, this_processor
from mlckit.backends.interrupts import interruptibly
from mlckit.ir.evaluate import evaluate
from mlckit.ir.instrument.dry_run import DryRun, make_dry_run
from mlckit.ir.instrument.events import read_events
from mlckit.ir.instrument.rewriter import PIPELINE
from mlckit.ir.nodes import Node, constant, key
from mlckit.ir.program import Module
from mlckit.ir.signature import symbol_values
from mlckit.records.findings import Unsupported
from mlckit.records.params import Array


def proof_of(module: Module, given: int) -> Proof | None:
    """The test for calls with `given` arguments. None if it takes a real run to know."""
    try:
        events = read_events(module)
    except Unsupported:
        return None
    if not events.is_complete:
        return None
    if (dry_run := make_dry_run(events, given)) is None:
        return Proof(lambda *_: True, reads_sizes=False, reads_data=False)
    passes = _CompiledDryRun(module, dry_run).passes
    return Proof(passes, reads_sizes=bool(dry_run.sizes), reads_data=bool(dry_run.inputs))


class _CompiledDryRun:
    def __init__(self, module: Module, dry_run: DryRun) -> None:
        func = module["main"]
        self._values = partial(symbol_values, func)
        self._sizes = list(map(key, dry_run.sizes))
        self._inputs = [func.params[position] for position in dry_run.inputs]
        self._dry_run = dry_run
        runs_once = not (dry_run.sizes or dry_run.inputs)
        is_small = all((constant(n) or 0) < limits.SHORT_RUN for n in dry_run.lengths)
        options = UNOPTIMISED if runs_once and is_small else {"opt-level": 1}
        self._code = CpuCode(dry_run.module, this_processor(), PIPELINE, **options)

    def passes(self, arrays: Sequence[Array], is_repeat: bool, show_progress: ShowProgress) -> bool:
        numbers = {symbol: value.value for symbol, (_, value) in self._values(arrays).items()}
        sizes = [numbers.get(symbol) for symbol in self._sizes]
        inputs = [arrays[position] for position in self._dry_run.inputs]
        if None in sizes or not all(map(partial(_fits, numbers), self._inputs, inputs)):
            return False
        length = 1
        if not is_repeat or self._dry_run.data_needs_arrays:
            length = max([1, *(int(evaluate(each, numbers)) for each in self._dry_run.lengths)])
        inputs = [array if can_lend(array) else guarded_copy(array) for array in inputs]
        arrays = [*inputs, *allocate_together([((length,), "int64")] * 2)]
        call = self._code.bind([*map(np.asarray, [int(is_repeat), *sizes]), *arrays])
        if is_repeat:  # which takes less time than the kernel
            return not call()
        return not interruptibly(call, lambda: show_progress(None))


def _fits(numbers: Mapping[int, int], param: Node, array: Array) -> bool:
    shape = tuple(evaluate(size, numbers) for size in param.shape)
    return array.shape == shape and array.dtype == str(param.dtype)
