from tvm import relax


def import_cnn(model, shape):
    from torch import fx
    from tvm.relax.frontend.torch import from_fx

    ...  # TODO: import, then two passes
