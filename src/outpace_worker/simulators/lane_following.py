"""CARLA's task: keep to the middle of the lane, at a steady speed."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

_CRUISING = 8.0  # Metres a second.
_VERGE = 0.5  # Metres beyond the lane's edge.
_CRASH, _CROSSING = -10.0, -1.0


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


def on_the_road(road: Any, vehicle: Any) -> tuple[float, float, float, float, float]:
    """Its speed, offset, heading and bend, and the width of the nearest lane."""
    place, velocity = vehicle.get_transform(), vehicle.get_velocity()
    location = place.location
    waypoint = road.get_waypoint(location)
    middle = waypoint.transform
    centre, yaw = middle.location, middle.rotation.yaw
    cos, sin = math.cos(math.radians(yaw)), math.sin(math.radians(yaw))
    offset = (location.y - centre.y) * cos - (location.x - centre.x) * sin
    bends = [_turn(yaw, ahead.transform.rotation.yaw) for ahead in waypoint.next(10.0)]
    speed, heading = velocity.x * cos + velocity.y * sin, _turn(yaw, place.rotation.yaw)
    return speed, offset, heading, min(bends, key=abs, default=0.0), waypoint.lane_width


def _turn(start: float, end: float) -> float:
    return math.radians((end - start + 180) % 360 - 180)
