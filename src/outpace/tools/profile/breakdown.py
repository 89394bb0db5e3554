"""A thread's time as a flat list of entries, which can be filtered and grouped."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

from outpace.tools.profile.stacks import Location
from outpace_worker.profiler.networks import ForwardPass

Key = TypeVar("Key", bound=Hashable)

PHASES = ("env", "reset", "render", "inference", "learning", "ipc", "other")
STARTUP = "startup"  # Imports and set-up. The shares leave this phase out.
SECTION_PHASES = ("other", "env", "reset", "render")  # For each section of the probe's counters.


class TimeEntry(NamedTuple):
    phase: str
    seconds: float = 0.0
    cpu: float = 0.0
    activity: str = ""
    location: Location | None = None  # The line to show to the user.
    is_evaluation: bool = False
    under: str = ""  # The user's function that the loop called, if `location` is deeper.
    forward: ForwardPass | None = None

    @property
    def function(self) -> Location | None:
        """A key to group by function. Each line of a script's top level is a group of its own."""
        if self.location is None or self.location.function == "<module>":
            return self.location
        return self.location._replace(line=0)


class Breakdown(list[TimeEntry]):
    @property
    def seconds(self) -> float:
        return sum(entry.seconds for entry in self)

    @property
    def cpu(self) -> float:
        return sum(entry.cpu for entry in self)

    @property
    def waited(self) -> float:
        return self.seconds - self.cpu

    @property
    def hottest_line(self) -> str:
        location = self.most_common(lambda entry: entry.location)
        text = f"{location.file}:{location.line}" if location else "a line that was not sampled"
        under = self.of(location=location).most_common(lambda entry: entry.under)
        return f"{text}, under {under}" if under else text

    @property
    def forward(self) -> ForwardPass | None:
        """The most common forward pass, but with the size of the largest network that was seen."""
        usual = self.most_common(lambda entry: entry.forward)
        if usual is None:
            return None
        passes = [entry.forward for entry in self if entry.forward]
        return usual._replace(
            parameters=max(each.parameters for each in passes),
            has_images=any(each.has_images for each in passes),
        )

    def of(self, *phases: str, **fields: Any) -> Breakdown:
        """Select the entries that are in any of `phases`, and that have these field values."""
        return Breakdown(
            entry
            for entry in self
            if (not phases or entry.phase in phases)
            and all(getattr(entry, name) == value for name, value in fields.items())
        )

    def at(self, is_wanted: Callable[[Location], object]) -> Breakdown:
        return Breakdown(entry for entry in self if entry.location and is_wanted(entry.location))

    def scaled(self, factor: float) -> Breakdown:
        return Breakdown(e._replace(seconds=e.seconds * factor, cpu=e.cpu * factor) for e in self)

    def group_by(self, key: Callable[[TimeEntry], Key | None]) -> list[tuple[Key, Breakdown]]:
        """Return the groups, longest first. Entries whose key is None are left out."""
        groups: dict[Key, Breakdown] = defaultdict(Breakdown)
        for entry in self:
            if (name := key(entry)) is not None:
                groups[name].append(entry)
        return sorted(groups.items(), key=lambda group: -group[1].seconds)

    def most_common(self, key: Callable[[TimeEntry], Key | None]) -> Key | None:
        return next((name for name, _ in self.group_by(key)), None)

    def shares(self) -> dict[str, float]:
        total = self.of(*PHASES).seconds
        if not total:
            return dict.fromkeys(PHASES, 0.0) | {"other": 1.0}
        return {phase: self.of(phase).seconds / total for phase in PHASES}
