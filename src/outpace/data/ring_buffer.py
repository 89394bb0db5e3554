"""A ring buffer of columns. Saving writes only the new rows, in files called parts."""

from __future__ import annotations

import logging
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from outpace.utils.files import delete, replace_file
from outpace.utils.jit import Array
from outpace_worker.errors import UsageError

Layout = Mapping[str, tuple[Any, ...]]  # For each column, its type and then a row's shape.

FORMAT = 1
_PART_BYTES = 32e6  # A part is copied to be written, and is all that one damaged file loses.

log = logging.getLogger("outpace")


class Ring:
    """Row numbers start at 1 and are never reused. A row never changes, so it is saved once."""

    def __init__(self, name: str, capacity: int, layout: Layout) -> None:
        self.capacity = capacity
        self.count = 0
        self.columns: dict[str, Array] = {
            key: np.zeros((capacity, *shape), kind) for key, (kind, *shape) in layout.items()
        }
        self.numbers = np.zeros(capacity, np.int64)  # The number of the row at each index, or 0.
        self._name = name
        self._saved = 0

    @property
    def oldest(self) -> int:
        return max(1, self.count - self.capacity + 1)

    @property
    def row_bytes(self) -> int:
        return self.numbers.itemsize + sum(column[:1].nbytes for column in self.columns.values())

    def holds(self, numbers: Array) -> Array:
        return np.asarray((self.numbers[numbers % self.capacity] == numbers) & (numbers > 0))

    def next_numbers(self, rows: int) -> Array:
        return np.arange(self.count + 1, self.count + 1 + rows)

    def append(self, rows: Mapping[str, Array]) -> None:
        numbers = self.next_numbers(len(next(iter(rows.values()))))
        indices = numbers[-self.capacity :] % self.capacity
        for key, column in self.columns.items():
            column[indices] = rows[key][-self.capacity :]
        self.numbers[indices] = numbers[-self.capacity :]
        self.count += len(numbers)

    def widen(self, key: str, dtype: Any) -> None:
        """Give a column a wider type. Only used rows are copied, so the rest take no memory."""
        narrow = self.columns[key]
        if not np.can_cast(dtype, narrow.dtype):
            self.columns[key] = np.zeros(narrow.shape, dtype)
            self.columns[key][: self.count + 1] = narrow[: self.count + 1]

    def save(self, folder: Path) -> None:
        most = max(1, int(_PART_BYTES / self.row_bytes))
        for first in range(max(self._saved + 1, self.oldest), self.count + 1, most):
            last = min(first + most - 1, self.count)
            indices = np.arange(first, last + 1) % self.capacity
            path = folder / f"{self._name}-{first:012d}-{last:012d}.safetensors"
            write_arrays(path, {key: column[indices] for key, column in self.columns.items()})
            self._saved = last
        for (_, last), path in self._parts(folder).items():
            if last < self.oldest:
                delete(path)

    def load(self, folder: Path) -> int:
        """Load into an empty ring. Returns the number of saved rows, which may not all fit."""
        found = 0
        for (first, last), path in sorted(self._parts(folder).items()):
            self.count = first - 1
            if rows := read_arrays(path):
                for key, column in rows.items():
                    self.widen(key, column.dtype)
                self.append(rows)
                found += last - first + 1
            self._saved = self.count = last
        self.numbers[self.numbers < self.oldest] = 0  # A lost part has overwritten nothing.
        return found

    def _parts(self, folder: Path) -> dict[tuple[int, int], Path]:
        pattern = rf"{self._name}-(\d+)-(\d+)\.safetensors"
        named = ((re.fullmatch(pattern, path.name), path) for path in folder.glob("*"))
        return {(int(match[1]), int(match[2])): path for match, path in named if match}


def write_arrays(path: Path, arrays: dict[str, Array]) -> None:
    check = {"format": np.array([FORMAT]), "crc32": np.array([_checksum(arrays)])}
    replace_file(path, safetensors.numpy.save(arrays | check))


def read_arrays(path: Path) -> dict[str, Array] | None:
    """The file's arrays, or None if the file is damaged."""
    try:
        arrays = safetensors.numpy.load(path.read_bytes())
        version, checksum = (int(arrays.pop(key)[0]) for key in ("format", "crc32"))
    except (safetensors.SafetensorError, KeyError):
        version, checksum, arrays = FORMAT, None, {}
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    if version != FORMAT:
        raise UsageError(f"{path} has format {version}. Upgrade Outpace to read it.")
    if checksum != _checksum(arrays):
        log.warning("Skipping the damaged part of the replay %s.", path)
        return None
    return arrays


def _checksum(arrays: Mapping[str, Array]) -> int:
    total = 0
    for key in sorted(arrays):
        total = zlib.crc32(arrays[key].tobytes(), total)
    return total
