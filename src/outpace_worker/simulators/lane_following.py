"""CARLA's task: keep to the middle of the lane, at a steady speed."""

from __future__ import annotations

import cmath
import math
from typing import Any, NamedTuple

_CRUISING = 8.0  # Metres a second.
_VERGE = 0.5  # Metres beyond the lane's edge.
_CRASH, _CROSSING = -10.0, -1.0
_AHEAD, _LEAST_MOVE = 10.0, 0.1  # Metres.


class Drive(NamedTuple):
    """What a reward function is given. Metres, seconds and radians; to the right is positive."""

    speed: float  # Along the lane.
    offset: float  # From its middle.
    heading: float  # Against its direction.
    bend: float  # How far it turns in the next 10 m.
    steer: float
    throttle: float
    lane_width: float
    collisions: list[Any]  # CARLA's events, since the step before.
    crossings: list[Any]
    vehicle: Any
    world: Any


STATE_SIZE = Drive._fields.index("lane_width")  # Those before it are observed.


def reward(drive: Drive) -> tuple[float, bool]:
    """And whether the episode is over."""
    half_width = drive.lane_width / 2
    if drive.collisions or abs(drive.offset) > half_width + _VERGE:
        return _CRASH, True
    pace = 1 - abs(drive.speed - _CRUISING) / _CRUISING
    centred = max(0.0, 1 - abs(drive.offset) / half_width)
    return min(pace, pace * centred) + _CROSSING * bool(drive.crossings), False


class Lane:
    """The one that the car began in. The nearest would let it drift into the next unnoticed."""

    def __init__(self, road: Any, start: Any) -> None:
        self._road, self._waypoint = road, road.get_waypoint(start)

    def follow(self, vehicle: Any) -> tuple[float, float, float, float, float]:
        """The car's speed, offset and heading, and the lane's bend and width there."""
        place, velocity = vehicle.get_transform(), vehicle.get_velocity()
        location, waypoint = place.location, self._waypoint
        along = _against(waypoint, location)[0].real
        if abs(along) > _LEAST_MOVE:
            ways = waypoint.next(along) if along > 0 else waypoint.previous(-along)
            ways = ways or [self._road.get_waypoint(location)]  # The lane has ended.
            waypoint = min(ways, key=lambda way: abs(_bend(way))) if len(ways) > 1 else ways[0]
            self._waypoint = waypoint
        apart, yaw = _against(waypoint, location)
        speed = (complex(velocity.x, velocity.y) * cmath.rect(1, -math.radians(yaw))).real
        heading = _turn(yaw, place.rotation.yaw)
        return speed, apart.imag, heading, _bend(waypoint), waypoint.lane_width


def _against(waypoint: Any, location: Any) -> tuple[complex, float]:
    """How far it is along the lane and, as the imaginary part, to the right. And the lane's yaw."""
    middle = waypoint.transform
    centre, yaw = middle.location, middle.rotation.yaw
    apart = complex(location.x - centre.x, location.y - centre.y)
    return apart * cmath.rect(1, -math.radians(yaw)), yaw


def _bend(waypoint: Any) -> float:
    """At a fork, that of the straightest way."""
    yaw = waypoint.transform.rotation.yaw
    bends = [_turn(yaw, ahead.transform.rotation.yaw) for ahead in waypoint.next(_AHEAD)]
    return min(bends, key=abs, default=0.0)


def _turn(start: float, end: float) -> float:
    return math.radians((end - start + 180) % 360 - 180)
