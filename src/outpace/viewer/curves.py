"""The page's charts, and each group's curve in them. A single run is a group of one."""

from __future__ import annotations

import math
from itertools import pairwise
from typing import Any, NamedTuple

from outpace.run.history import START_ROW, Row
from outpace.run.metrics import policy_column
from outpace.run.seeds import band

_MAX_SPEED_POINTS = 120
_LEARNING = {"policy_loss": "Policy loss", "value_loss": "Value loss", "policy_lag": "Policy lag"}


class Chart(NamedTuple):
    title: str
    x: str
    y: str


def charts_for(policies: list[str]) -> list[Chart]:
    """The page leaves out a chart in which no run has values."""
    named = [(name, f" of {name}") for name in policies]
    return [
        Chart("Rating", "steps", "rating"),
        *(Chart(f"Return{of}", "steps", policy_column(name, "mean_return")) for name, of in named),
        Chart("Return", "seconds", "mean_return"),
        Chart("Return", "steps", "mean_return"),
        Chart("Steps a second", "seconds", "speed"),
        *(Chart(title, "steps", key) for key, title in _LEARNING.items()),
        *(
            Chart(title + of, "steps", policy_column(name, key))
            for name, of in named
            for key, title in _LEARNING.items()
        ),
    ]


def curves(charts: list[Chart], runs: list[list[Row]], have_ended: list[bool]) -> list[Any]:
    """For each chart, the runs' median and interval, or None."""
    bands = (
        band(list(map(_speeds, runs)) if y == "speed" else runs, x, y, have_ended)
        for _, x, y in charts
    )
    return [each and each._asdict() for each in bands]


def _speeds(rows: list[Row]) -> list[Row]:
    """Measure over several rows, since with overlap the duration of one row is noisy."""
    points = [START_ROW, *rows[:: max(1, math.ceil(len(rows) / _MAX_SPEED_POINTS))]]
    return [
        b | {"speed": (b["steps"] - a["steps"]) / (b["seconds"] - a["seconds"])}
        for a, b in pairwise(points)
        if b["seconds"] > a["seconds"]
    ]
