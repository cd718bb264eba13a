# The last bin never reaches the result.
# Expected: wrong-result
from tvm.script import tirx as T


def hand_histogram(n, bins):
    blocks = (n + 127) // 128

    @T.prim_func
    def main(X: T.Buffer((n,), "int32"), Counts: T.Buffer((bins,), "int32")):
        with T.attr({"tirx.device_entry": True}):
            _block = T.cta_id([1])
            t = T.thread_id([bins])
            Counts[t] = 0
        with T.attr({"tirx.device_entry": True}):
            b = T.cta_id([blocks])
            t = T.thread_id([128])
            Own = T.alloc_shared((bins,), "int32")
            if t < bins:
                Own[t] = 0
            T.cuda.cta_sync()
            if b * 128 + t < n:
                T.cuda.atomic_add(Own.ptr_to([X[b * 128 + t]]), 1)
            T.cuda.cta_sync()
            if t < bins - 1:
                T.cuda.atomic_add(Counts.ptr_to([t]), Own[t])

    return main
