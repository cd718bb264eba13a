import mlckit as mk


def schedule_in_model(mod): ...  # TODO: schedule one function, and return the whole model
