# It schedules the last layer.
# Expected: requirement
import mlckit as mk


def schedule_in_model(mod):
    sch = mk.schedule(mod, func="scores")
    _, j, k = sch.get_loops("Y")
    _, j_1 = sch.split(j, factors=[None, 5])
    sch.reorder(k, j_1)
    sch.vectorize(j_1)
    return sch.mod
