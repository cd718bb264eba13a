"""Programs that several tests share."""

import numpy as np
from tvm import te
from tvm.script import tirx as T


def mm_relu(m=16, n=16, k=16):
    @T.prim_func(s_tir=True)
    def main(
        A: T.Buffer((m, k), "float32"),
        B: T.Buffer((k, n), "float32"),
        C: T.Buffer((m, n), "float32"),
    ):
        Y = T.sblock_alloc_buffer((m, n), "float32")
        for i, j, k in T.grid(A.shape[0], B.shape[1], A.shape[1]):
            with T.sblock("Y"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                with T.init():
                    Y[vi, vj] = T.float32(0)
                Y[vi, vj] = Y[vi, vj] + A[vi, vk] * B[vk, vj]
        for i, j in T.grid(m, n):
            with T.sblock("C"):
                vi, vj = T.axis.remap("SS", [i, j])
                C[vi, vj] = T.max(Y[vi, vj], T.float32(0))

    return main


def mm_relu_reference(a, b):
    return np.maximum(a @ b, 0)


def matmul(m=16, n=16, k=16, dtype="float32"):
    A = te.placeholder((m, k), dtype, name="A")
    B = te.placeholder((k, n), dtype, name="B")
    r = te.reduce_axis((0, k), name="k")
    return [A, B, te.compute((m, n), lambda i, j: te.sum(A[i, r] * B[r, j], axis=r), name="C")]


def elementwise(rule, shape=(8, 12), dtype="float32", name="B"):
    """B = rule(A, *indices)"""
    A = te.placeholder(shape, dtype, name="A")
    return [A, te.compute(shape, lambda *index: rule(A, *index), name=name)]


def chain(n=12):
    """Three elementwise stages: B, C and D."""
    A = te.placeholder((n, n), name="A")
    B = te.compute((n, n), lambda i, j: A[i, j] * 2, name="B")
    C = te.compute((n, n), lambda i, j: B[i, j] + 1, name="C")
    return [A, te.compute((n, n), lambda i, j: C[i, j] * C[i, j], name="D")]


def chain_reference(a):
    return (a * 2 + 1) ** 2


def blur(n=12):
    """A padded copy P, a stage Q, then a three-point window over Q's rows."""
    A = te.placeholder((n, n), name="A")
    P = te.compute(
        (n + 2, n), lambda i, j: te.if_then_else(te.all(i >= 1, i <= n), A[i - 1, j], 0.0), name="P"
    )
    Q = te.compute((n + 2, n), lambda i, j: P[i, j] * 3, name="Q")
    r = te.reduce_axis((0, 3), name="r")
    return [A, te.compute((n, n), lambda i, j: te.sum(Q[i + r, j], axis=r), name="C")]


def blur_reference(a):
    q = np.pad(a, ((1, 1), (0, 0))) * 3
    return q[:-2] + q[1:-1] + q[2:]


def tile(sch):
    """A right schedule of mm_relu, in six steps."""
    i, j, k = sch.get_loops("Y")
    j_0, j_1 = sch.split(j, factors=[None, 8])
    sch.reorder(j_0, k, j_1)
    sch.reverse_compute_at("C", j_0)
    sch.parallel(i)
    sch.vectorize(j_1)
    sch.decompose_reduction("Y", k)
    return sch
