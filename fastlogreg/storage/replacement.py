"""Replacing a file in one step, so that a reader sees all of the old one or all of the new one."""

import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a new file, which takes the place of `path` unless the block raises an error."""
    target = Path(os.path.realpath(path))  # a link goes on pointing at the model
    if not target.parent.is_dir():  # the system's own error would name the draft
        raise FileNotFoundError(f"Cannot save {path}: there is no folder {target.parent}.")
    old = target.stat() if os.path.lexists(target) else None
    if old and stat.S_ISDIR(old.st_mode):
        raise IsADirectoryError(f"Cannot save {path}: it is a folder. Give the name of a file.")
    # A link to an unnamed pipe exists, but has no real path.
    if (old or os.path.exists(path)) and not target.is_file():
        raise OSError(f"Cannot save {path}: it is not a regular file, and saving would replace it.")
    draft = target.with_name(f".fastlogreg-{secrets.token_hex(8)}.part")
    try:
        with open(draft, "xb") as file:
            if old:
                copy_access(old, file)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def copy_access(old: os.stat_result, file: BinaryIO) -> None:
    """Give an open file the mode of the old one, and its group and owner where that is permitted."""
    if hasattr(os, "fchown"):  # Windows lacks it
        with suppress(OSError):  # any member of the group may do this
            os.fchown(file.fileno(), -1, old.st_gid)
        with suppress(OSError):  # only a privileged user may do this
            os.fchown(file.fileno(), old.st_uid, -1)
    os.chmod(file.fileno() if os.chmod in os.supports_fd else file.name, stat.S_IMODE(old.st_mode))
