"""Write `metrics.csv` and `evaluations.csv`. Columns are added as new `info` keys appear."""

from __future__ import annotations

import csv
import io
import logging
import os
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import IO

from outpace.run.saved_rows import read_header, read_rows
from outpace.utils.files import flush_to_disk, is_same_file, replacing
from outpace_worker.errors import printable

MAX_INFO_KEYS = 256  # An env may keep inventing new keys.

log = logging.getLogger("outpace")


class MetricsFile:
    def __init__(self, path: os.PathLike[str], last_step: int) -> None:
        """Open the file and set aside the rows after `last_step`, since those steps are redone."""
        self._path = path
        self._last_step = last_step
        self._pending: deque[Mapping[str, float | None]] = deque()
        self._has_warned = False
        self._file: IO[str] = io.StringIO()
        self._rewrite()

    def write(self, row: Mapping[str, float | None]) -> None:
        """Queue a row for the next `flush`. Until then, a callback may add to it."""
        self._pending.append(row)

    def flush(self, *, to_disk: bool = False) -> None:
        # An editor that saves the file replaces it, and our handle then points to a deleted file.
        if self._file.closed or not is_same_file(Path(self._path), os.fstat(self._file.fileno())):
            self._rewrite()
        while self._pending:
            row = self._pending[0]
            if not row.keys() <= self._column_set:
                self._add_columns([key for key in row if key not in self._column_set])
            self._writer.writerow([_cell(row.get(column)) for column in self._columns])
            self._last_step = int(self._pending.popleft()["steps"] or 0)
        if to_disk:
            flush_to_disk(self._file)
        else:
            self._file.flush()

    def close(self) -> None:
        self._file.close()

    def _add_columns(self, names: list[str]) -> None:
        room = max(0, MAX_INFO_KEYS - sum(map(_is_info, self._columns)))
        info_names = success_first(filter(_is_info, names))
        if info_names[room:] and not self._has_warned:
            self._has_warned = True
            warn_of_unlogged([name.removeprefix("info/") for name in info_names[room:]])
        if new_columns := [name for name in names if not _is_info(name)] + info_names[:room]:
            self._file.flush()
            self._rewrite(*new_columns)

    def _rewrite(self, *new_columns: str) -> None:
        """Replace the file with one that has the saved rows and the new columns, and open it."""
        path = Path(self._path)
        path.open("a").close()
        with (
            replacing(path) as partial,
            path.open(newline="", encoding="utf-8-sig", errors="surrogateescape") as old,
            partial.open("w", newline="", encoding="utf-8", errors="replace") as new,
        ):
            header = read_header(old)
            self._columns = header + [name for name in new_columns if name not in header]
            padding = [""] * (len(self._columns) - len(header))
            writer = csv.writer(new)
            if self._columns:
                writer.writerow(self._columns)
            writer.writerows(row + padding for row in read_rows(path, old, header, self._last_step))
            flush_to_disk(new)
            self._file.close()  # Windows cannot replace a file that is open.
        self._column_set = set(self._columns)
        self._file = path.open("a", newline="", encoding="utf-8")
        self._writer = csv.writer(self._file)


def policy_column(policy: str, key: str) -> str:
    return f"policies/{policy}/{key}"


def success_first(keys: Iterable[str]) -> list[str]:
    """Sort `info` keys in the order in which to keep them when there are too many."""
    return sorted(keys, key=lambda key: "success" not in key.lower())


def warn_of_unlogged(keys: Collection[str]) -> None:
    log.warning(
        "The env's info has more than %d keys, so %s and any further keys are not logged. "
        "Return fewer numbers in an episode's last info.",
        MAX_INFO_KEYS,
        printable(", ".join(f"{key:.40}" for key in list(keys)[:3])),
    )


def _is_info(column: str) -> bool:
    return column.startswith("info/")


def _cell(value: float | None) -> str:
    if value is None:
        return ""
    return str(value) if isinstance(value, int) else f"{value:.7g}"
