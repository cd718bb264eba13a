"""Rules for errors whose message alone gives the cause.

Each row of a table holds a pattern for TVM's message, the cause and the advice. `text_rule`
describes the placeholders in them.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from mlckit.explanations import Mistake, Phase, Rule, rule, text_rule
from mlckit.explanations.site import Explanation, Site, frames, reason_lines
from mlckit.ir.records import describe

_NOT_YET_KNOWN = (
    "Python is asked whether something is true, which is known only when the program runs."
)


_SCRIPT_MESSAGES = (
    (
        r"<class 'ellipsis'>",
        "It is not attempted yet: the template's `...` is still there.",
        "Replace the `...` with your own code.",
    ),
    (
        r"kinds\.size\(\) == bindings\.size\(\) \((\d+) vs\. (\d+)\)",
        "T.axis.remap is given {0} letters for {1} loops.",
        'Give one letter for each loop: "S" for spatial, or "R" for reduce.',
    ),
    (
        r"Unknown axis kind: (.)",
        '"{0}" is not a kind of axis.',
        'Use "S" for spatial, or "R" for reduce.',
    ),
    (
        r"Only Var is supported in T\.axis\.remap|Variable is not bound to a loop|Unable to find "
        r"the loop",
        "T.axis.remap takes plain loop variables only.",
        "For anything else, write T.axis.spatial(extent, value) or T.axis.reduce(extent, value).",
    ),
    (
        r"multiple types of integer divisions",
        "`/` on integers has no single meaning in TVM.",
        "Write `//` for an index. For a fraction, convert to a float first.",
    ),
    (
        r"does not support statement s_tir|only for s_tir",
        "A function with blocks has to say so in its decorator.",
        "Write @T.prim_func(s_tir=True). Leave check_well_formed on.",
    ),
    (
        "Cannot use and / or / not",
        _NOT_YET_KNOWN,
        "Use T.if_then_else(condition, a, b), T.max or T.min.",
    ),
    ("Duplicate vars assigned", "One name is on the left twice.", "Give each its own name."),
    (
        r"Duplicate (?:block )?(init|read|write|predicate)",
        "A block can have only one {0} declaration.",
        "Merge the two, or delete one.",
    ),
    (
        r"Consequential assignments",
        "TVMScript does not take `a = b = c`.",
        "Write one assignment a line.",
    ),
    (
        r"Invalid type for buffer (reads|writes)",
        "T.{0} takes parts of buffers, and not their bare names.",
        "Index each, as in T.{0}(A[vi, 0:n]), or leave the line out and TVM works it out.",
    ),
    (
        r"argument #1 when calling: `script\.ir_builder\.tirx\.BufferStore",
        "An element holds one number, but the right side is not one.",
        "Store a number, such as T.float32(0), or an expression of elements.",
    ),
    (
        "Expected Python bool or TIR bool",
        "The condition is not a comparison.",
        "Compare one element, as in A[vi] > 0.",
    ),
    (
        "'Array' object is not callable",
        "A shape is a list, and cannot be called.",
        "Index it with square brackets, as in A.shape[0].",
    ),
    (
        "not supported in expression subscriptions",
        "A Relax tensor does not have NumPy's indexing.",
        "Use R.reshape to add dimensions, or R.strided_slice to take a part.",
    ),
    (
        "Visitor of AST node is not implemented",
        "TVMScript is a small part of Python, and does not have this statement.",
        "Move it out of the function.",
    ),
    (
        r"must have a return value",
        "A Relax function has to return its result.",
        "End it with `return` and the result, after the dataflow block.",
    ),
    (
        r"Function must be decorated",
        "A function in a module has no decorator.",
        "Put @R.function or @T.prim_func(s_tir=True) above it.",
    ),
    (
        r"Function I\.GlobalVar\(\"(\w+)\"\) has type .*R\.Tuple, False\)",
        "{0} is TensorIR, which fills in an output, so Relax cannot call it as it is.",
        "Write R.call_tir(Module.{0}, (inputs,), out_ty=R.Tensor(shape, dtype)).",
    ),
)


_SIGNATURE = r"when calling:\s*`(\w+)\((.*)\)`"
_PARAMETER = re.compile(r"(\w+): (?:Tensor\(\[(.*?)\], (\w+)\)|(\w+))")
_CALL_MESSAGES = (
    (
        r"Device API (\w+) is not enabled",
        "TVM cannot use a {0} device here.",
        'mk.build(program, "gpu") falls back on the simulator. `mlckit doctor` says what is '
        "missing.",
    ),
    (
        r"Module has no function '(\w+)'",
        'The compiled module has no function "{0}".',
        'A function goes by its name in the IRModule, or its "global_symbol". Often that is '
        '"main".',
    ),
    (
        r"Reductions are only allowed at the top level",
        "A reduction such as te.sum must be the whole of its te.compute.",
        "Do the rest in a second te.compute.",
    ),
    (
        r'IsArg\(tensor\).*?PlaceholderOp\(name="(\w+)"',
        "The placeholder {0} is used, but is not among the function's parameters.",
        "List every input before the outputs, as in te.create_prim_func([{0}, ..., C]).",
    ),
    (
        r"Cannot use and / or / not",
        _NOT_YET_KNOWN,
        "Use te.if_then_else, te.max or te.min, and te.all or te.any in place of and, or.",
    ),
    (
        "must be a PrimFunc or IRModule, but got <class '.*Schedule'>",
        "TVM compiles a module, but is given the schedule itself.",
        "Pass sch.mod.",
    ),
    (
        "emit_func_output must be called",
        "The builder's function ends without a result.",
        "Call builder.emit_func_output(result) last in `with builder.function`, after the "
        "dataflow block.",
    ),
    (
        "no block is being built",
        "The builder has no open function here.",
        "Emit inside `with builder.function(...)`. Call emit_func_output last, after the "
        "dataflow block.",
    ),
    (
        "Relax function must have parameter",
        "The builder's function is not given its parameters.",
        'List them after its name, as in builder.function("main", [x, w]).',
    ),
    (
        "The type is not populated",
        "A Relax value is used before it has a type.",
        "Give an operator's result its own name first, through builder.emit if you use a builder. "
        'Give a variable a type, as in relax.Var("x", relax.TensorType(shape, "float32")).',
    ),
    (
        "only support te.tensor or",
        "emit_te is given a function that does not return a TE tensor.",
        "Pass a compute, such as topi.nn.relu. Emit a Relax operator with builder.emit.",
    ),
    (
        "shape is only available on a Var with BufferType",
        "A Relax variable is used as a TE tensor, but it has no .shape.",
        "Let the builder call a compute: builder.emit_te(compute, x). Its own shape is x.ty.shape.",
    ),
    (
        r'Cannot find global var "(\w+)" in the Module\s*candidates are: \[(.*)\]',
        'The module has no function "{0}".',
        "Use one of its own: {1}.",
    ),
    (
        r'Target kind "(.*?)" is not defined',
        'TVM has no target called "{0}".',
        'Its name for the CPU is "llvm", and for an NVIDIA GPU "cuda".',
    ),
    (
        r"(?:TensorIntrin|Function) ['`]([\w.]+)['`] (?:has already been|is already) registered",
        '"{0}" is registered already, as it is when a cell is run twice.',
        "Register it with override=True.",
    ),
    (
        "No builder in current scope",
        "This belongs in a TVMScript function, but is run as plain Python.",
        "Put it in a function that has @T.prim_func(s_tir=True) or @R.function above it.",
    ),
    (
        "EmitOutput has to be called inside",
        "emit_output marks a result of a dataflow block, but is called outside one.",
        "Indent it under `with builder.dataflow():`.",
    ),
    (r"seed must be in the range (\[.*\])", "TVM does not take that seed.", "Choose one in {0}."),
    (
        r"(?:use of undefined variable |In PrimFunc \w+ variables [(\[])(\w+)",
        "The program uses {0}, but no loop, axis or parameter gives it a value.",
        "If {0} is from te.reduce_axis, sum over it with te.sum(..., axis={0}). If it is a size, "
        "make it a dimension of one of the parameters.",
    ),
    (
        "A SeqStmt of length 1 is prohibited|An empty SeqStmt is prohibited",
        "A tirx.SeqStmt needs two or more statements, but is given fewer.",
        "For one statement, use that statement itself. For none, use tirx.Evaluate(0).",
    ),
    (
        "structural mutate result does not match the declared type",
        "A rule given to structural_map returns something that cannot take its node's place.",
        "Return a statement for a statement, and an expression for an expression. A Python number "
        "is neither: write T.int32(0) for 0, or tirx.const(0, node.ty.dtype) to keep the dtype.",
    ),
    (
        "Expected buffer index to be an integer",
        "A buffer is indexed with a float.",
        'Keep indices whole, with `//` for division, or convert with T.Cast("int32", x).',
    ),
    (
        r"Did you forget to bind\?|is directly accessed by host memory",
        "The target is a GPU, but some of the program is not inside loops bound to threads.",
        'Bind the outer loops of every block with sch.bind. mk.check(..., "gpu") names the block.',
    ),
)


_OPERAND_MESSAGES = (
    (
        "must have the same datatype|same dtype|requires the input tensor to have float",
        'Convert an operand, as with astype(x, "float32"), or declare it with that dtype.',
    ),
    (
        "Matmul requires",
        "The last dimension of the first must equal the rows of the second. Check their order, or "
        "turn one with permute_dims.",
    ),
    (
        "not broadcastable",
        "Shapes are lined up from the right, as in NumPy. Check the operands, or give one some "
        "dimensions of 1 with reshape.",
    ),
    ("Reshape expects", "Keep the number of elements."),
    (r"axis -?\d+ is out of range", "Choose an axis in that range. -1 is the last."),
    (
        r"channel size of the data|to be \d+-dim(ensional)? tensor",
        "Data is (batch, channels, height, width), and a filter (out, in, height, width). Check "
        "the operands' order, and their shapes.",
    ),
)


_SCHEDULE_MESSAGES = (
    (
        r"Found +\d+ blocks with the name: (.*)",
        'Several blocks are called "{0}".',
        "Give each its own name, or keep the handle that the primitive which made it returned.",
    ),
    (
        "has init statement",
        'Block "{at.block.name}" is a reduction. Only a block that computes each element in '
        "one statement can be inlined.",
        "Use compute_at or reverse_compute_at to bring it and its neighbour together.",
    ),
    (
        "body of the inlined block should be",
        'Block "{at.block.name}" is not one plain assignment with an element of its own for '
        "each element that it reads or writes.",
        "Inline before splitting, or move the block with compute_at or reverse_compute_at.",
    ),
    (
        "TensorIntrin '.*' is not registered",
        "No intrinsic has that name.",
        "Check the name, or run tvm.s_tir.TensorIntrin.register(name, description, "
        "implementation).",
    ),
    (
        "is not allocated by a block",
        'Block "{at.block.name}" writes one of the function\'s parameters, whose memory the '
        "caller decides.",
        "Give it a buffer of its own, with cache_write.",
    ),
    (
        r"args\.size\(\) == initial_indices",
        "The lambda does not take one index for each dimension.",
        "Give it as many parameters as the buffer has dimensions.",
    ),
    (
        "can not be blockized",
        "Loop {at.loops[0].name} and those inside it do not make a tile: a coarser loop of some "
        "axis is among them.",
        "Reorder first, so that the tile's own loops are the innermost.",
    ),
    (
        "storage scope .* is invalid",
        "That is not a memory scope.",
        'Use "global", "shared" or "local".',
    ),
    (
        "Unknown threadscope",
        "That is not a GPU axis.",
        "Use blockIdx, threadIdx or vthread, with .x, .y or .z.",
    ),
    (
        "required to be positive",
        "Each factor for loop {at.loops[0].name} must be 1 or more.",
        "Use None for the one that TVM should work out.",
    ),
    (
        "Only one factor",
        "Only one factor for loop {at.loops[0].name} can be None.",
        "Give the others as numbers.",
    ),
    ("multiple times", "A loop is named more than once.", "Name each loop once, outermost first."),
    (
        "not under the same scope|not in a chain",
        "Loops {at.loops[0].name} and {at.loops[1].name} are not in one nest, one inside the "
        "other.",
        "Take them from one call to sch.get_loops. Two blocks' loops can have the same name.",
    ),
    (
        "does not know which function|Missing func_name|work_on",
        "The module has several functions, and the schedule does not know which is meant.",
        'Call sch.work_on("name") first, or pass func_name=.',
    ),
)


@dataclass
class FailedCall:
    """The subject of the rules that need only the message of a failed call to TVM."""

    phase = Phase.CALL
    error: Exception
    message: str
    place: str

    def explain(self, mistake: Mistake) -> Explanation:
        """Quote the student's line too, since a notebook shows this in place of the traceback."""
        return Explanation((mistake.cause, self.place, *mistake.advice.splitlines()))


@rule(Phase.CALL, _SIGNATURE)
def wrong_arguments(call: FailedCall, name: str, signature: str) -> Mistake | None:
    """Explain a compiled function that is called with the wrong number or kind of arrays."""
    parameters = _PARAMETER.findall(signature)
    arguments = (
        f.f_locals.get("args") for f in frames(call.error) if f.f_code.co_name == "__call__"
    )
    given: Any = next((args for args in arguments if isinstance(args, tuple)), None)
    headline = f"TVM refused the call to {name}({', '.join(each[0] for each in parameters)})."
    if count := re.match(r"Expected (\d+) arguments", call.message):
        got = "" if given is None else f", but was given {len(given)}"
        advice = "Outputs are arguments too: allocate them first, and pass them last."
        return Mistake(headline, f"It takes {count[1]} arguments{got}.\n{advice}")
    if not (position := re.search(r"argument #(\d+)", call.message)):
        return None
    parameter, shape, dtype, scalar = parameters[int(position[1])]
    if not (wrong := re.match(r"\w+ \w+\.(dtype|shape|ndim|strides)", call.message)):
        quoted = " ".join(re.sub(_SIGNATURE, "", call.message).split())
        return Mistake(headline, f"For {parameter}: {quoted}")
    actual = ""
    with suppress(AttributeError, TypeError):  # the argument is not an array, or was not found
        value = given[int(position[1])]
        actual = describe(value.dtype, tuple(value.shape))
    if wrong[1] == "strides" and actual.endswith(f"[{shape}]"):
        advice = "Pass a copy, from np.ascontiguousarray."
        return Mistake(headline, f"The elements of {parameter} are not side by side.\n{advice}")
    advice = "Check the arrays' shapes, and their order."
    if wrong[1] == "dtype":
        advice = (
            f'Convert the array with .astype("{dtype}"). NumPy makes float64 unless it is told.'
        )
    got = f", but is {actual}" if actual else ""
    return Mistake(
        headline, f"{parameter} should be {scalar or f'{dtype}[{shape}]'}{got}.\n{advice}"
    )


@rule(Phase.CALL, "source code|built-in class")
def no_source_text(call: FailedCall) -> Mistake | None:
    """Explain TVMScript that is defined where Python keeps no source, such as in `exec`."""
    if not isinstance(call.error, OSError | TypeError):
        return None
    cause = "TVMScript reads its own source text, which Python does not keep for this code."
    return Mistake(cause, "Define it in a file or a plain cell, without %%time or exec.")


def _operand_rule(pattern: str, advice: str) -> Rule:
    """Return a rule that adds advice to TVM's own reason, which already gives the shapes."""

    def find(site: Site, *_: str) -> Mistake | None:
        return Mistake(" ".join(reason_lines(site.error)), advice) if site.inside else None

    return Rule(Phase.SOURCE, pattern, find)


SCRIPT_RULES = [text_rule(Phase.SCRIPT, *row) for row in _SCRIPT_MESSAGES]
SCHEDULE_RULES = [text_rule(Phase.SCHEDULE, *row) for row in _SCHEDULE_MESSAGES]


OPERAND_RULES = [_operand_rule(*row) for row in _OPERAND_MESSAGES]
CALL_RULES = [wrong_arguments, no_source_text]
CALL_RULES += [text_rule(Phase.CALL, *row) for row in _CALL_MESSAGES]
