"""Writing files so that a failure loses nothing, and nothing unfinished has its final name."""

import logging
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ggufsmith.core.errors import InputError, blame

log = logging.getLogger(__name__)

_LOCK = ".lock"
_JOB = ".job"
_SAVED = ".saved"


def check_output(path: Path, inputs: Iterable[Path]) -> None:
    """Refuse, before any work, an output that cannot be written or would replace an input."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path}: the output exists and is not a regular file")
    if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
        raise InputError(f"{path}: the output would overwrite an input")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"{path}: {folder} is not a writable folder")


def check_space(folder: Path, size: int) -> None:
    free = shutil.disk_usage(folder).free
    if size > free:
        raise InputError(f"{folder}: the output needs {size:,} bytes, and the disk has {free:,} free")


def workspace_of(path: Path) -> Path:
    return path.with_name(f".{path.name[:200]}.part")


@contextmanager
def workspace(path: Path, job: str = "") -> Iterator[Path]:
    """A hidden folder beside `path`, which one process holds at a time.

    It is removed afterwards, unless progress was saved in it and the work was interrupted or the disk
    failed. The next run then finds it as it was, if `job`, a fingerprint of the work, is the same.
    """
    folder = workspace_of(path)
    with blame(path, OSError):
        made = [parent for parent in path.parents if not parent.exists()]
        lock = lock_on(folder)
        keep = False
        try:
            if not (job and (folder / _SAVED).exists() and (folder / _JOB).read_text() == job):
                _empty(folder)
                (folder / _JOB).write_text(job)
            yield folder
        except BaseException as error:
            temporary = not isinstance(error, Exception) or isinstance(error.__cause__ or error, OSError | MemoryError)
            keep = bool(job) and temporary and (folder / _SAVED).exists()
            raise
        finally:
            with lock, suppress(OSError):  # the next process may already be using the folders
                if not keep:
                    _empty(folder)
                    (folder / _LOCK).unlink()
                    for empty in (folder, *made):
                        empty.rmdir()


@contextmanager
def saving(path: Path) -> Iterator[Path]:
    """A name in a workspace to write progress under, which becomes `path` once it is on disk."""
    yield (unfinished := path.with_name(f"draft-{path.name}"))
    sync(unfinished)
    unfinished.replace(path)
    path.with_name(_SAVED).touch()


def sync(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def publish(unfinished_files: Sequence[Path], folder: Path) -> list[Path]:
    """Move files that belong together. The first arrives last, so a mixture of old and new never opens."""
    paths = [folder / unfinished.name for unfinished in unfinished_files]
    if len(paths) > 1:
        paths[0].unlink(missing_ok=True)
    for unfinished, path in reversed(list(zip(unfinished_files, paths, strict=True))):
        unfinished.replace(path)
    return paths


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A name to write under, which becomes `path` if the block succeeds."""
    with workspace(path) as folder:
        yield folder / "draft"
        (folder / "draft").replace(path)


def lock_on(folder: Path) -> BinaryIO:
    """The system lets go of the lock when its holder dies. A holder that ends well removes the file."""
    while True:
        folder.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            file = (folder / _LOCK).open("ab")
            if not _take(file, wait=False):
                log.warning("waiting for another process that is using %s", folder.name)
                while not _take(file, wait=True):
                    pass
            if (folder / _LOCK).exists() and os.path.samestat(os.fstat(file.fileno()), (folder / _LOCK).stat()):
                return file
            file.close()


def _take(file: BinaryIO, wait: bool) -> bool:
    if sys.platform == "win32":
        import msvcrt

        with suppress(OSError):
            msvcrt.locking(file.fileno(), msvcrt.LK_LOCK if wait else msvcrt.LK_NBLCK, 1)
            return True
    else:
        import fcntl

        with suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            return True
    return False


def _empty(folder: Path) -> None:
    if folder.is_symlink():
        raise InputError(f"{folder}: a link, where a working folder should be")
    (folder / _SAVED).unlink(missing_ok=True)
    for path in folder.iterdir():
        if path.name != _LOCK:
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
