"""`metrics.csv`: a row for each update. Columns join as the env's `info` brings new keys."""

from __future__ import annotations

import csv
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path

from outpace.run.disk import flush_to_disk, replacing

_MOST_COLUMNS = 256  # An env may invent new keys for ever.

log = logging.getLogger("outpace")


class MetricsFile:
    def __init__(self, path: Path, up_to_steps: int) -> None:
        """Rows after `up_to_steps` are dropped: that training was lost and will be done again."""
        self._path = path
        self._columns: dict[str, None] = {}
        self._steps = up_to_steps
        self._is_full = False
        self._rewrite()

    def write(self, row: Mapping[str, float | None]) -> None:
        if not self._is_full and not row.keys() <= self._columns.keys():
            self._file.close()
            self._rewrite(*row)
        self._writer.writerow([_cell(row.get(column)) for column in self._columns])
        self._steps = int(row["steps"] or 0)

    def flush(self, *, to_disk: bool = False) -> None:
        if to_disk:
            flush_to_disk(self._file)
        else:
            self._file.flush()

    def close(self) -> None:
        self._file.close()

    def _rewrite(self, *more_columns: str) -> None:
        rows = self._saved_rows()
        columns = list(dict.fromkeys([*next(rows, []), *more_columns]))
        if len(columns) > _MOST_COLUMNS:
            self._is_full = True
            log.warning("The env's info has so many keys that new ones are no longer logged.")
        self._columns = dict.fromkeys(columns[:_MOST_COLUMNS])
        with (
            replacing(self._path) as partial,
            partial.open("w", newline="", encoding="utf-8", errors="replace") as file,
        ):
            writer = csv.writer(file)
            if self._columns:
                writer.writerow(self._columns)
            writer.writerows(row + [""] * (len(self._columns) - len(row)) for row in rows)
            flush_to_disk(file)
        self._file = self._path.open("a", newline="", encoding="utf-8")
        self._writer = csv.writer(self._file)

    def _saved_rows(self) -> Iterator[list[str]]:
        """The header, then the rows to keep. A crash can leave the last line torn."""
        if not self._path.exists():
            return
        with self._path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
            rows = csv.reader(line.replace("\0", "") for line in file if line.endswith("\n"))
            header = next(rows, [])
            if "steps" not in header:
                # Perhaps a spreadsheet saved it. It is the user's data, so it is not thrown away.
                file.close()
                if header:
                    self._path.replace(self._path.with_suffix(".unreadable.csv"))
                return
            yield header
            steps = header.index("steps")
            for row in rows:
                if (
                    len(row) == len(header)
                    and row[steps].isdigit()
                    and int(row[steps]) <= self._steps
                ):
                    yield row


def _cell(value: float | None) -> str:
    if value is None:
        return ""
    return str(value) if isinstance(value, int) else f"{value:.7g}"
