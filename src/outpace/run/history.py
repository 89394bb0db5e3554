"""Read a bounded sample of `metrics.csv`, so that a long run opens as quickly as a short one."""

from __future__ import annotations

import csv
import math
import os
from pathlib import Path
from typing import BinaryIO, NamedTuple

Row = dict[str, float]

START_ROW = {"steps": 0.0, "seconds": 0.0}
_MAX_ROWS = 512
_TAIL_BYTES = 1 << 17  # A smaller file is read in full.


class History(NamedTuple):
    sample: list[Row]  # Evenly spaced rows, including the first and the last.
    latest: list[Row]  # The last rows, with no gaps.


def read_history(path: Path, columns: set[str]) -> History:
    try:
        with path.open("rb") as file:
            header = next(csv.reader(line.decode("utf-8-sig", "replace") for line in file), [])
            indices = {name: i for i, name in enumerate(header) if name in columns}
            start, size = file.tell(), file.seek(0, os.SEEK_END)
            tail_start = max(start, size - _TAIL_BYTES)
            file.seek(tail_start)
            sampled = tail = file.readlines()
            if tail_start > start:
                tail = tail[1:]  # Its first line is incomplete.
                sampled = _sample_lines(file, start, size) + tail[-2:]
    except (OSError, csv.Error):
        return History([], [])
    sample, latest = (_parse_rows(lines, indices, len(header)) for lines in (sampled, tail))
    return History(sample, latest)


def _sample_lines(file: BinaryIO, start: int, size: int) -> list[bytes]:
    """Read evenly spaced lines. The stride is a power of two, so a growing file keeps its rows."""
    stride, lines = 1 << math.ceil(math.log2(size / _MAX_ROWS)), []
    for offset in range(start, size, stride):
        file.seek(offset - 1)
        file.readline()
        lines.append(file.readline())
    return lines


def _parse_rows(lines: list[bytes], indices: dict[str, int], width: int) -> list[Row]:
    rows: list[Row] = []
    for line in lines:
        cells = line.split(b",")
        if len(cells) != width or not line.endswith(b"\n"):  # The line is still being written.
            continue
        numbers = {name: _parse_number(cells[index]) for name, index in indices.items()}
        row = {name: value for name, value in numbers.items() if value is not None}
        if {"steps", "seconds"} <= row.keys() and (not rows or row["steps"] > rows[-1]["steps"]):
            rows.append(row)
    return rows


def _parse_number(cell: bytes) -> float | None:
    try:
        value = float(cell)
    except ValueError:
        return None
    return value if math.isfinite(value) else None
