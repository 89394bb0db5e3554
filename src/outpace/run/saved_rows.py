"""Read back a run's CSV file, which a crash may have cut, or a spreadsheet or an editor saved."""

from __future__ import annotations

import codecs
import csv
import io
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from outpace.utils.files import flush_to_disk

_LONGEST_ROW = 100_000  # Characters. Python's csv module refuses a cell that is much longer.
_HEADER = re.compile(r'(^|[,;\t])[ "]*steps[ "]*([,;\t]|$)', re.IGNORECASE)
_GROUPED = re.compile(r"-?[1-9]\d{0,2}([,\s]\d{3})+(\.\d+)?")
_SWAP_POINTS_AND_COMMAS = str.maketrans(".,", ",.")

log = logging.getLogger("outpace")


class SavedRows:
    """The rows up to a step. Every other line is appended to `NAME.dropped.csv`, as it was.

    Rows hold only numbers, so each is one line, and a stray quote cannot spoil the next.
    """

    def __init__(self, path: Path, up_to_steps: int) -> None:
        self._path, self._up_to_steps = path, up_to_steps
        self._file = _opened(path)
        self._lines = enumerate((line.replace("\0", "") for line in self._file), 1)
        self._dropped_path = path.with_suffix(".dropped.csv")
        self._dropped: TextIO | None = None
        self._late, self._unreadable = 0, list[int]()
        self._header_text, self._delimiter = "", ","
        self.header = self._read_header()

    def __iter__(self) -> Iterator[list[str]]:
        for number, line in self._lines:
            row = self._row(line)
            if row and int(row[self.header.index("steps")]) <= self._up_to_steps:
                yield row
            else:
                self._drop(number, line, is_a_row=bool(row))

    def close(self) -> None:
        self._file.close()
        if self._dropped is None:
            return
        with self._dropped:
            flush_to_disk(self._dropped)
        if self._late:
            log.warning(
                "%s goes on from step %s. Its %s later rows are in %s.",
                *(self._path, f"{self._up_to_steps:,}", f"{self._late:,}", self._dropped_path.name),
            )
        if self._unreadable:
            log.warning(
                "Line %d of %s%s is not a row: that has a whole number under the header `steps`, "
                "no more cells than the header, and at most %s characters. It is now in %s.",
                self._unreadable[0],
                self._path,
                f" (like {len(self._unreadable) - 1:,} more)" if self._unreadable[1:] else "",
                f"{_LONGEST_ROW:,}",
                self._dropped_path.name,
            )

    def _read_header(self) -> list[str]:
        for number, line in self._lines:
            if found := _HEADER.search(line.rstrip("\r\n")):
                self._delimiter = found[1] or found[2] or ","
                text = self._whole_header(line)
                if "steps" in (header := [_column(name) for name in self._cells(text)]):
                    self._header_text = text
                    return header
                line = text
            self._drop(number, line, is_a_row=False)
        return []

    def _whole_header(self, text: str) -> str:
        """An info key may hold a line break, and is then in quotes."""
        while text.count('"') % 2 and re.search(r'"info/([^"]|"")*$', text):
            _, line = next(self._lines, (0, ""))
            if not line:
                break
            text += line
        return text

    def _cells(self, text: str) -> list[str]:
        text = text.replace('"', "") if text.count('"') % 2 else text
        try:
            return next(csv.reader([text], delimiter=self._delimiter, skipinitialspace=True), [])
        except csv.Error:
            return []

    def _row(self, line: str) -> list[str] | None:
        width, at = len(self.header), self.header.index("steps")
        row = line.replace('"', "").rstrip("\r\n\x1a").split(self._delimiter)
        if len(row) > width:  # Quotes may be around a comma.
            row = self._cells(line)
        is_cut = len(row) < width and not line.endswith(("\r", "\n"))
        if is_cut or len(line) > _LONGEST_ROW or len(row) <= at or any(row[width:]):
            return None
        if self._delimiter != "," or '"' in line or " " in line or not line.isascii():
            row = [self._number(cell, is_whole=place == at) for place, cell in enumerate(row)]
        try:
            steps = float(row[at])
        except ValueError:
            return None
        return [*row[:at], f"{steps:.0f}", *row[at + 1 : width]] if steps.is_integer() else None

    def _number(self, cell: str, is_whole: bool) -> str:
        """Beside semicolons, a comma is the decimal point and a point is between thousands."""
        if self._delimiter == ";":
            swapped = cell.translate(_SWAP_POINTS_AND_COMMAS)
            cell = swapped if "," in cell or (is_whole and _GROUPED.fullmatch(swapped)) else cell
        return re.sub(r"[,\s]", "", cell) if _GROUPED.fullmatch(cell.strip()) else cell

    def _drop(self, number: int, line: str, is_a_row: bool) -> None:
        if not line.strip(',;" \t\r\n\x1a'):
            return
        if self._dropped is None:
            self._dropped = self._dropped_path.open("a", newline="", encoding="utf-8")
            self._dropped.write(self._header_text)
        self._dropped.write(line.rstrip("\r\n") + "\r\n")
        self._late += is_a_row
        self._unreadable += [] if is_a_row else [number]


def _opened(path: Path) -> TextIO:
    if not path.exists():
        return io.StringIO()
    file = path.open("rb")
    is_utf16 = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return io.TextIOWrapper(file, "utf-16" if is_utf16 else "utf-8-sig", "replace", newline="")


def _column(name: str) -> str:
    return name if name.startswith("info/") else name.strip().lower().replace(" ", "_")
