"""Write files atomically, and never over a file that Outpace did not write."""

from __future__ import annotations

import mmap
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from outpace_worker.errors import UsageError

PARTIAL = ".partial"
_PAUSES = [0.01] * 10 + [0.1] * 300  # In seconds.


def refuse_to_overwrite(path: Path, signature: bytes, option: str) -> None:
    """Raise an error if `path` has contents that lack the `signature` of Outpace's own files."""
    try:
        if not (path.is_file() and path.stat().st_size):
            return
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            if data.rfind(signature) >= 0:
                return
    except OSError as error:
        raise UsageError(
            f"Cannot read {path}: {error.strerror}. Choose another {option}."
        ) from None
    raise UsageError(
        f"{path} exists, and is not a file that {option} wrote. Delete it, or choose another name."
    )


def is_same_file(path: Path, known: os.stat_result) -> bool:
    try:
        return os.path.samestat(path.stat(), known)
    except OSError:
        return False


def write_durably(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        flush_to_disk(file)


def flush_to_disk(file: IO[Any]) -> None:
    file.flush()
    os.fsync(file.fileno())


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to. It replaces `path` if the block succeeds."""
    partial = path.with_name(path.name + PARTIAL)
    try:
        yield partial
        rename(partial, path)
    finally:
        delete(partial)


def rename(source: Path, target: Path) -> None:
    """It replaces any file at `target`."""
    _when_released(lambda: source.replace(target))


def delete(path: Path) -> None:
    _when_released(lambda: path.unlink(missing_ok=True))


def _when_released(change: Callable[[], object]) -> None:
    """Windows refuses the change while a virus scanner, an indexer or a viewer has a file open."""
    for pause in _PAUSES:
        try:
            change()
            return
        except PermissionError as error:
            if getattr(error, "winerror", None) is None:
                raise
        time.sleep(pause)
    change()


def replace_file(path: Path, data: str | bytes) -> None:
    raw = data.encode(errors="backslashreplace") if isinstance(data, str) else data
    with replacing(path) as partial:
        write_durably(partial, raw)


def sync_folder(folder: Path) -> None:
    """Make a rename survive a power cut, except where the system cannot, as on Windows."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError:
        pass
