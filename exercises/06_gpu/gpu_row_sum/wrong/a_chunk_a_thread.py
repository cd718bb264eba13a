# Each thread takes a run of columns.
# Expected: requirement
# Says: sectors
def gpu_row_sum(sch):
    i, k = sch.get_loops("S")
    lane, _ = sch.split(k, factors=[32, None])
    sch.bind(i, "blockIdx.x")
    sch.bind(lane, "threadIdx.x")
