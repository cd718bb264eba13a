"""The other CPU recipes, each beside the plain loops of its operator."""

from collections.abc import Iterator

from common import Row
from operators import call

import mlckit as mk

CALLS = {
    "conv2d, 32 × 56 × 56, NCHW": call("conv2d", 1, 32, 56, 56, 32, 3, padding=1),
    "conv2d, 32 × 56 × 56, NHWC": call("conv2d", 1, 32, 56, 56, 32, 3, padding=1, layout="NHWC"),
    "softmax, 256 × 1000": call("softmax", 256, 1000),
    "cumsum, 256 × 1000, along rows": call("cumsum", 256, 1000),
    "cumsum, 1000 × 256, down columns": call("cumsum", 1000, 256, axis=0),
}


def run() -> Iterator[Row]:
    for what, case in CALLS.items():
        ours, peer = mk.bench({"recipe": case.scheduled("cpu"), "plain": case.program})
        yield Row(
            f"recipe for {what}", ours.median * 1e6, "plain loops", peer.median * 1e6, "µs", "< 1"
        )
