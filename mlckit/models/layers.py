"""Compares a model with a PyTorch network, and finds where wrong results first go wrong.

A model may have any names, layout and fusion, so its kernels cannot be paired with a network's
layers by structure. They are paired by value. Each tensor on either side is reduced to a short
sketch, and a layer is right if some kernel gives the same sketch. A layer that the model has fused
away is right if a later one that depends on it is.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from operator import getitem
from typing import Any

import numpy as np
import tvm
from tvm import relax

from mlckit.core.backend import Call
from mlckit.core.check_job import Results
from mlckit.core.checker import Checker
from mlckit.core.comparison import distance, is_float
from mlckit.core.guard import Stage
from mlckit.core.jobs import RunRequest, reporting_own_errors, run_optional_job
from mlckit.core.report import Report
from mlckit.core.wire import THIS_PROCESS
from mlckit.ir import program as programs
from mlckit.ir.findings import Finding
from mlckit.ir.nodes import Node, is_call
from mlckit.ir.program import Module
from mlckit.ir.records import Array
from mlckit.models.pytorch import (
    Network,
    Operator,
    as_array,
    as_tensor,
    describe,
    export,
    for_inference,
    run_operators,
)
from mlckit.models.rewriting import find_in_graphs, rewrite
from mlckit.models.run import KernelByKernel, LegalizedModel

_SKETCH_LENGTH = 61  # a prime, so that no axis of a tensor lines up with it
_EPSILONS = 250  # the relative distance within which two tensors count as the same
_TIMES_PYTORCHS_ERROR = 4
_MOST_DISTANCE = 0.01
_FUSED = "If the model fuses that layer with the next ones, the bug may be in any of them."
_TRAINING = (
    "The model calls batch_norm with training=True, which normalises by each batch's own "
    "statistics. With training=False, it is right. TVM's from_fx imports an eval-mode BatchNorm "
    "that way, and mk.from_torch does not."
)


class TorchReference:
    """A network as a NumPy function. Given float64 inputs, it uses float64 weights too."""

    def __init__(self, network: Network) -> None:
        self.network = network

    @cached_property
    def _in_float64(self) -> Network:
        return copy.deepcopy(self.network).double()

    def __call__(self, *arrays: Array) -> Any:
        is_wide = any(array.dtype == "float64" for array in arrays)
        results = _run(self._in_float64 if is_wide else self.network, arrays)
        return results[0] if len(results) == 1 else results

    def allowed_errors(self, inputs: Sequence[Array]) -> list[float]:
        """Return a multiple of PyTorch's own largest rounding error, for each output.

        A check learns how much rounding to allow from perturbing the float inputs. That tells it
        nothing about a network whose inputs are tokens.
        """
        wide = [array.astype(float) if is_float(array) else array for array in inputs]
        results = _run(self.network, inputs)
        try:
            pairs = zip(results, _run(self._in_float64, wide), strict=True)
        except RuntimeError:  # its `forward` insists on float32
            return [0.0] * len(results)
        gaps = (distance(*pair) for pair in pairs)
        return [_TIMES_PYTORCHS_ERROR * gap[np.isfinite(gap)].max(initial=0) for gap in gaps]


def _run(network: Network, inputs: Sequence[Array]) -> tuple[Array, ...]:
    with for_inference(network):
        return tuple(_arrays_in(network(*map(as_tensor, inputs))))


def _arrays_in(result: Any) -> Iterator[Array]:
    """Yield the tensors in a network's result as arrays, in the order of its exported graph."""
    if isinstance(result, Mapping | list | tuple):
        for part in result.values() if isinstance(result, Mapping) else result:
            yield from _arrays_in(part)
    elif hasattr(result, "numpy"):
        yield as_array(result)


def explain_model(checker: Checker, report: Report, model: Module, reference: Any) -> Report:
    """Add the first wrong layer, and any cause that a test confirms, to a report's wrong values."""
    wrong = [finding for finding in report.findings if finding.kind == "wrong-result"]
    if not wrong:
        return report
    explained = wrong[0]
    if isinstance(reference, TorchReference):
        checker.on_stage(Stage("looking for the first wrong layer"))
        if found := _first_wrong_layer(checker, model, reference):
            evidence = f"{found}\n{explained.evidence}"
            explained = replace(explained, evidence=evidence, advice=_FUSED)
    if _is_right_in_eval_mode(checker, model):
        explained = replace(explained, advice=_TRAINING, is_unexplained=False)
    findings = tuple(explained if each is wrong[0] else each for each in report.findings)
    return replace(report, findings=findings)


def _is_right_in_eval_mode(checker: Checker, model: Module) -> bool:
    """Return whether the model is wrong only because a batch_norm is in training mode."""

    def is_training(expr: Node) -> bool:
        return is_call(expr, "nn.batch_norm") and bool(expr.attrs.training)

    def in_eval_mode(builder: Any, call: Node) -> Node | None:
        if not is_training(call):
            return None
        kept = (getattr(call.attrs, name) for name in ("axis", "epsilon", "center", "scale"))
        return relax.op.nn.batch_norm(*call.args, *kept, training=False)

    if not any(map(is_training, find_in_graphs(model, tvm.ir.Call))):
        return False
    fixed = rewrite(model, in_eval_mode)
    once = replace(checker, case=replace(checker.case, seed=None), sanitize=False, explains=False)
    return once.report(programs.save(fixed)).ok


def _first_wrong_layer(checker: Checker, model: Module, reference: TorchReference) -> str | None:
    """Return a sentence on the first layer whose values the model does not compute, or None."""
    inputs = checker.case.inputs
    request = RunRequest(programs.save(model), checker.backend, inputs)
    messages = run_optional_job(checker.worker, sketch_values, request, checker.timeout)
    computed = [each.arrays for each in messages if isinstance(each, Results)]
    try:
        expected = _sketch_layers(reference.network, inputs)
    except ValueError:  # torch.export cannot record it
        return None
    if not computed or not computed[0]:
        return None
    sketches = np.stack(computed[0])
    floats = (array for array in checker.case.expected if array.dtype.kind == "f")
    epsilon = max([2.0**-23, *(float(np.finfo(array.dtype).eps) for array in floats)])
    allowed = min(_EPSILONS * epsilon, _MOST_DISTANCE)

    right: set[Operator] = set()
    for operator, layouts in reversed(expected.items()):
        distances = (np.linalg.norm(sketches - each, axis=1) for each in layouts)
        # The strict test keeps a tensor of zeros, which proves nothing, from matching.
        is_computed = any((each < allowed * np.linalg.norm(layouts[0])).any() for each in distances)
        if is_computed or _feeds(operator, right, expected):
            right.add(operator)
    first = next((each for each in expected if each not in right and expected[each][0].any()), None)
    if first is None:
        return None
    if first.target is getitem:  # it only takes one result of the operator that matters
        first = first.args[0]
    return f"The values first differ from PyTorch's in {describe(first)}, at {first.target}."


def _feeds(operator: Operator, right: set[Operator], expected: Mapping[Operator, Any]) -> bool:
    """Return whether a right value is computed from this one, perhaps through a tuple or a mask."""
    return any(
        user in right or (user not in expected and _feeds(user, right, expected))
        for user in operator.users
    )


def _sketch(array: Array) -> Array:
    """Return a few sums with random signs, whose distances estimate those of whole arrays."""
    signs = np.random.default_rng(array.size).choice([-1.0, 1.0], array.size)
    values = np.nan_to_num(array.astype(float).ravel(), nan=0, posinf=0, neginf=0)
    return np.bincount(np.arange(array.size) % _SKETCH_LENGTH, values * signs, _SKETCH_LENGTH)


def _sketch_layers(network: Network, inputs: Sequence[Array]) -> dict[Operator, list[Array]]:
    """Sketch each float tensor that depends on the network's inputs, and images in both layouts."""
    program = export(network, inputs)
    from_inputs = set(program.graph_signature.user_inputs)
    sketches = {}

    def visit(operator: Operator, values: Mapping[Operator, Any]) -> None:
        if any(node.name in from_inputs for node in operator.all_input_nodes):
            from_inputs.add(operator.name)
            if hasattr(values[operator], "numpy") and is_float(array := as_array(values[operator])):
                layouts = [array, np.moveaxis(array, 1, -1)] if array.ndim == 4 else [array]
                sketches[operator] = list(map(_sketch, layouts))

    run_operators(program, inputs, visit)
    return sketches


def sketch_values(request: RunRequest) -> Iterator[Stage | Results | Finding]:
    """The worker's job that runs a model, and sketches each float tensor that a kernel makes."""
    yield from reporting_own_errors(_sketches(request))


def _sketches(request: RunRequest) -> Iterator[Results]:
    module = programs.load(request.saved)
    model = KernelByKernel(LegalizedModel(module, request.backend.for_testing()))
    sketches = [_sketch(array) for array in request.inputs if is_float(array)]

    def run_kernel(name: str, call: Call, outputs: Sequence[Array]) -> Sequence[Array]:
        THIS_PROCESS.send(Stage(f'running the kernel "{name}"'))
        results = model.run_kernel(name, call, outputs)
        sketches.extend(_sketch(array) for array in results if is_float(array))
        return results

    model.run(request.call_of(module), run_kernel)
    yield Results(sketches)
