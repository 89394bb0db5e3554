"""CARLA's sensors, each read for the very tick that was asked for."""

from __future__ import annotations

import contextlib
import queue
from typing import Any, Callable, Mapping

import numpy as np

from outpace_worker import names
from outpace_worker.envs.images import copy_image
from outpace_worker.errors import UsageError
from outpace_worker.simulators.adapter import numbers, picture
from outpace_worker.simulators.carla_world import World

_ON_THE_BONNET = (1.6, 0.0, 1.7)
_DEPTH_METRES = np.array([65536, 256, 1, 0], np.float32) * (1000 / (256**3 - 1))


def _bgra(image: Any) -> np.ndarray[Any, Any]:
    """A view, which does not keep the image alive."""
    return np.frombuffer(image.raw_data, np.uint8).reshape(image.height, image.width, 4)


def _rgb(image: Any) -> np.ndarray[Any, Any]:
    rgb = np.empty((image.height, image.width, 3), np.uint8)
    copy_image(rgb, _bgra(image)[:, :, 2::-1])
    return rgb


def _inertia(data: Any) -> np.ndarray[Any, Any]:
    parts = [getattr(part, axis) for part in (data.accelerometer, data.gyroscope) for axis in "xyz"]
    return np.array([*parts, data.compass], np.float32)


_READERS: dict[str, Callable[[Any], Any]] = {
    "sensor.camera.rgb": _rgb,
    "sensor.camera.depth": lambda image: (_bgra(image) @ _DEPTH_METRES)[:, :, None],
    "sensor.camera.semantic_segmentation": lambda image: _bgra(image)[:, :, 2:3].copy(),
    "sensor.other.imu": _inertia,
    "sensor.other.gnss": lambda data: np.array([data.latitude, data.longitude, data.altitude]),
}


class Sensor:
    """One that reports at every tick, though perhaps after `tick` has returned."""

    def __init__(self, world: World, name: str, given: Any, size: tuple[int, int]) -> None:
        attributes = dict(given)
        kind, read = attributes.pop("type"), attributes.pop("read", None)
        at, rotation = attributes.pop("at", _ON_THE_BONNET), attributes.pop("rotation", (0, 0, 0))
        for key, given_place in (("at", at), ("rotation", rotation)):
            if np.shape(given_place) != (3,) or np.asarray(given_place).dtype.kind not in "iuf":
                raise UsageError(f"The sensor {name}'s {key} is {given_place!r}. Give 3 numbers.")
        if "sensor_tick" in attributes:
            raise UsageError(f"The sensor {name} must report at every tick. Leave out sensor_tick.")
        if is_camera(given):
            attributes = {"image_size_y": size[0], "image_size_x": size[1], **attributes}
        blueprint = world.blueprint(kind, attributes)
        if read is None and kind not in _READERS:
            raise UsageError(
                f"The sensor {name} needs a function from its data to an array: give it "
                f"read: file.py:Name. Only these need none: {', '.join(_READERS)}."
            )
        self._name = name
        self._read = names.load(read, "reader") if isinstance(read, str) else read or _READERS[kind]
        self._arrived: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._held: Any = None  # A user's reader may have returned a view of it.
        world.attach(blueprint, at, rotation).listen(self._arrived.put)

    @property
    def has_reported(self) -> bool:
        return not self._arrived.empty()

    def read(self, frame: int, timeout: float) -> np.ndarray[Any, Any]:
        with contextlib.suppress(queue.Empty):
            data = self._arrived.get(timeout=timeout)
            while data.frame < frame:
                data = self._arrived.get(timeout=timeout)
            if data.frame == frame:
                self._held = data
                return np.asarray(self._read(data))
        raise ConnectionError(
            f"The sensor {self._name} sent nothing for frame {frame}. If the CARLA server is "
            "only slow, give --env-arg timeout=SECONDS."
        )


class Events:
    """A sensor that reports only when something happens, and so is never waited for."""

    def __init__(self, world: World, kind: str) -> None:
        self._arrived: queue.SimpleQueue[Any] = queue.SimpleQueue()
        world.attach(world.blueprint(kind, {})).listen(self._arrived.put)

    def take(self, after_frame: int) -> list[Any]:
        events = [self._arrived.get() for _ in range(self._arrived.qsize())]
        return [event for event in events if event.frame > after_frame]


def described(given: Any) -> dict[str, Mapping[str, Any]]:
    """By name, each a mapping with a `type`, which is all that it need be given as."""
    given = names.load(given, "sensors") if isinstance(given, str) else given
    if isinstance(given, Mapping) and "state" not in given:
        whole = {name: {"type": x} if isinstance(x, str) else x for name, x in given.items()}
        if all(isinstance(x, Mapping) and isinstance(x.get("type"), str) for x in whole.values()):
            return whole
    raise UsageError(
        f"The env's sensors are {given!r}. Give each a name other than state, and a type: "
        "sensors='{front: sensor.camera.rgb, top: {type: sensor.camera.depth, at: [0, 0, 9]}}'"
    )


def is_camera(given: Mapping[str, Any]) -> bool:
    return bool(given["type"].startswith("sensor.camera."))


def space_of(reading: np.ndarray[Any, Any]) -> Any:
    return (picture if reading.dtype == np.uint8 else numbers)(*reading.shape)
