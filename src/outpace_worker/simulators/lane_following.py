"""CARLA's task: keep to the middle of the lane, at a steady speed."""

from __future__ import annotations

import cmath
import math
from typing import Any, NamedTuple

_TARGET_SPEED = 8.0  # Metres a second.
_MARGIN = 0.5  # Metres beyond the lane's edge.
_CRASH_REWARD, _CROSSING_REWARD = -10.0, -1.0
_LOOK_AHEAD, _MIN_MOVE = 10.0, 0.1  # Metres.
_STEER_FOR_A_BEND = 0.24  # For a wheelbase of 2.9 m, and wheels that turn by up to 70 degrees.
_CRUISING_THROTTLE = 0.4


class Drive(NamedTuple):
    """The input of a reward function, in metres, seconds and radians. Right is positive."""

    speed: float  # Along the lane.
    offset: float  # From the middle of the lane.
    heading: float  # Relative to the lane's direction.
    bend: float  # How far the lane turns in the next 10 m.
    steer: float
    throttle: float
    lane_width: float
    collisions: list[Any]  # CARLA's events, since the step before.
    crossings: list[Any]
    vehicle: Any
    world: Any


STATE_SIZE = Drive._fields.index("lane_width")  # The fields before `lane_width` are observed.


def reward(drive: Drive) -> tuple[float, bool]:
    """Return the reward, and whether the episode terminates."""
    half_width = drive.lane_width / 2
    if drive.collisions or abs(drive.offset) > half_width + _MARGIN:
        return _CRASH_REWARD, True
    speed_score = 1 - abs(drive.speed - _TARGET_SPEED) / _TARGET_SPEED
    centred = max(0.0, 1 - abs(drive.offset) / half_width)
    penalty = _CROSSING_REWARD if drive.crossings else 0.0
    return min(speed_score, speed_score * centred) + penalty, False


def expert(obs: Any) -> tuple[float, float]:
    """Steer into the bend and back to the middle of the lane, and hold the target speed."""
    speed, offset, heading, bend = obs["state"][:4]
    wanted_heading = -math.atan(offset / (2.0 + 0.5 * abs(speed)))
    steer = _STEER_FOR_A_BEND * bend + 0.6 * (wanted_heading - heading)
    return steer, _CRUISING_THROTTLE + 0.5 * (_TARGET_SPEED - speed)


class Lane:
    """Tracks the lane that the car started in. Using the nearest lane would hide a lane change."""

    def __init__(self, road: Any, start: Any) -> None:
        self._road, self._waypoint = road, road.get_waypoint(start)

    def follow(self, vehicle: Any) -> tuple[float, float, float, float, float]:
        """Return the car's speed, offset and heading, and the lane's bend and width there."""
        transform, velocity = vehicle.get_transform(), vehicle.get_velocity()
        location, waypoint = transform.location, self._waypoint
        along = _relative_position(waypoint, location)[0].real
        if abs(along) > _MIN_MOVE:
            options = waypoint.next(along) if along > 0 else waypoint.previous(-along)
            options = options or [self._road.get_waypoint(location)]  # The lane has ended.
            waypoint = (
                min(options, key=lambda option: abs(_bend(option)))
                if len(options) > 1
                else options[0]
            )
            self._waypoint = waypoint
        position, yaw = _relative_position(waypoint, location)
        speed = (complex(velocity.x, velocity.y) * cmath.rect(1, -math.radians(yaw))).real
        heading = _angle_between(yaw, transform.rotation.yaw)
        return speed, position.imag, heading, _bend(waypoint), waypoint.lane_width


def _relative_position(waypoint: Any, location: Any) -> tuple[complex, float]:
    """Return the position (real: along the lane, imaginary: to the right) and the lane's yaw."""
    middle = waypoint.transform
    centre, yaw = middle.location, middle.rotation.yaw
    position = complex(location.x - centre.x, location.y - centre.y)
    return position * cmath.rect(1, -math.radians(yaw)), yaw


def _bend(waypoint: Any) -> float:
    """Return how far the lane turns ahead. At a fork, use the straightest branch."""
    yaw = waypoint.transform.rotation.yaw
    bends = [
        _angle_between(yaw, ahead.transform.rotation.yaw) for ahead in waypoint.next(_LOOK_AHEAD)
    ]
    return min(bends, key=abs, default=0.0)


def _angle_between(start: float, end: float) -> float:
    return math.radians((end - start + 180) % 360 - 180)
