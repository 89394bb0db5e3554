"""CARLA's sensors. Each reading belongs to exactly the tick that was requested."""

from __future__ import annotations

import contextlib
import queue
from typing import Any, Callable, Mapping

import numpy as np

from outpace_worker import names
from outpace_worker.envs.images import copy_image
from outpace_worker.errors import UsageError
from outpace_worker.simulators.adapter import byte_box, float_box
from outpace_worker.simulators.carla_world import CarlaWorld

_DEFAULT_POSITION = (1.6, 0.0, 1.7)  # On the bonnet.
_DEPTH_METRES = np.array([65536, 256, 1, 0], np.float32) * (1000 / (256**3 - 1))


def _bgra(image: Any) -> np.ndarray[Any, Any]:
    """Return a view of the pixels, which is valid only while `image` is referenced."""
    return np.frombuffer(image.raw_data, np.uint8).reshape(image.height, image.width, 4)


def _rgb(image: Any) -> np.ndarray[Any, Any]:
    rgb = np.empty((image.height, image.width, 3), np.uint8)
    copy_image(rgb, _bgra(image)[:, :, 2::-1])
    return rgb


def _imu(data: Any) -> np.ndarray[Any, Any]:
    parts = [getattr(part, axis) for part in (data.accelerometer, data.gyroscope) for axis in "xyz"]
    return np.array([*parts, data.compass], np.float32)


_READERS: dict[str, Callable[[Any], Any]] = {
    "sensor.camera.rgb": _rgb,
    "sensor.camera.depth": lambda image: (_bgra(image) @ _DEPTH_METRES)[:, :, None],
    "sensor.camera.semantic_segmentation": lambda image: _bgra(image)[:, :, 2:3].copy(),
    "sensor.other.imu": _imu,
    "sensor.other.gnss": lambda data: np.array([data.latitude, data.longitude, data.altitude]),
}


class TickSensor:
    """A sensor that reports at every tick. Its data may arrive after `tick` has returned."""

    def __init__(self, world: CarlaWorld, name: str, config: Any, size: tuple[int, int]) -> None:
        attributes = dict(config)
        kind, read = attributes.pop("type"), attributes.pop("read", None)
        at, rotation = (
            attributes.pop("at", _DEFAULT_POSITION),
            attributes.pop("rotation", (0, 0, 0)),
        )
        for key, value in (("at", at), ("rotation", rotation)):
            if np.shape(value) != (3,) or np.asarray(value).dtype.kind not in "iuf":
                raise UsageError(f"The sensor {name}'s {key} is {value!r}. Give 3 numbers.")
        if "sensor_tick" in attributes:
            raise UsageError(f"The sensor {name} must report at every tick. Leave out sensor_tick.")
        if is_camera(config):
            attributes = {"image_size_y": size[0], "image_size_x": size[1], **attributes}
        blueprint = world.blueprint(kind, attributes)
        if read is None and kind not in _READERS:
            raise UsageError(
                f"The sensor {name} needs a function from its data to an array: give it "
                f"read: file.py:Name. Only these need none: {', '.join(_READERS)}."
            )
        self._name = name
        self._read = names.load(read, "reader") if isinstance(read, str) else read or _READERS[kind]
        self._queue: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._last_data: Any = None  # Kept alive, because a user's reader may return a view of it.
        world.attach(blueprint, at, rotation).listen(self._queue.put)

    @property
    def has_reported(self) -> bool:
        return not self._queue.empty()

    def read(self, frame: int, timeout: float) -> np.ndarray[Any, Any]:
        with contextlib.suppress(queue.Empty):
            data = self._queue.get(timeout=timeout)
            while data.frame < frame:
                data = self._queue.get(timeout=timeout)
            if data.frame == frame:
                self._last_data = data
                return np.asarray(self._read(data))
        raise ConnectionError(
            f"The sensor {self._name} sent nothing for frame {frame}. If the CARLA server is "
            "only slow, give --env-arg timeout=SECONDS."
        )


class EventSensor:
    """A sensor that reports only when something happens, so nothing waits for it."""

    def __init__(self, world: CarlaWorld, kind: str) -> None:
        self._queue: queue.SimpleQueue[Any] = queue.SimpleQueue()
        world.attach(world.blueprint(kind, {})).listen(self._queue.put)

    def take(self, after_frame: int) -> list[Any]:
        events = [self._queue.get() for _ in range(self._queue.qsize())]
        return [event for event in events if event.frame > after_frame]


def parse_sensors(config: Any) -> dict[str, Mapping[str, Any]]:
    """Return each sensor's config by name. A plain string is short for `{"type": string}`."""
    config = names.load(config, "sensors") if isinstance(config, str) else config
    if isinstance(config, Mapping) and "state" not in config:
        configs = {name: {"type": x} if isinstance(x, str) else x for name, x in config.items()}
        if all(isinstance(x, Mapping) and isinstance(x.get("type"), str) for x in configs.values()):
            return configs
    raise UsageError(
        f"The env's sensors are {config!r}. Give each a name other than state, and a type: "
        "sensors='{front: sensor.camera.rgb, top: {type: sensor.camera.depth, at: [0, 0, 9]}}'"
    )


def is_camera(config: Mapping[str, Any]) -> bool:
    return bool(config["type"].startswith("sensor.camera."))


def space_of(reading: np.ndarray[Any, Any]) -> Any:
    return (byte_box if reading.dtype == np.uint8 else float_box)(*reading.shape)
