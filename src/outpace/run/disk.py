"""Writes that a crash or a full disk leaves either whole or undone."""

from __future__ import annotations

import os
from pathlib import Path

PARTIAL = ".partial"


def write_durably(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def replace_file(path: Path, data: str | bytes) -> None:
    partial = path.with_name(path.name + PARTIAL)
    try:
        write_durably(
            partial, data.encode(errors="backslashreplace") if isinstance(data, str) else data
        )
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def sync_folder(folder: Path) -> None:
    """Make a rename survive a power cut. Windows and some network drives cannot, nor need to."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError:
        pass
