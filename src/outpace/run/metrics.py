"""`metrics.csv`: a row for each update. Columns join as the env's `info` brings new keys."""

from __future__ import annotations

import csv
import io
import logging
import os
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import IO

from outpace.run.saved_rows import SavedRows
from outpace.utils.files import flush_to_disk, is_same_file, replacing
from outpace_worker.errors import printable

MOST_INFO_KEYS = 256  # An env may invent new keys for ever.

log = logging.getLogger("outpace")


class MetricsFile:
    def __init__(self, path: os.PathLike[str], up_to_steps: int) -> None:
        """Rows after `up_to_steps` are set aside: that training was lost and will be redone."""
        self._path = path
        self._steps = up_to_steps
        self._pending: deque[dict[str, float | None]] = deque()
        self._has_warned = False
        self._file: IO[str] = io.StringIO()
        self._rewrite()

    def write(self, row: Mapping[str, float | None]) -> None:
        self._pending.append(dict(row))

    def flush(self, *, to_disk: bool = False) -> None:
        # An editor that saves the file puts another in its place.
        if self._file.closed or not is_same_file(Path(self._path), os.fstat(self._file.fileno())):
            self._rewrite()
        while self._pending:
            if not (row := self._pending[0]).keys() <= self._known:
                self._add_columns([key for key in row if key not in self._known])
            self._writer.writerow([_cell(row.get(column)) for column in self._columns])
            self._steps = int(self._pending.popleft()["steps"] or 0)
        if to_disk:
            flush_to_disk(self._file)
        else:
            self._file.flush()

    def close(self) -> None:
        self._file.close()

    def _add_columns(self, new: list[str]) -> None:
        room = max(0, MOST_INFO_KEYS - sum(map(_is_info, self._columns)))
        infos = success_first(filter(_is_info, new))
        if infos[room:] and not self._has_warned:
            self._has_warned = True
            warn_of_unlogged([name.removeprefix("info/") for name in infos[room:]])
        if fitting := [name for name in new if not _is_info(name)] + infos[:room]:
            self._file.flush()
            self._rewrite(*fitting)

    def _rewrite(self, *more_columns: str) -> None:
        path = Path(self._path)
        with (
            replacing(path) as partial,
            partial.open("w", newline="", encoding="utf-8", errors="replace") as file,
            closing(SavedRows(path, self._steps)) as saved,
        ):
            self._columns = saved.header + [c for c in more_columns if c not in saved.header]
            writer = csv.writer(file)
            if self._columns:
                writer.writerow(self._columns)
            writer.writerows(row + [""] * (len(self._columns) - len(row)) for row in saved)
            flush_to_disk(file)
            self._file.close()  # Windows cannot replace a file that is open.
        self._known = set(self._columns)
        self._file = path.open("a", newline="", encoding="utf-8")
        self._writer = csv.writer(self._file)


def success_first(keys: Iterable[str]) -> list[str]:
    """The order in which to keep `info` keys, when not all fit."""
    return sorted(keys, key=lambda key: "success" not in key.lower())


def warn_of_unlogged(keys: Collection[str]) -> None:
    log.warning(
        "The env's info has more than %d keys, so %s and any others past that are not logged. "
        "Return fewer numbers in an episode's last info.",
        MOST_INFO_KEYS,
        printable(", ".join(f"{key:.40}" for key in list(keys)[:3])),
    )


def _is_info(column: str) -> bool:
    return column.startswith("info/")


def _cell(value: float | None) -> str:
    if value is None:
        return ""
    return str(value) if isinstance(value, int) else f"{value:.7g}"
