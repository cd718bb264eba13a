# The ReLU is left out. Pooling hides most of the negative values.
# Expected: wrong-result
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
            edges = R.nn.conv2d(x, filters)
            active = R.add(edges, R.reshape(bias, (4, 1, 1)))
            pooled = R.nn.max_pool2d(active, pool_size=(2, 2), strides=(2, 2))
            scores = R.matmul(R.reshape(pooled, (-1, 32)), weights)
            R.output(scores)
        return scores

    return tvm.IRModule({"main": main})
