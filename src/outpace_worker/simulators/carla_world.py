"""Take control of a CARLA world, add the car, and afterwards restore the world."""

from __future__ import annotations

import contextlib
import json
import math
import os
import socket
from typing import Any

from outpace_worker.errors import UsageError, suggest
from outpace_worker.simulators.carla_server import CarlaServer

_ROLE_PREFIX = "outpace "
_SETTINGS = ("synchronous_mode", "fixed_delta_seconds", "no_rendering_mode", "max_substeps")
_MAX_SUBSTEPS = 16
_TICK_WAIT_SECONDS = 0.5
_RESTORE_SECONDS = 1.0
_LOADING_SECONDS = 100.0


class CarlaWorld:
    """Stores the world's original settings, and this process's identity, in the car's role name.

    If this process is killed, the next one reads the name to see what to remove and restore.
    """

    def __init__(self, carla: Any, server: CarlaServer, timeout: float) -> None:
        self._carla, self._server, self._timeout = carla, server, timeout
        self.world = server.world
        self.vehicle: Any = None
        self._sensors: list[Any] = []
        self._original_settings: dict[str, Any] = {}

    def set_up(self, town: str | None, vehicle: str, tick_seconds: float, renders: bool) -> None:
        self._remove_leftovers()
        if town:
            self._load(town)
        self.map = self.world.get_map()
        self.starts = self.map.get_spawn_points()
        settings = self.world.get_settings()
        substeps = math.ceil(tick_seconds / settings.max_substep_delta_time - 1e-6)
        if substeps > _MAX_SUBSTEPS:  # CARLA would only warn, and get its physics wrong.
            longest = _MAX_SUBSTEPS * settings.max_substep_delta_time
            raise UsageError(f"tick_seconds can be {longest:g} at most. Use --set action_repeat=N.")
        self._original_settings = {key: getattr(settings, key) for key in _SETTINGS}
        owner = {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "settings": self._original_settings,
        }
        owner["role"] = "hero"  # A large map loads ground only around a role name with this word.
        blueprint = self.blueprint(vehicle, {"role_name": _ROLE_PREFIX + json.dumps(owner)})
        spawned = (self.world.try_spawn_actor(blueprint, start) for start in self.starts)
        self.vehicle = next((car for car in spawned if car is not None), None)
        if self.vehicle is None:
            raise UsageError("The map has no free spawn point. Clear it, or give another town.")
        values = True, tick_seconds, not renders, max(substeps, settings.max_substeps)
        self._apply(dict(zip(_SETTINGS, values)))

    def blueprint(self, kind: str, attributes: dict[str, Any]) -> Any:
        library = {each.id: each for each in self.world.get_blueprint_library()}
        if kind not in library:
            similar = [name for name in library if name.split(".")[0] == kind.split(".")[0]]
            raise UsageError(
                f"The CARLA server has no {kind!r}.{suggest(kind, library)} "
                f"It has: {', '.join(sorted(similar or library))}."
            )
        blueprint = self.world.get_blueprint_library().find(kind)
        for name, value in attributes.items():
            if not blueprint.has_attribute(name):
                known = [attribute.id for attribute in blueprint]
                raise UsageError(f"{kind} has no attribute {name!r}.{suggest(name, known)}")
            blueprint.set_attribute(name, str(value))
        return blueprint

    def attach(self, blueprint: Any, at: Any = (0, 0, 0), rotation: Any = (0, 0, 0)) -> Any:
        carla = self._carla
        transform = carla.Transform(
            carla.Location(*map(float, at)), carla.Rotation(*map(float, rotation))
        )
        self._sensors.append(self.world.spawn_actor(blueprint, transform, attach_to=self.vehicle))
        return self._sensors[-1]

    def tick(self) -> int:
        try:
            return int(self.world.tick(self._timeout))
        except RuntimeError:
            raise ConnectionError(
                f"The CARLA server at {self._server.address} did not tick in {self._timeout:g} s. "
                "If it is only slow, give --env-arg timeout=SECONDS."
            ) from None

    def restore(self) -> None:
        """Stop at the first call that fails: the server is gone, and the others would time out."""
        vehicle, self.vehicle = self.vehicle, None
        if vehicle is not None:
            self._server.client.set_timeout(_RESTORE_SECONDS)
            with contextlib.suppress(RuntimeError):
                for sensor in self._sensors:
                    sensor.stop()
                self._remove(vehicle, self._sensors, self._original_settings)

    def _remove(self, vehicle: Any, sensors: list[Any], settings: dict[str, Any]) -> None:
        for sensor in sensors:
            sensor.destroy()
        self._apply(settings)
        vehicle.destroy()  # Last, because its role name holds the original settings.

    def _apply(self, values: dict[str, Any]) -> None:
        settings = self.world.get_settings()
        for key, value in values.items():
            setattr(settings, key, value)
        self.world.apply_settings(settings)

    def _remove_leftovers(self) -> None:
        if self.world.get_settings().synchronous_mode:
            if not self._server.was_launched and self._is_ticked_by_another_client():
                raise self._busy_error()
            self.tick()  # A new client sees no actors until the first tick.
        actors = self.world.get_actors()
        for vehicle in actors.filter("vehicle.*"):
            role = vehicle.attributes.get("role_name", "")
            if role.startswith(_ROLE_PREFIX):
                owner = json.loads(role[len(_ROLE_PREFIX) :])
                if owner["host"] == socket.gethostname() and _is_running(owner["pid"]):
                    raise self._busy_error()
                sensors = actors.filter("sensor.*")
                attached = [
                    s for s in sensors if s.parent is not None and s.parent.id == vehicle.id
                ]
                self._remove(vehicle, attached, owner["settings"])

    def _is_ticked_by_another_client(self) -> bool:
        try:
            for _ in range(2):  # The first tick may come from a client that has just left.
                self.world.wait_for_tick(_TICK_WAIT_SECONDS)
        except RuntimeError:
            return False
        return True

    def _busy_error(self) -> UsageError:
        return UsageError(
            f"Another client is driving the CARLA server at {self._server.address}, and only one "
            "may tick. End it, or start a second server on another port."
        )

    def _load(self, town: str) -> None:
        """Load a town only if it is not loaded, because the server leaks memory with each load."""
        client = self._server.client
        if self.world.get_map().name.rpartition("/")[2] != town:
            known = sorted(path.rpartition("/")[2] for path in client.get_available_maps())
            if town not in known:
                raise UsageError(f"The CARLA server has no {town!r}, only {', '.join(known)}.")
            client.set_timeout(max(_LOADING_SECONDS, self._timeout))
            self.world = client.load_world(town, False)
            client.set_timeout(self._timeout)


def _is_running(pid: int) -> bool:
    if os.name != "posix":  # On Windows any signal would kill the process.
        return False
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True
