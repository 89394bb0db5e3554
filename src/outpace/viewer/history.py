"""Read a bounded sample of `metrics.csv`, so that a long run opens as quickly as a short one."""

from __future__ import annotations

import csv
import math
import os
from pathlib import Path
from typing import BinaryIO, NamedTuple

Row = dict[str, float]

_MOST_ROWS = 512
_TAIL_BYTES = 1 << 17  # A file this small is read whole.


class History(NamedTuple):
    sample: list[Row]  # Evenly spread, with the first row and the last.
    latest: list[Row]  # Consecutive.


def read_history(path: Path, columns: set[str]) -> History:
    try:
        with path.open("rb") as file:
            header = next(csv.reader(line.decode("utf-8-sig", "replace") for line in file), [])
            places = {name: at for at, name in enumerate(header) if name in columns}
            start, size = file.tell(), file.seek(0, os.SEEK_END)
            tail_start = max(start, size - _TAIL_BYTES)
            file.seek(tail_start)
            tail = file.readlines()[tail_start > start :]
            spread = _spread(file, start, size) + tail[-2:] if tail_start > start else tail
    except (OSError, csv.Error):
        return History([], [])
    sample, latest = (_rows(lines, places, len(header)) for lines in (spread, tail))
    return History(sample, latest)


def _spread(file: BinaryIO, start: int, size: int) -> list[bytes]:
    """The stride is a power of two, so that a growing file keeps giving the same rows."""
    stride, lines = 1 << math.ceil(math.log2(size / _MOST_ROWS)), []
    for offset in range(start, size, stride):
        file.seek(offset - 1)
        file.readline()
        lines.append(file.readline())
    return lines


def _rows(lines: list[bytes], places: dict[str, int], width: int) -> list[Row]:
    rows: list[Row] = []
    for line in lines:
        cells = line.split(b",")
        if len(cells) != width or not line.endswith(b"\n"):  # It is still being written.
            continue
        row = {
            name: value for name, at in places.items() if (value := _number(cells[at])) is not None
        }
        if {"steps", "seconds"} <= row.keys() and (not rows or row["steps"] > rows[-1]["steps"]):
            rows.append(row)
    return rows


def _number(cell: bytes) -> float | None:
    try:
        value = float(cell)
    except ValueError:
        return None
    return value if math.isfinite(value) else None
