def relu_numpy(x): ...  # TODO
