"""The result of `compare`, and its table."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from typing import Any

from outpace.utils.format import counted, duration, short_paths
from outpace_worker.errors import printable

FORMAT = 1
_HEADER = "", "seeds", "median return", "interval", "worst", "steps", "time"


@dataclass(frozen=True)
class Comparison:
    """docs/experiments.md has the keys of each group."""

    groups: list[dict[str, Any]]
    plot: str | None = None

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)}, indent=2)

    def __str__(self) -> str:
        rows = [_HEADER, *map(_row, self.groups)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
            for name, *cells in rows
        ]
        notes = [
            "A return is the mean of a run's last 100 training episodes. The percentage is how "
            "often such an interval holds the true median."
        ]
        for group in self.groups:
            if group["settings"]:
                settings = ", ".join(f"{key}={x}" for key, x in group["settings"].items())
                notes.append(f"{group['name']} has {short_paths(settings)}.")
            if group["unfinished"]:
                notes.append(
                    f"{group['name']} has {counted(group['unfinished'], 'unfinished run')}."
                )
        notes += [f"The plot is in {self.plot}"] if self.plot else []
        return "\n".join([*lines, "", *map(printable, notes)])


def _row(group: dict[str, Any]) -> tuple[str, ...]:
    interval = f"{group['low']:,.5g} to {group['high']:,.5g} ({group['confidence']:.0%})"
    return (
        printable(group["name"]),
        str(group["seeds"]),
        f"{group['median']:,.5g}",
        interval if group["seeds"] > 1 else "needs --seeds",
        f"{group['worst']:,.5g}",
        f"{group['steps']:,.0f}",
        duration(group["seconds"]),
    )
