"""Prints the benchmarks as one Markdown table. Name some to run only those."""

import importlib
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))  # for its programs

BENCHMARKS = ("stepper", "checker", "views", "simulator", "classroom", "tuning", "recipes")

print("| What | Ours | Peer | Peer's | Ours ÷ peer | Goal |\n| :-- | --: | :-- | --: | --: | :-- |")
for name in sys.argv[1:] or BENCHMARKS:
    for row in importlib.import_module(name).run():
        ours, peer = (f"{figure:,.0f} {row.unit}" for figure in (row.ours, row.peer))
        cells = (row.what, ours, row.peer_name, peer, f"{row.ours / row.peer:.2g}", row.goal)
        print(f"| {' | '.join(cells)} |", flush=True)
