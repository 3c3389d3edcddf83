"""The disk cache, in real processes, on a copy of its modules with one tiny kernel beside it."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from fastlogreg.kernels import disk_cache, jit

CALLER = """
from fastlogreg.kernels.callee import step
from fastlogreg.kernels.jit import kernel

@kernel
def advance(x):
    return step(x)
"""
CALLEE = """
from fastlogreg.kernels.jit import inlined

@inlined
def step(x):
    return x + {}
"""
HOST = """
from fastlogreg.kernels.caller import advance
{between}
results = [advance(value) for value in {values}]
print(*results, "compiled" if advance.stats.cache_misses else "loaded")
"""


class Install:
    def __init__(self, root):
        self.root, self.package = root, root / "fastlogreg/kernels"
        self.package.mkdir(parents=True)
        for folder in self.package, self.package.parent:
            (folder / "__init__.py").touch()
        for name in "jit.py", "disk_cache.py", "numba_internals.py":
            shutil.copy(Path(jit.__file__).with_name(name), self.package)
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
    install.forbid("fastlogreg/kernels/__pycache__")
    assert [install.run(), install.run()] == ["2 compiled", "2 loaded"]
    assert install.kernels()[0].parent == install.root / "home/.cache/fastlogreg"


def test_with_nowhere_to_write_it_still_runs(install):
    install.forbid("fastlogreg/kernels/__pycache__")
    install.forbid("home")
    assert install.run() == "2 compiled"
    assert not install.kernels()


def test_numba_cache_dir_is_honoured(install):
    install.environment["NUMBA_CACHE_DIR"] = str(install.root / "chosen")
    install.run()
    assert [path.parent for path in install.kernels()] == [install.root / "chosen/fastlogreg"]


def test_an_upgrade_under_a_running_process(install):
    upgrade = (
        f"import pathlib; pathlib.Path('fastlogreg/kernels/callee.py').write_text({CALLEE.format(10)!r})"
    )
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


def test_an_upgrade_of_a_zip_archive(install):
    archive = install.root / "package.zip"
    install.environment["PYTHONPATH"] = str(archive)
    sources = {
        path.relative_to(install.root).as_posix(): path.read_text() for path in install.root.rglob("*.py")
    }
    shutil.rmtree(install.package.parent)
    for increment in (1, 10):
        with zipfile.ZipFile(archive, "w") as files:
            for name, text in (sources | {"fastlogreg/kernels/callee.py": CALLEE.format(increment)}).items():
                files.writestr(name, text)
        assert [install.run(), install.run()] == [f"{1 + increment} {how}" for how in ("compiled", "loaded")]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "cache_folders", lambda: [tmp_path])
    umask = os.umask(0)
    cache = disk_cache.DiskCache("kernel")
    cache.write("key", b"code")
    os.umask(umask)
    assert cache.read("key") == b"code"
    return cache


@pytest.mark.skipif(not hasattr(os, "geteuid"), reason="needs POSIX owners and modes")
@pytest.mark.parametrize("fault", ["group may write", "all may write", "other owner", "renamed", "pipe"])
def test_code_that_others_could_have_written_is_not_loaded(fault, cache, tmp_path, monkeypatch):
    path = tmp_path / cache.file_name("key")
    if fault.endswith("may write"):
        path.chmod(0o664 if fault.startswith("group") else 0o646)
    elif fault == "other owner" and os.geteuid() == 0:
        os.chown(path, 12345, -1)
    elif fault == "other owner":
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    elif fault == "renamed":
        cache.write("other key", b"other code")
        (tmp_path / cache.file_name("other key")).replace(path)
    else:
        path.unlink()
        os.mkfifo(path)
    assert cache.read("key") is None


def test_a_folder_that_refuses_files_is_tried_once(cache, monkeypatch):
    attempts = []

    def refuse(path, *args):
        attempts.append(path)
        raise PermissionError(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", refuse)
        cache.write("new key", b"code")
    assert len(attempts) == 1 and cache.read("new key") is None
