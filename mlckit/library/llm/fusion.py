"""Fuses all the kernels of a decoder layer into one, which keeps their loops and schedules.

Between two kernels, the virtual machine allocates a tensor and checks every argument. In a decoding
step that is slow, because the weights that stream past push the machine's own code and data out of
the cache. TVM's FuseTIR does the same job, but fails on a kernel that updates tensors in place.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, s_tir, tirx
from tvm.script import tirx as T

from mlckit.ir.nodes import Node, constant, key, substitute
from mlckit.ir.program import Module, callee_of, function_names
from mlckit.ir.records import Array
from mlckit.library.legalize import as_scheduled
from mlckit.models.rewriting import rewrite
from mlckit.models.run import VirtualMachine, updated_by

_PREFETCH_BYTES = 512  # how far ahead of its loads a product asks for weights


class FusedDecoder:
    """A fused decoder on this machine's CPU, which is called without a `Kernel`'s checks.

    Those would go through hundreds of weights for each token.
    """

    def __init__(self, module: Module, llvm: Any, weights: Mapping[str, Array]) -> None:
        module = with_fused_layer(module)
        if constant(module["main"].ret_ty.shape[0]) == 1:  # a batch is limited by arithmetic
            module = _with_prefetches(module)
        self._machine = VirtualMachine(module, llvm, tvm.cpu(), frozenset())
        self._weights = list(weights.values())

    def bind(self, **caches: Array) -> Callable[[Array], Array]:
        """Return the function from token ids to the decoder's result, on these caches."""
        main = self._machine.with_last_inputs([*caches.values(), *self._weights])
        return lambda ids: np.from_dlpack(main(tvm.runtime.tensor(ids)))


def with_fused_layer(module: Module) -> Module:
    """Return the decoder with one kernel call for each call of its function `layer`."""
    layer = module.get_global_var("layer")
    kernel, updated = _as_one_kernel(module[layer], module)

    builder = relax.BlockBuilder(module)
    layer_kernel = builder.add_func(as_scheduled(kernel), "fused_layer")

    def call_the_kernel(builder: Any, call: Node) -> Node | None:
        if not isinstance(call, tvm.ir.Call) or not call.op.same_as(layer):
            return None
        types = [call.ty, *(call.args[n].ty for n in updated)]
        fused = relax.call_tir_inplace(layer_kernel, list(call.args), [-1, *updated], types)
        return builder.emit(fused)[0]

    return relax.transform.DeadCodeElimination()(rewrite(builder.get(), call_the_kernel))


def _with_prefetches(module: Module) -> Module:
    """Make each tensor intrinsic ask for weights that a later one needs.

    This is done last, because the sanitizer cannot follow a pointer. A prefetch never faults, even
    past the end of an array.
    """

    def prefetching(block: Node) -> Node:
        if not block.match_buffers:
            return block
        ahead = block.match_buffers[0].buffer.access_ptr("r", offset=_PREFETCH_BYTES)
        prefetch = T.call_llvm_intrin("void", "llvm.prefetch", ahead, 0, 3, 1)
        body = tirx.SeqStmt([tirx.Evaluate(prefetch), block.body])
        regions = (block.iter_vars, block.reads, block.writes)
        return s_tir.SBlock(*regions, block.name_hint, body, match_buffers=block.match_buffers)

    for name in function_names(module):
        body = tvm_ffi.structural_map(module[name].body, (s_tir.SBlock, prefetching))
        module[name] = module[name].with_body(body)
    return module


def _as_one_kernel(graph: Node, module: Module) -> tuple[Node, list[int]]:
    """Join the bodies of a graph's kernels. Also return the positions of the inputs they update."""
    length = tirx.Var("length", "int32")  # the only size that varies

    def buffer_for(name: str, ty: Node) -> Node:
        shape = [constant(size) or length for size in ty.shape.values]
        return tirx.decl_buffer(shape, str(ty.dtype), name, layout=None)

    inputs = [buffer_for(param.name, param.ty) for param in graph.params]
    buffers: dict[int, Any] = dict(zip(map(key, graph.params), inputs, strict=True))
    allocated = []
    updated = []
    bodies = []
    for binding in graph.body.blocks[0].bindings:
        value = binding.value
        if isinstance(value, relax.Var):
            result = buffers[key(value)]
        elif isinstance(value, relax.TupleGetItem):
            result = buffers[key(value.tuple_value)][value.index]
        else:
            name = str(callee_of(value, module))
            arguments = [buffers[key(field)] for field in value.args[1].fields]
            if results := [arguments[n] for n in updated_by(value)]:
                updated += results
            else:
                types = getattr(value.ty, "fields", [value.ty])
                results = [buffer_for(name, ty) for ty in types]
                allocated += results
                arguments += results
            bodies.append(_body_on(module[name], arguments))
            result = results[0] if len(results) == 1 else results
        buffers[key(binding.var)] = result
    output = allocated.pop()
    root = s_tir.SBlock([], [], [], "root", tirx.SeqStmt(bodies), alloc_buffers=allocated)
    kernel = tirx.PrimFunc([*inputs, output], s_tir.SBlockRealize([], True, root))
    positions = [list(map(key, inputs)).index(key(buffer)) for buffer in updated]
    return kernel.with_attrs({"s_tir": True, "tirx.noalias": True}), positions


def _body_on(kernel: Node, buffers: list[Node]) -> Node:
    """Return a copy of a kernel's body that works on these buffers."""
    kernel = s_tir.renew_defs(kernel)
    replacements = {}
    for param, buffer in zip(kernel.params, buffers, strict=True):
        replacements[key(param)] = buffer
        sizes = zip(param.shape, buffer.shape, strict=True)
        replacements |= {key(own): size for own, size in sizes if isinstance(own, tirx.Var)}
    return substitute(kernel.body, replacements)
