"""The share of a fit that more cores cannot shorten: `python -m bench.serial gaussian "tfidf_*"`.

The fit is cut into blocks as usual, but they run on one thread. Time outside passes of several blocks is
serial. Memory bandwidth is ignored, so the speed-ups that follow from Amdahl's law are upper limits.
"""

import argparse
import math
import time
from typing import Any
from unittest.mock import patch

from bench.arguments import matching, positive
from bench.workloads import WORKLOADS, Workload
from fastlogreg import LogisticRegression
from fastlogreg.kernels.launch import Process, parallel
from fastlogreg.kernels.threads import thread_count

CORES = (16, 64)
REPEATS = 3


def serial_share(workload: Workload) -> float:
    run, shared = parallel.__call__, []

    def timed(kernel: parallel, n_blocks: int, *args: Any) -> None:
        start = time.perf_counter()
        run(kernel, n_blocks, *args)
        shared.append((time.perf_counter() - start) * (n_blocks > 1))

    model = LogisticRegression(C=workload.C, l1_ratio=workload.l1_ratio)
    with patch.object(parallel, "__call__", timed), patch.object(Process, "resting_until", math.inf):
        start = time.perf_counter()
        model.fit(workload.X, workload.y, workload.sample_weight)
        return 1 - sum(shared) / (time.perf_counter() - start)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", help=f"with * as a wildcard: {', '.join(WORKLOADS)}")
    parser.add_argument("--scale", type=positive, default=1.0, help="relative size of the data")
    options = parser.parse_args(argv)
    try:
        names = matching(list(WORKLOADS), options.names)
    except ValueError as error:
        parser.error(str(error))
    if thread_count(None) < 2:
        parser.error("it needs two cores, or no pass is cut into blocks")
    print("| fit | serial |", *(f"most speed-up on {n} cores |" for n in CORES))
    print("|---" * (2 + len(CORES)) + "|")
    for name in names:
        workload = WORKLOADS[name](options.scale, 0)
        serial_share(workload)  # compiles
        share = sorted(serial_share(workload) for _ in range(REPEATS))[REPEATS // 2]
        print(f"| `{name}` | {share:.0%} |", *(f"{1 / (share + (1 - share) / n):.0f}× |" for n in CORES))


if __name__ == "__main__":
    main()
