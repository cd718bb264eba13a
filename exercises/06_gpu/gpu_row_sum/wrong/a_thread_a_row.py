# Each thread walks along its own row.
# Expected: requirement
# Says: sectors
def gpu_row_sum(sch):
    i, k = sch.get_loops("S")
    sch.bind(i, "threadIdx.x")
