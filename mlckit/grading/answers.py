"""The student's side of grading: call the answer, and hand back what it made as plain data.

A request has the answer's `id`, its `kind`, the `starter`'s fingerprint, and by kind the
`arguments`, the saved `start` module, or the `inputs` and `outputs` arrays. A reply has one of:

    module   the program, saved, with what it `refused`, `te`, `trace`, `start` and `steps`
    arrays   a NumPy answer's results, with its `inputs` afterwards and its `element_reads`
    blank    why this counts as not attempted
    failure  a finding's kind and message
"""

import inspect
import textwrap
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import numpy as np

from mlckit.checks.check import saved_steps
from mlckit.checks.errors.explain import explain, reason
from mlckit.files import how_to_install
from mlckit.grading.catalogue import Answer, fingerprint
from mlckit.ir import models
from mlckit.ir import program as programs
from mlckit.ir.recording import Schedule
from mlckit.ir.steps import read_steps

Request = dict[str, Any]
Reply = dict[str, Any]

_NOT_STARTED = "Not started yet. Replace the TODO in {}, and check again. Stuck? Try ex.hint()."


class _BadAnswer(Exception):
    """The answer ran, but gave the wrong kind of thing."""


def failure(kind: str, message: str) -> Reply:
    return {"failure": {"kind": kind, "message": message}}


def timed_out(name: str, seconds: float) -> Reply:
    return failure("timeout", f"{name} was stopped after {seconds:g} s.\nLook for an endless loop.")


def ask(answer: Answer, request: Request) -> Reply:
    name = request["id"]
    if programs.is_program(answer) or not callable(answer):
        return failure(
            "signature",
            f"The answer should be the function {name} itself, but is a {type(answer).__name__}.\n"
            "Pass the function without calling it, so that it can be tried at several shapes.",
        )
    if _is_starter(answer, request):
        return {"blank": _NOT_STARTED.format(name)}
    try:
        return _KINDS[request["kind"]](answer, request)
    except _BadAnswer as complaint:
        return failure("signature", f"{name} {complaint}")
    except MemoryError:
        return failure(
            "too-large", f"{name} ran out of memory.\nLook for a list or an array that grows."
        )
    except (Exception, SystemExit) as error:
        if isinstance(error, NotImplementedError) or "<class 'ellipsis'>" in str(error):
            return {"blank": f"Not finished yet: {name} still has a `...` or a TODO to fill in."}
        return failure(
            "error", f"{name} raised an error{_line_of(error, answer)}.\n{reason(error)}"
        )


def _is_starter(answer: Answer, request: Request) -> bool:
    with suppress(OSError, TypeError, SyntaxError):
        code = fingerprint(textwrap.dedent(inspect.getsource(answer)), request["id"])
        return code is not None and code == request["starter"]
    return False


def _line_of(error: BaseException, answer: Answer) -> str:
    frames = inspect.getinnerframes(error.__traceback__) if error.__traceback__ else []
    file = getattr(getattr(answer, "__code__", None), "co_filename", None)
    lines = [frame.code_context for frame in frames if frame.filename == file]
    line = lines[-1][0].strip() if lines and lines[-1] else ""
    return f" at:  {line}" if line and not line.startswith("@") else ""


def _call(answer: Answer, *arguments: Any) -> Any:
    try:
        inspect.signature(answer).bind(*arguments)
    except TypeError as error:
        advice = "Keep the parameters that the starter has."
        raise _BadAnswer(f"is called with {len(arguments)} arguments: {error}.\n{advice}") from None
    return answer(*arguments)


def _hand_over(program: Any, request: Request) -> Reply:
    if program is None:
        raise _BadAnswer("returned None.\nEnd it with `return` and the program.")
    insts = program.trace.insts if hasattr(program, "trace") and program.trace else ()
    reply: Reply = {"trace": [str(inst.kind.name) for inst in insts]}
    try:
        if request["model"]:
            if (model := models.pick_model(programs.as_module(program), None)) is None:
                raise ValueError("It should be a module with a Relax function called main.")
            return reply | {"module": programs.save(model)}
        module, name = programs.pick_function(program, None)
    except (TypeError, ValueError) as error:
        raise _BadAnswer(f"did not return one program.\n{error}") from None
    reply["module"] = programs.save(programs.isolate(module, name))
    reply["te"] = programs.made_by_te(module)
    if isinstance(program, Schedule):
        steps = saved_steps([step for step in read_steps(program) if step.func == name])
        reply["start"] = programs.save(programs.isolate(program.start, name))
        reply["steps"] = [asdict(step) for step in steps]
    return reply


def _program(answer: Answer, request: Request) -> Reply:
    reply = _hand_over(_call(answer, *request["arguments"]), request)
    return reply | {"refused": [_refuses(answer, bad) for bad in request["refuses"]]}


def _refuses(answer: Answer, arguments: list[Any]) -> bool:
    """In words of its own: an error from deep inside TVM does not count."""
    try:
        answer(*arguments)
    except (ValueError, AssertionError) as error:
        return bool(str(error)) and explain(error) is None
    except Exception:
        return False
    return False


def _module(answer: Answer, request: Request) -> Reply:
    if network := request.get("network"):
        arguments = [torch_model(network["layers"]), tuple(network["input_shape"])]
    else:
        arguments = [programs.load(request["start"])]
    return _hand_over(_call(answer, *arguments), request)


def torch_model(layers: Sequence[Any]) -> Any:
    try:
        import torch
    except ImportError as error:
        raise ImportError(f"This exercise needs PyTorch. {how_to_install('torch')}") from error
    modules = []
    for kind, arguments, weights in layers:
        modules.append(getattr(torch.nn, kind)(**arguments))
        modules[-1].load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
    return torch.nn.Sequential(*modules).eval()


def _schedule(answer: Answer, request: Request) -> Reply:
    sch = Schedule(programs.load(request["start"]))
    _call(answer, sch)
    if not read_steps(sch):
        return {"blank": "No steps yet. Apply primitives to the `sch` that the function is given."}
    return _hand_over(sch, request)


class _Counted(np.ndarray[Any, Any]):
    """An input that counts the single elements read from it, or from its rows."""

    reads: list[int] | None = None

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        if isinstance(item, _Counted):
            item.reads = self.reads
        elif self.reads is not None:
            self.reads[0] += 1
        return item

    def item(self, *index: Any) -> Any:
        if self.reads is not None:
            self.reads[0] += 1
        return super().item(*index)


def _numpy(answer: Answer, request: Request) -> Reply:
    """The answer fills in its last parameters if it has them, and otherwise returns its results."""
    reads = [0]
    inputs = [array.copy().view(_Counted) for array in request["inputs"]]
    for array in inputs:
        array.reads = reads
    fills = len(inspect.signature(answer).parameters) == len(inputs) + len(request["outputs"])
    outputs = [array.copy() for array in request["outputs"]] if fills else []
    result = _call(answer, *inputs, *outputs)
    if not fills:
        outputs = [np.asarray(part) for part in (result if isinstance(result, tuple) else [result])]
    if any(array.dtype.kind not in "iubf" for array in outputs):
        raise _BadAnswer(f"should return arrays of numbers, but returned {type(result).__name__}.")
    return {"arrays": outputs, "inputs": list(map(np.asarray, inputs)), "element_reads": reads[0]}


_KINDS = {"program": _program, "schedule": _schedule, "numpy": _numpy, "module": _module}
