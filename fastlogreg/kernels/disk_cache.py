"""The disk cache of compiled code: a self-checking file for each kernel and signature.

Numba's own cache raises when nothing is writable or a file is damaged, misses edits to callees in other
files, and loses entries when processes race.
"""

import hashlib
import os
import secrets
import stat
import sys
import time
from contextlib import suppress
from importlib import resources
from pathlib import Path

import llvmlite
import numba

DIGEST_BYTES = hashlib.sha256().digest_size
# Kernels of other builds are kept for a week, since another environment may share the folder.
STALE_SECONDS = 7 * 24 * 3600
OWNER_ALONE_WRITES = 0o644


def cache_folders() -> list[Path]:
    """Return the folders searched for compiled kernels. The first that is writable receives new ones."""
    if numba.config.CACHE_DIR:
        return [Path(numba.config.CACHE_DIR, "fastlogreg")]
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fastlogreg")
    folders = [Path(__file__).parent / "__pycache__"]
    if user_cache.is_absolute():
        folders.append(user_cache)
    return folders


def build_id() -> str:
    """Return a hash of this folder's source, and of the versions and options that affect compiled code."""
    files = sorted(resources.files("fastlogreg.kernels").iterdir(), key=str)  # which may be in a ZIP archive
    sources = b"".join(file.read_bytes() for file in files if file.name.endswith((".py", ".pyc")))
    versions = (numba.__version__, llvmlite.__version__, sys.version)
    options = (numba.config.BOUNDSCHECK, numba.config.OPT)
    return hashlib.sha256(sources + repr((versions, options)).encode()).hexdigest()[:16]


# Taken at import: a process that outlives an upgrade must not file its old code under the new sources.
BUILD = build_id()


def remove_stale_kernels(folder: Path) -> None:
    for path in folder.glob("*.kernel"):
        with suppress(OSError):  # another process may be removing it too
            if BUILD not in path.name and time.time() - path.stat().st_mtime > STALE_SECONDS:
                path.unlink()


def is_trusted(status: os.stat_result) -> bool:
    """Return whether only this user or root can have written a file. Windows has no such modes."""
    if not hasattr(os, "geteuid"):
        return True
    others_can_write = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return stat.S_ISREG(status.st_mode) and status.st_uid in (0, os.geteuid()) and not others_can_write


def opener(path: str, flags: int) -> int:
    """Open a file without waiting, were it a pipe. A new file can be written by its owner alone."""
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0), OWNER_ALONE_WRITES)


def checksum(file_name: str, payload: bytes) -> bytes:
    """It covers the name, so that one kernel cannot be passed off as another by renaming its file."""
    return hashlib.sha256(file_name.encode() + payload).digest()


class DiskCache:
    """Stores each compiled signature in a file of its own: a SHA-256 digest, then the pickled code."""

    def __init__(self, name: str) -> None:
        self.name = name

    def file_name(self, key: str) -> str:
        digest = hashlib.sha256((self.name + key).encode()).hexdigest()
        return f"{self.name.rpartition('.')[2]}-{BUILD}-{digest[:24]}.kernel"

    def read(self, key: str) -> bytes | None:
        name = self.file_name(key)
        for folder in cache_folders():
            with suppress(OSError), open(folder / name, "rb", opener=opener) as file:
                if is_trusted(os.fstat(file.fileno())):
                    digest = file.read(DIGEST_BYTES)
                    payload = file.read()
                    if checksum(name, payload) == digest:
                        return payload
        return None

    def write(self, key: str, payload: bytes) -> None:
        name = self.file_name(key)
        for folder in cache_folders():
            # On Windows, `tempfile` would try two billion names in a folder that it may not write.
            draft = folder / f"{secrets.token_hex(8)}.part"
            try:
                folder.mkdir(parents=True, exist_ok=True)
                with open(draft, "xb", opener=opener) as file:
                    file.write(checksum(name, payload) + payload)
                draft.replace(folder / name)
                remove_stale_kernels(folder)
                return
            except OSError:
                with suppress(OSError):
                    draft.unlink()
