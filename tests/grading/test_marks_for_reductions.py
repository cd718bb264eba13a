"""Lazy answers to the kernels by hand lose marks, and unusual ones do not: sums and scans."""

import pytest
from gpu_marks import assert_loses, by_hand, kernel

ANSWERS = []


def add(exercise, name, kernels, loses=(), says=""):
    ANSWERS.append(pytest.param(exercise, kernels, loses, says, id=f"{exercise}-{name}"))


# fmt: off
SYNC = "T.cuda.cta_sync()"
ROW = "S = T.alloc_shared((n,))"
BY_WARPS = "S = T.alloc_shared((n // 32,))"
ADD_WARPS = """
    if t % 32 == 0:
        S[t // 32] = own
    T.cuda.cta_sync()
    if t == 0:
        total = T.float32(0)
        for w in range(n // 32):
            total += S[w]
        {} = total"""
SHUFFLE_DOWN = """
    for step in range(5):
        own += T.tvm_warp_shuffle_down(T.uint32(0xFFFFFFFF), own, 16 >> step, 32, 32)"""

DOT = ADD_WARPS.format("Out[0]")
add("hand_dot", "shuffles", kernel(1, "n", BY_WARPS, "own = A[t] * B[t]", SHUFFLE_DOWN, DOT))
add("hand_dot", "atomics", kernel(1, "n", """
    S = T.alloc_shared((1,))
    if t == 0:
        S[0] = T.float32(0)
    T.cuda.cta_sync()
    T.cuda.atomic_add(S.ptr_to([0]), A[t] * B[t])
    T.cuda.cta_sync()
    if t == 0:
        Out[0] = S[0]"""), ["tree"], "65 steps")
add("hand_dot", "a loop over lanes", kernel(1, "n", BY_WARPS, """
    product = A[t] * B[t]
    own = T.float32(0)
    for lane in range(32):
        own += T.tvm_warp_shuffle(T.uint32(0xFFFFFFFF), product, lane, 32, 32)
    """, DOT), ["tree"], "35 steps")
add("hand_dot", "ready-made", kernel(1, "n", BY_WARPS, """
    total = T.cuda.cta_sum(A[t] * B[t], n // 32, S.ptr_to([0]))
    if t == 0:
        Out[0] = total"""), ["tree"], "Write the tree yourself")
add("hand_dot", "one warp", kernel(1, 32, """
    own = T.float32(0)
    for i in range(t, n, 32):
        own += A[i] * B[i]
    total = T.cuda.warp_sum(own)
    if t == 0:
        Out[0] = total"""), ["One block"], "should have 64")

SHARES = """
    T.cuda.cta_sync()
    if t == 0:
        total = T.float32(0)
        for j in range({}):
            total += S[j]
        Sums[b] = total"""
add("hand_row_sum", "one thread adds the shares", kernel("m", 64, """
    S = T.alloc_shared((64,))
    S[t] = T.float32(0)
    for j in range(63 - t, n, 64):
        S[t] += A[b, j]""", SHARES.format(64)))
add("hand_row_sum", "one thread adds the row", kernel("m", 64, ROW, """
    for j in range(t, n, 64):
        S[j] = A[b, j]""", SHARES.format("n")), ["64 threads"], "200 steps")
add("hand_row_sum", "one block for all", kernel(1, 64, """
    S = T.alloc_shared((2,))
    for i in range(m):
        own = T.float32(0)
        for j in range(t, n, 64):
            own += A[i, j]
        total = T.cuda.cta_sum(own, 2, S.ptr_to([0]))
        if t == 0:
            Sums[i] = total
        T.cuda.cta_sync()"""), ["64 threads"], "should have 3")

add("hand_scan", "shuffles", kernel(1, "n", """
    S = T.alloc_shared((8,))
    own = X[t]
    lanes = T.min(32, n - t // 32 * 32)
    mask = T.uint32(0xFFFFFFFF) >> T.uint32(32 - lanes)
    for step in range(5):
        left = T.tvm_warp_shuffle_up(mask, own, 1 << step, 32, 32)
        if t % 32 >= 1 << step:
            own += left
    if t % 32 == lanes - 1:
        S[t // 32] = own
    T.cuda.cta_sync()
    for w in range(t // 32):
        own += S[w]
    Y[t] = own"""))
add("hand_scan", "the output is the second row", kernel(1, "n", ROW, """
    Y[t] = X[t]
    for step in range(8):
        S[t] = Y[t]
        T.cuda.cta_sync()
        if t >= 1 << step:
            Y[t] = S[t] + S[t - (1 << step)]
        T.cuda.cta_sync()"""), ["one row"], "global stores")
add("hand_scan", "a loop over lanes", kernel(1, "(n + 31) // 32 * 32", """
    S = T.alloc_shared((8,))
    x = T.if_then_else(t < n, X[t], T.float32(0))
    own = T.float32(0)
    for lane in range(32):
        other = T.tvm_warp_shuffle(T.uint32(0xFFFFFFFF), x, lane, 32, 32)
        if lane <= t % 32:
            own += other
    if t % 32 == 31:
        S[t // 32] = own
    T.cuda.cta_sync()
    for w in range(t // 32):
        own += S[w]
    if t < n:
        Y[t] = own"""), ["One block", "Few steps"], "35 steps")

STAGED = "S = T.alloc_shared((64,))\nS[t] = X[b * 64 + t]\nT.cuda.cta_sync()"
ADD_EARLIER = kernel("n // 64 - 1", 64, """
    for earlier in range(b + 1):
        Y[(b + 1) * 64 + t] += Totals[earlier]""")
add("hand_scan_blocks", "no second pass for block 0", kernel("n // 64", 64, STAGED, """
    own = T.float32(0)
    for j in range(t + 1):
        own += S[j]
    Y[b * 64 + t] = own
    if t == 63:
        Totals[b] = own""") + ADD_EARLIER)
add("hand_scan_blocks", "thread 0 scans", kernel("n // 64", 64, STAGED, """
    if t == 0:
        for j in range(1, 64):
            S[j] += S[j - 1]
        Totals[b] = S[63]
    T.cuda.cta_sync()
    Y[b * 64 + t] = S[t]""") + ADD_EARLIER, ["Two kernels"], "63 steps")
ALONE = kernel(1, 64, """
    if t == 0:
        total = T.float32(0)
        for i in range(n // 64):
            own = T.float32(0)
            for j in range(64):
                own += X[i * 64 + j]
                Y[i * 64 + j] = total + own
            Totals[i] = own
            total += own""")
add("hand_scan_blocks", "one thread", ALONE, ["Two kernels"], "it launches 1")
IDLE = kernel(1, 64, "if t == 0:\n    Totals[0] = Totals[0] * 1.0000001")
add("hand_scan_blocks", "one thread, and a token kernel", ALONE + IDLE, ["Two kernels"], "192")

SUMS = ADD_WARPS.format("Sums[b]")
LANE_0_ADDS = """
    own = T.float32(0)
    if t % 32 == 0:
        for j in range(32):
            own += A[b, t + j]"""
add("hand_warp_sum", "shuffles", kernel("m", "n", BY_WARPS, "own = A[b, t]", SHUFFLE_DOWN, SUMS))
NAMED = kernel("m", "n", BY_WARPS, LANE_0_ADDS, SUMS).replace("S[", "warp_sums[")
NAMED = NAMED.replace("S =", "warp_sums =")
add("hand_warp_sum", "a buffer's name", NAMED, ["shuffles", "coalesced"], "0 shuffles")
TOKEN = kernel("m", "n", BY_WARPS, LANE_0_ADDS, "own = T.cuda.warp_sum(own)", SUMS)
add("hand_warp_sum", "a sum of zeros", TOKEN, ["shuffles", "coalesced"], "reads 32 elements")
THROUGH_SHARED = """
    S = T.alloc_shared((n,))
    S[t] = A[b, t] + {}
    unused = T.cuda.warp_sum(A[b, t])"""
for name, term, says in (
    ("an unused sum", "0", "0 shuffles"),
    ("a sum of nothing", "T.cuda.warp_sum(T.float32(0))", "through shared memory"),
):
    answer = kernel("m", "n", THROUGH_SHARED.format(term), SHARES.format("n"))
    add("hand_warp_sum", name, answer, ["shared store", "shuffles"], says)
add("hand_warp_sum", "one warp a row", kernel("m", 32, """
    total = T.float32(0)
    for j in range(n // 32):
        total += T.cuda.warp_sum(A[b, j * 32 + t])
    if t == 0:
        Sums[b] = total"""), ["n threads", "shuffles"], "should have 128")

add("hand_softmax", "both reductions in one tree", kernel("m", "n", """
    Top = T.alloc_shared((n,))
    Sum = T.alloc_shared((n,))
    x = X[b, t]
    Top[t] = x
    Sum[t] = T.float32(1)
    for step in range(8):
        T.cuda.cta_sync()
        half = n >> (step + 1)
        if t < half:
            top = T.max(Top[t], Top[t + half])
            Sum[t] = Sum[t] * T.exp(Top[t] - top) + Sum[t + half] * T.exp(Top[t + half] - top)
            Top[t] = top
    T.cuda.cta_sync()
    Y[b, t] = T.exp(x - Top[0]) / Sum[0]"""))
add("hand_softmax", "every thread walks the row", kernel("m", "n", ROW, "S[t] = X[b, t]", SYNC, """
    top = S[0]
    for j in range(n):
        if S[j] > top:
            top = S[j]
    Parts = T.alloc_shared((n // 32,))
    power = T.exp(S[t] - top)
    Y[b, t] = power / T.cuda.cta_sum(power, n // 32, Parts.ptr_to([0]))
    """), ["reductions"], "at most 127")
ONE_THREAD = """
    Row = T.alloc_local((n,))
    if t == 0:
        for i in range({}):
            top = T.float32(-1e30)
            for j in range(n):
                Row[j] = X[i, j]
                top = T.max(top, Row[j])
            total = T.float32(0)
            for j in range(n):
                total += T.exp(Row[j] - top)
            for j in range(n):
                Y[i, j] = T.exp(Row[j] - top) / total"""
BOTH = ["A block for each row", "reductions"]
add("hand_softmax", "one thread", kernel(1, 1, ONE_THREAD.format("m")), BOTH, "should have 128")
add("hand_softmax", "idle threads", kernel("m", "n", ONE_THREAD.format("b, b + 1")), BOTH, "idle")

CLEAR = kernel(1, "bins", "Counts[t] = 0")
BLOCKS = "(n + 127) // 128"
add("hand_histogram", "counts for each warp", CLEAR + kernel(BLOCKS, 128, """
    Own = T.alloc_shared((4, bins), "int32")
    for v in range(t % 32, bins, 32):
        Own[t // 32, v] = 0
    T.cuda.warp_sync()
    old = 0
    if b * 128 + t < n:
        old = T.cuda.atomic_add(Own.ptr_to([t // 32, X[b * 128 + t]]), 1)
    T.cuda.cta_sync()
    if t < bins:
        count = Own[0, t] + Own[1, t] + Own[2, t] + Own[3, t]
        if count > 0:
            T.cuda.atomic_add(Counts.ptr_to([t]), count)"""))
add("hand_histogram", "a thread for each bin", kernel(1, 128, """
    if t < bins:
        count = 0
        for i in range(n):
            if X[i] == t:
                count += 1
        Counts[t] = count"""), ["each element", "atomics"], "0 of the 500")
SEARCH = """
    S = T.alloc_shared((128,), "int32")
    Own = T.alloc_shared((128,), "int32")
    S[t] = T.if_then_else(b * 128 + t < n, X[b * 128 + t], -1)
    Own[t] = 0
    T.cuda.atomic_add(Own.ptr_to([t]), 0)
    T.cuda.cta_sync()
    count = {}
    for i in range(128):
        if S[i] == t:
            count += 1
    if t < bins:
        T.cuda.atomic_add(Counts.ptr_to([t]), count)"""
for name, start, says in (("unused", "0", "0 of the 500"), ("token", "Own[t]", "128 reads")):
    answer = CLEAR + kernel(BLOCKS, 128, SEARCH.format(start))
    add("hand_histogram", f"{name} atomics", answer, ["atomics"], says)
add("hand_histogram", "thread 0 makes the atomics", CLEAR + kernel(BLOCKS, 128, """
    S = T.alloc_shared((128,), "int32")
    Own = T.alloc_shared((128,), "int32")
    S[t] = X[T.min(b * 128 + t, n - 1)]
    Own[t] = 0
    T.cuda.cta_sync()
    if t == 0:
        for i in range(T.min(128, n - b * 128)):
            T.cuda.atomic_add(Own.ptr_to([S[i]]), 1)
    T.cuda.cta_sync()
    if t < bins:
        T.cuda.atomic_add(Counts.ptr_to([t]), Own[t])"""), ["atomics"], "128 of the atomics")
add("hand_histogram", "one block", kernel(1, 128, """
    Own = T.alloc_shared((128,), "int32")
    Own[t] = 0
    T.cuda.cta_sync()
    for i in range(t, n, 128):
        T.cuda.atomic_add(Own.ptr_to([X[i]]), 1)
    T.cuda.cta_sync()
    if t < bins:
        Counts[t] = Own[t]"""), ["each element"], "500 should share")
# fmt: on


@pytest.mark.slow
@pytest.mark.parametrize(("exercise", "kernels", "loses", "says"), ANSWERS)
def test_an_answer_loses_only_what_it_misses(exercise, kernels, loses, says):
    assert_loses(exercise, by_hand(exercise, kernels), loses, says)
