def gpu_window_sum(sch):
    i, r = sch.get_loops("S")
    ...  # TODO: bind, then add the two caches
