"""The disk cache, in real processes, on a copy of its module with one tiny kernel beside it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fastlogreg.kernels import jit

CALLER = """
from installed.callee import step
from installed.jit import kernel

@kernel
def advance(x):
    return step(x)
"""
CALLEE = """
from installed.jit import inlined

@inlined
def step(x):
    return x + {}
"""
HOST = """
from installed.caller import advance
{between}
results = [advance(value) for value in {values}]
print(*results, "compiled" if advance.stats.cache_misses else "loaded")
"""


class Install:
    def __init__(self, root):
        self.root, self.package = root, root / "installed"
        self.package.mkdir()
        shutil.copy(jit.__file__, self.package)
        (self.package / "caller.py").write_text(CALLER)
        (self.package / "callee.py").write_text(CALLEE.format(1))
        self.environment = {"HOME": str(root / "home"), "PYTHONDONTWRITEBYTECODE": "1"}

    def start(self, values=(1,), between=""):
        inherited = {k: v for k, v in os.environ.items() if k not in ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME")}
        command = [sys.executable, "-W", "error", "-c", HOST.format(values=values, between=between)]
        environment = inherited | self.environment
        return subprocess.Popen(command, cwd=self.root, env=environment, stdout=subprocess.PIPE, text=True)

    def run(self, *args, **keywords):
        return self.start(*args, **keywords).communicate()[0].strip()

    def kernels(self):
        return sorted(self.root.rglob("*.kernel"))

    def forbid(self, folder):
        Path(self.root, folder).touch()  # a file in a folder's place stops root too, unlike permissions


@pytest.fixture
def install(tmp_path):
    return Install(tmp_path)


def test_a_damaged_file_is_replaced(install):
    assert install.run((1, 0.5, True)) == "2 1.5 2 compiled"
    emptied, truncated, flipped = install.kernels()
    emptied.write_bytes(b"")
    truncated.write_bytes(truncated.read_bytes()[:-100])
    content = bytearray(flipped.read_bytes())
    content[len(content) // 2] ^= 1
    flipped.write_bytes(content)
    assert install.run((1, 0.5, True)) == "2 1.5 2 compiled"
    assert install.run((1, 0.5, True)) == "2 1.5 2 loaded"


def test_a_read_only_install_uses_the_home_directory(install):
    install.forbid("installed/__pycache__")
    assert [install.run(), install.run()] == ["2 compiled", "2 loaded"]
    assert install.kernels()[0].parent == install.root / "home/.cache/fastlogreg"


def test_with_nowhere_to_write_it_still_runs(install):
    install.forbid("installed/__pycache__")
    install.forbid("home")
    assert install.run() == "2 compiled"
    assert not install.kernels()


def test_numba_cache_dir_is_honoured(install):
    install.environment["NUMBA_CACHE_DIR"] = str(install.root / "chosen")
    install.run()
    assert [path.parent for path in install.kernels()] == [install.root / "chosen/fastlogreg"]


def test_an_upgrade_under_a_running_process(install):
    upgrade = f"import pathlib; pathlib.Path('installed/callee.py').write_text({CALLEE.format(10)!r})"
    assert install.run((1, 0.5), between=upgrade) == "2 1.5 compiled"
    old, recent = install.kernels()
    os.utime(old, (0, 0))
    assert install.run() == "11 compiled"
    assert (old.exists(), recent.exists()) == (False, True)


def test_many_processes_start_cold_together(install):
    orders = [(1, 0.5), (0.5, 1), (1, 0.5), (True,)]
    for process, values in [(install.start(values), values) for values in orders]:
        assert process.communicate()[0].split()[:-1] == [str(value + 1) for value in values]
    assert install.run((1, 0.5, True)) == "2 1.5 2 loaded"
    assert len(list((install.package / "__pycache__").iterdir())) == 3
