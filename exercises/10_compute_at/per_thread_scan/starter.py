from tvm.script import tirx as T

import mlckit as mk


def per_thread_scan(rows, columns):
    @T.prim_func(s_tir=True)
    def main(
        X: T.Buffer((rows, columns), "float32"), Out: T.Buffer((columns,), "float32")
    ): ...  # TODO: the scan, and its consumer

    sch = mk.schedule(main)
    ...  # then schedule it
    return sch
