"""The benchmark's shared-memory matmul for numba's CUDA simulator, with the same tiles."""

import os
from typing import Any

os.environ["NUMBA_ENABLE_CUDASIM"] = "1"

from numba import cuda, float32

N = 256


@cuda.jit
def kernel(a: Any, b: Any, c: Any) -> None:
    a_tile = cuda.shared.array((64, 8), float32)
    b_tile = cuda.shared.array((8, 64), float32)
    sums = cuda.local.array((8, 8), float32)
    thread, top, left = cuda.threadIdx.x, cuda.blockIdx.y * 64, cuda.blockIdx.x * 64
    row, column = thread // 8 * 8, thread % 8 * 8
    for i in range(8):
        for j in range(8):
            sums[i, j] = 0
    for k_0 in range(0, N, 8):
        cuda.syncthreads()
        for part in range(8):
            n = part // 4 * 256 + thread * 4 + part % 4
            a_tile[n // 8, n % 8] = a[top + n // 8, k_0 + n % 8]
            b_tile[n // 64, n % 64] = b[k_0 + n // 64, left + n % 64]
        cuda.syncthreads()
        for k in range(8):
            for i in range(8):
                for j in range(8):
                    sums[i, j] += a_tile[row + i, k] * b_tile[k, column + j]
    for i in range(8):
        for j in range(8):
            c[top + row + i, left + column + j] = sums[i, j]
