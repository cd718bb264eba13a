def fuse_module(mod): ...  # TODO
