"""A CARLA world that is ours to tick, with our car in it, and that is left as it was found."""

from __future__ import annotations

import contextlib
import json
import math
import os
import socket
from typing import Any

from outpace_worker.errors import UsageError, suggest
from outpace_worker.simulators.carla_server import Server

_MARK = "outpace "
_SETTINGS = ("synchronous_mode", "fixed_delta_seconds", "no_rendering_mode", "max_substeps")
_MOST_SUBSTEPS = 16
_LISTENING_SECONDS = 0.5
_LEAVING_SECONDS = 1.0
_LOADING_SECONDS = 100.0


class World:
    """The car's role name holds the settings that were found, and who changed them.

    If this process is killed, the next one reads there what to clear away and to put back.
    """

    def __init__(self, carla: Any, server: Server, timeout: float) -> None:
        self._carla, self._server, self._timeout = carla, server, timeout
        self.world = server.world
        self.vehicle: Any = None
        self._sensors: list[Any] = []
        self._found: dict[str, Any] = {}

    def enter(self, town: str | None, vehicle: str, tick_seconds: float, renders: bool) -> None:
        self._clear_away_leftovers()
        if town:
            self._load(town)
        self.map = self.world.get_map()
        self.starts = self.map.get_spawn_points()
        settings = self.world.get_settings()
        substeps = math.ceil(tick_seconds / settings.max_substep_delta_time - 1e-6)
        if substeps > _MOST_SUBSTEPS:  # CARLA would only warn, and get its physics wrong.
            longest = _MOST_SUBSTEPS * settings.max_substep_delta_time
            raise UsageError(f"tick_seconds can be {longest:g} at most. Use --set action_repeat=N.")
        self._found = {key: getattr(settings, key) for key in _SETTINGS}
        note = {"host": socket.gethostname(), "pid": os.getpid(), "settings": self._found}
        note["role"] = "hero"  # A large map loads ground only around a role name with this word.
        blueprint = self.blueprint(vehicle, {"role_name": _MARK + json.dumps(note)})
        spawned = (self.world.try_spawn_actor(blueprint, start) for start in self.starts)
        self.vehicle = next((car for car in spawned if car is not None), None)
        if self.vehicle is None:
            raise UsageError("The map has no free spawn point. Clear it, or give another town.")
        ours = True, tick_seconds, not renders, max(substeps, settings.max_substeps)
        self._apply(dict(zip(_SETTINGS, ours)))

    def blueprint(self, kind: str, attributes: dict[str, Any]) -> Any:
        library = {each.id: each for each in self.world.get_blueprint_library()}
        if kind not in library:
            alike = [name for name in library if name.split(".")[0] == kind.split(".")[0]]
            raise UsageError(
                f"The CARLA server has no {kind!r}.{suggest(kind, library)} "
                f"It has: {', '.join(sorted(alike or library))}."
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
        place = carla.Transform(
            carla.Location(*map(float, at)), carla.Rotation(*map(float, rotation))
        )
        self._sensors.append(self.world.spawn_actor(blueprint, place, attach_to=self.vehicle))
        return self._sensors[-1]

    def tick(self) -> int:
        try:
            return int(self.world.tick(self._timeout))
        except RuntimeError:
            raise ConnectionError(
                f"The CARLA server at {self._server.address} did not tick in {self._timeout:g} s. "
                "If it is only slow, give --env-arg timeout=SECONDS."
            ) from None

    def leave(self) -> None:
        """One call that fails means that the server is gone, and the rest would only wait."""
        vehicle, self.vehicle = self.vehicle, None
        if vehicle is not None:
            self._server.client.set_timeout(_LEAVING_SECONDS)
            with contextlib.suppress(RuntimeError):
                for sensor in self._sensors:
                    sensor.stop()
                self._remove(vehicle, self._sensors, self._found)

    def _remove(self, vehicle: Any, sensors: list[Any], settings: dict[str, Any]) -> None:
        for sensor in sensors:
            sensor.destroy()
        self._apply(settings)
        vehicle.destroy()  # Last, since it holds the note.

    def _apply(self, values: dict[str, Any]) -> None:
        settings = self.world.get_settings()
        for key, value in values.items():
            setattr(settings, key, value)
        self.world.apply_settings(settings)

    def _clear_away_leftovers(self) -> None:
        if self.world.get_settings().synchronous_mode:
            if not self._server.is_ours and self._is_ticked():
                raise self._busy()
            self.tick()  # Until then a new client sees no actors.
        actors = self.world.get_actors()
        for vehicle in actors.filter("vehicle.*"):
            role = vehicle.attributes.get("role_name", "")
            if role.startswith(_MARK):
                note = json.loads(role[len(_MARK) :])
                if note["host"] == socket.gethostname() and _is_running(note["pid"]):
                    raise self._busy()
                sensors = actors.filter("sensor.*")
                own = [s for s in sensors if s.parent is not None and s.parent.id == vehicle.id]
                self._remove(vehicle, own, note["settings"])

    def _is_ticked(self) -> bool:
        try:
            for _ in range(2):  # The first may be the last of a client that has just gone.
                self.world.wait_for_tick(_LISTENING_SECONDS)
        except RuntimeError:
            return False
        return True

    def _busy(self) -> UsageError:
        return UsageError(
            f"Another client is driving the CARLA server at {self._server.address}, and only one "
            "may tick. End it, or start a second server on another port."
        )

    def _load(self, town: str) -> None:
        """Only if it must: a server leaks with each map that it loads."""
        client = self._server.client
        if self.world.get_map().name.rpartition("/")[2] != town:
            known = sorted(path.rpartition("/")[2] for path in client.get_available_maps())
            if town not in known:
                raise UsageError(f"The CARLA server has no {town!r}, only {', '.join(known)}.")
            client.set_timeout(max(_LOADING_SECONDS, self._timeout))
            self.world = client.load_world(town, False)
            client.set_timeout(self._timeout)


def _is_running(pid: int) -> bool:
    if os.name != "posix":  # There, any signal would end it.
        return False
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True
