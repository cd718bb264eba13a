# The largest score is never below 0, so a head near -120 gives 0 / 0.
# Expected: wrong-result
from tvm.script import tirx as T


def flash_attention(tokens, heads, kv_heads, dim):
    @T.prim_func(s_tir=True)
    def main(q: T.handle, k: T.handle, v: T.handle, o: T.handle):
        n = T.int32()
        Q = T.match_buffer(q, (tokens, heads, dim), "float32")
        K = T.match_buffer(k, (n, kv_heads, dim), "float32")
        V = T.match_buffer(v, (n, kv_heads, dim), "float32")
        O = T.match_buffer(o, (tokens, heads, dim), "float32")
        for t in T.parallel(tokens):
            for h in range(heads):
                top = T.alloc_buffer((1,), "float32")
                total = T.alloc_buffer((1,), "float32")
                score = T.alloc_buffer((1,), "float32")
                mixed = T.alloc_buffer((dim,), "float32")
                top[0] = 0.0
                total[0] = 0.0
                for d in range(dim):
                    mixed[d] = 0.0
                for j in range(n - tokens + t + 1):
                    score[0] = 0.0
                    for d in range(dim):
                        score[0] += Q[t, h, d] * K[j, h // (heads // kv_heads), d]
                    score[0] = score[0] / T.sqrt(T.float32(dim))
                    new_top = T.max(top[0], score[0])
                    shrink = T.exp(top[0] - new_top)
                    weight = T.exp(score[0] - new_top)
                    total[0] = total[0] * shrink + weight
                    for d in range(dim):
                        mixed[d] = mixed[d] * shrink + weight * V[j, h // (heads // kv_heads), d]
                    top[0] = new_top
                for d in range(dim):
                    O[t, h, d] = mixed[d] / total[0]

    return main
