import pytest

from bench.cases import SCALES


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--size", choices=list(SCALES), default="quick", help="size of the benchmarks' data")
