"""`carla:HOST:PORT` and `carla:PATH`: one car in CARLA."""

from __future__ import annotations

import contextlib
import random
import time
from typing import Any, Sequence

import numpy as np

from outpace_worker import names
from outpace_worker.errors import UsageError
from outpace_worker.simulators import carla_sensors, lane_following
from outpace_worker.simulators.adapter import (
    Adapter,
    Box,
    Dict,
    float_box,
    import_client,
    list_arg,
    number_arg,
    random_seed,
    text_arg,
)
from outpace_worker.simulators.carla_sensors import EventSensor, TickSensor
from outpace_worker.simulators.carla_server import CarlaServer
from outpace_worker.simulators.carla_world import CarlaWorld
from outpace_worker.simulators.lane_following import STATE_SIZE, Drive

_INSTALL = (
    "CARLA 0.9.16's client needs Python 3.10 to 3.12. In an environment with one, run "
    "`pip install numpy carla==0.9.16`, or your server's version"
)
_IMAGE_SIZE = (84, 84)
_LANDING_SECONDS = 0.5  # Spawn points are above the road.
_MAX_BRAKE = 0.5  # With the full brake available, an untrained policy would hardly move.


class Carla(Adapter):
    tick_limit = 1000
    accepts_reset_seed = False  # A seed sets the start position, but the physics may not repeat.
    action_space = Box(np.array([-1.0, -_MAX_BRAKE]), 1.0, (2,))  # Steering, and throttle.

    def __init__(
        self,
        location: str,
        index: int = 0,
        image_size: tuple[int, int] | None = None,
        sensors: Any = None,
        reward: Any = None,
        town: str | None = None,
        vehicle: str = "vehicle.tesla.model3",
        tick_seconds: float = 0.05,
        args: Sequence[str] | str = (),
        timeout: float = 20.0,
    ) -> None:
        self._carla = import_client("carla", _INSTALL)
        self._timeout = number_arg("timeout", timeout)
        self._landing_ticks = max(
            2, round(_LANDING_SECONDS / number_arg("tick_seconds", tick_seconds))
        )
        function = names.load(reward, "reward") if isinstance(reward, str) else reward
        self._reward = lane_following.reward if function is None else function
        if not callable(self._reward):
            raise UsageError(f"The env's reward is {reward!r}. Give a function, as file.py:Name.")
        self._random = random.Random(random_seed())
        configs = carla_sensors.parse_sensors(
            {"camera": "sensor.camera.rgb"} if sensors is None else sensors
        )
        with contextlib.ExitStack() as stack:
            server = CarlaServer(self._carla, location, index, list_arg("args", args), timeout)
            stack.callback(server.close)
            self._world = world = CarlaWorld(self._carla, server, timeout)
            stack.callback(world.restore)
            renders = any(map(carla_sensors.is_camera, configs.values()))
            world.set_up(
                town and text_arg("town", town), text_arg("vehicle", vehicle), tick_seconds, renders
            )
            size = image_size or _IMAGE_SIZE
            self._sensors = {
                name: TickSensor(world, name, config, size) for name, config in configs.items()
            }
            self._collisions = EventSensor(world, "sensor.other.collision")
            self._crossings = EventSensor(world, "sensor.other.lane_invasion")
            self._wait_for_sensors()
            spaces = {name: carla_sensors.space_of(x) for name, x in self.reset()[0].items()}
            self.observation_space = Dict({**spaces, "state": float_box(STATE_SIZE)})
            self.close = stack.pop_all().close

    def reset(self, seed: int | None = None) -> tuple[dict[str, Any], dict[str, Any]]:
        """Move the car to a start. Respawning it or loading a map is slow, and leaks memory."""
        if seed is not None:
            self._random.seed(seed)
        carla, vehicle = self._carla, self._world.vehicle
        vehicle.apply_control(carla.VehicleControl(brake=1.0))
        vehicle.set_target_velocity(carla.Vector3D())
        vehicle.set_target_angular_velocity(carla.Vector3D())
        start = self._random.choice(self._world.starts)
        vehicle.set_transform(start)
        self._lane = lane_following.Lane(self._world.map, start.location)
        for _ in range(self._landing_ticks):
            self._first_frame = self._world.tick()
        self._totals = {"collided": False, "crossings": 0, "mean_speed": 0.0}
        self._ticks = 0
        return self._observe(self._first_frame, 0.0, 0.0)[0], {}

    def step(self, action: Any) -> tuple[dict[str, Any], Any, bool, bool, dict[str, Any]]:
        steer, throttle = map(float, action)
        control = self._carla.VehicleControl(max(throttle, 0.0), steer, max(-throttle, 0.0))
        self._world.vehicle.apply_control(control)
        obs, drive = self._observe(self._world.tick(), steer, throttle)
        result = self._reward(drive)
        reward, terminated = (
            result if isinstance(result, tuple) else (result, lane_following.reward(drive)[1])
        )
        totals = self._totals
        self._ticks += 1
        totals["collided"] = totals["collided"] or bool(drive.collisions)
        totals["crossings"] += len(drive.crossings)
        totals["mean_speed"] += (drive.speed - totals["mean_speed"]) / self._ticks
        return obs, reward, bool(terminated), False, dict(totals)

    def _observe(self, frame: int, steer: float, throttle: float) -> tuple[dict[str, Any], Drive]:
        world = self._world
        *motion, lane_width = self._lane.follow(world.vehicle)
        obs = {name: sensor.read(frame, self._timeout) for name, sensor in self._sensors.items()}
        obs["state"] = np.array([*motion, steer, throttle], np.float32)
        events = self._collisions.take(self._first_frame), self._crossings.take(self._first_frame)
        drive = Drive._make(
            [*motion, steer, throttle, lane_width, *events, world.vehicle, world.world]
        )
        return obs, drive

    def _wait_for_sensors(self) -> None:
        """Tick until all report. A sensor subscribes in the background, and misses early ticks."""
        deadline = time.monotonic() + self._timeout
        while time.monotonic() < deadline:
            self._world.tick()
            if all(sensor.has_reported for sensor in self._sensors.values()):
                return
            time.sleep(0.02)
