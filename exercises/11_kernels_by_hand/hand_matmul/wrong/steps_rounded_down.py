# The last, partial tile along k is left out.
# Expected: wrong-result
from tvm.script import tirx as T


def hand_matmul(m, n, k):
    @T.prim_func
    def main(
        A: T.Buffer((m, k), "float32"),
        B: T.Buffer((k, n), "float32"),
        C: T.Buffer((m, n), "float32"),
    ):
        T.device_entry()
        bx, by = T.cta_id([(n + 15) // 16, (m + 15) // 16])
        x, y = T.thread_id([16, 16])
        i = by * 16 + y
        j = bx * 16 + x
        TileA = T.alloc_shared((16, 16))
        TileB = T.alloc_shared((16, 16))
        total = T.float32(0)
        for step in range(k // 16):
            at = step * 16
            TileA[y, x] = T.if_then_else(i < m and at + x < k, A[i, at + x], T.float32(0))
            TileB[y, x] = T.if_then_else(at + y < k and j < n, B[at + y, j], T.float32(0))
            T.cuda.cta_sync()
            for r in range(16):
                total += TileA[y, r] * TileB[r, x]
            T.cuda.cta_sync()
        if i < m and j < n:
            C[i, j] = total

    return main
