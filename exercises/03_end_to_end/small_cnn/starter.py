import tvm
from tvm.script import relax as R


def small_cnn():
    @R.function
    def main(
        x: R.Tensor((3, 1, 10, 6), "float32"),
        filters: R.Tensor((4, 1, 3, 3), "float32"),
        bias: R.Tensor((4,), "float32"),
        weights: R.Tensor((32, 10), "float32"),
    ):
        with R.dataflow():
            scores = x  # TODO: the four steps
            R.output(scores)
        return scores

    return tvm.IRModule({"main": main})
