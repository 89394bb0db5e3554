"""Read back the rows of a run's CSV file, and keep a copy of whatever cannot be carried over."""

from __future__ import annotations

import csv
import logging
import re
import shutil
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import TextIO

from outpace.utils.files import flush_to_disk

LOGGED_NAME = r"[^\W\d][\w ./-]{0,99}"  # What a callback may call a column.
# The excluded range is how Python represents bytes that are not UTF-8.
_COLUMN = re.compile(rf"{LOGGED_NAME}|(info|policies|lesson)/[^\udc80-\udcff]*")
_NUMBERS = re.compile(r"[-+.,0-9eEnaif]+")  # The letters are for exponents, nan and inf.

log = logging.getLogger("outpace")


def read_header(file: TextIO) -> list[str]:
    """Return the column names, or an empty list if Outpace did not write the header like this."""
    try:
        header = next(csv.reader(file, strict=True), [])
    except csv.Error:
        return []
    return header if header[:1] == ["steps"] and all(map(_COLUMN.fullmatch, header)) else []


def read_rows(path: Path, file: TextIO, header: list[str], last_step: int) -> Iterator[list[str]]:
    """Yield the rows that follow the header, up to `last_step`.

    Later rows are appended to NAME.dropped.csv. If any line is not a row of plain numbers, as
    after a spreadsheet has saved the file, the whole file is copied to NAME.edited-N.csv.
    """
    if not header:
        if path.stat().st_size:
            _keep_copy(path, "its header", "A new file starts with the next row")
        return
    dropped, bad_lines = [], []
    for number, line in enumerate(file, 2):
        text = line.rstrip("\r\n")
        row = _parse_row(text, len(header))
        is_torn = text == line and _NUMBERS.fullmatch(text)  # A crash can cut the last line short.
        if row and int(row[0]) <= last_step:
            yield row
        elif row or is_torn:
            dropped.append(text)
        elif text:
            bad_lines.append(number)
    if bad_lines:
        _keep_copy(path, f"line {bad_lines[0]}", "The readable rows also stay where they are")
    if dropped:
        _append_dropped(path, header, dropped, last_step)


def _parse_row(text: str, width: int) -> list[str] | None:
    cells = text.split(",")
    if len(cells) != width or not _NUMBERS.fullmatch(text):
        return None
    try:
        steps = float(cells[0])
    except ValueError:
        return None
    return [str(int(steps)), *cells[1:]] if steps.is_integer() else None


def _keep_copy(path: Path, unreadable_part: str, outcome: str) -> None:
    candidates = (path.with_suffix(f".edited-{number}.csv") for number in count(1))
    copy = next(candidate for candidate in candidates if not candidate.exists())
    with path.open("rb") as source, copy.open("wb") as target:
        shutil.copyfileobj(source, target)
        flush_to_disk(target)
    log.warning(
        f"{path} was changed by another program, and Outpace cannot read {unreadable_part}. The "
        f"whole file is kept, untouched, as {copy.name}. {outcome}. To use a spreadsheet, work on "
        "a copy of the file."
    )


def _append_dropped(path: Path, header: list[str], lines: list[str], last_step: int) -> None:
    dropped_path = path.with_suffix(".dropped.csv")
    with dropped_path.open("a", newline="", encoding="utf-8") as file:
        csv.writer(file).writerow(header)
        file.writelines(f"{line}\r\n" for line in lines)
        flush_to_disk(file)
    log.warning(
        f"{path} continues from step {last_step:,}. Its {len(lines):,} later rows are in "
        f"{dropped_path.name}."
    )
