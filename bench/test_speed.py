"""The pytest-benchmark suite: `pytest bench`, or `pytest bench --size full`."""

import time

import pytest

from bench.cases import CASES, SCALES
from bench.measure import peak_bytes

# A call slower than this is timed once, instead of the five times that pytest-benchmark insists on.
SLOW_SECONDS = 1.0


@pytest.mark.benchmark(max_time=0.5)
@pytest.mark.parametrize("name", CASES)
def test_case(name, benchmark, pytestconfig):
    size = pytestconfig.getoption("size")
    call, check = CASES[name](SCALES[size])
    benchmark.group = f"{name.partition('-')[0]} ({size})"
    if benchmark.disabled:
        check(benchmark(call))
        return
    call()  # compiles, or loads the JIT cache
    start = time.perf_counter()
    peak, answer = peak_bytes(call)
    slow = time.perf_counter() - start > SLOW_SECONDS
    benchmark.extra_info.update(peak_bytes=peak, passes=getattr(answer, "n_passes_", None))
    check(benchmark.pedantic(call) if slow else benchmark(call))
