"""A stand-in for CARLA 0.9.16 on loopback: its msgpack calls, its sensor streams, and a ring road.

It needs msgpack. It adds its starts to the file in STANDIN_LOG, and answers the call `standin`
with what a test wants to know.
"""

import argparse
import cmath
import contextlib
import json
import math
import os
import random
import socket
import struct
import sys
import threading
import time
from dataclasses import dataclass, field

import msgpack

RADIUS, LANE = 100.0, 3.5
CENTRE = -1j * RADIUS  # Positions are x + yj, and CARLA's y is OpenDRIVE's mirrored.
ROAD = f"""<?xml version="1.0"?>
<OpenDRIVE>
 <header revMajor="1" revMinor="4"><geoReference>+lat_0=0 +lon_0=0</geoReference></header>
 <road id="1" length="620" junction="-1">
  <planView>
   <geometry s="0" x="0" y="0" hdg="0" length="620"><arc curvature="{1 / RADIUS}"/></geometry>
  </planView>
  <lanes><laneSection s="0">
   <left><lane id="1" type="driving">
    <width sOffset="0" a="{LANE}" b="0" c="0" d="0"/>
    <roadMark sOffset="0" type="solid" width="0.1"/>
   </lane></left>
   <center><lane id="0" type="none"><roadMark sOffset="0" type="solid" width="0.1"/></lane></center>
   <right><lane id="-1" type="driving">
    <width sOffset="0" a="{LANE}" b="0" c="0" d="0"/>
    <roadMark sOffset="0" type="solid" width="0.1"/>
   </lane></right>
  </laneSection></lanes>
 </road>
</OpenDRIVE>"""
LARGE_MAP = "Town12"  # Its ground is loaded only around a hero.
RAIL = 1.7  # From the lane's middle, on the outside.
WORLD_STREAM = 1
# Indices in the client's registry of sensors.
WORLD, COLLISION, CAMERAS = 17, 0, {"sensor.camera.rgb": 13, "sensor.camera.depth": 1}
INT, FLOAT, TEXT = 2, 3, 4
LENS = {"image_size_x": (INT, "800"), "image_size_y": (INT, "600"), "fov": (FLOAT, "90")}
BLUEPRINTS = {
    "vehicle.tesla.model3": {"role_name": (TEXT, "autopilot")},
    "sensor.other.collision": {},
    "sensor.other.lane_invasion": {},
    **dict.fromkeys(CAMERAS, LENS),
}
BOX = [[0.0] * 3, [2.0, 0.8, 0.8], [0.0] * 3]


@dataclass
class Actor:
    description: list
    at: complex
    yaw: float
    parent: int = 0
    speed: float = 0.0
    control: list = field(default_factory=lambda: [0, 0, 0, False, False, False, 0])

    @property
    def kind(self):
        return self.description[1]

    @property
    def is_a_hero(self):
        role = next((value for name, _, value in self.description[2] if name == "role_name"), "")
        return "hero" in role or "ego_vehicle" in role

    def drive(self, seconds):
        throttle, steer, brake = self.control[:3]
        self.speed = max(0.0, self.speed + (8 * throttle - 8 * brake - 0.2 * self.speed) * seconds)
        self.yaw += self.speed * math.tan(0.6 * steer) / 2.9 * seconds
        self.at += cmath.rect(self.speed * seconds, self.yaw)

    def packed(self, id):
        velocity = cmath.rect(self.speed, self.yaw)
        place = self.at.real, self.at.imag, 0, 0, math.degrees(self.yaw), 0
        state = struct.pack("<IB6f9f", id, 1, *place, velocity.real, velocity.imag, *[0] * 7)
        return state + struct.pack("<3f3?i", *self.control).ljust(54, b"\0")


class Simulator:
    """Each public method implements the CARLA call of the same name."""

    def __init__(self, options):
        self._options = options
        self._lock = threading.RLock()
        self._listeners, self._actors = {}, {}
        self._frame, self._seconds, self._episode, self._town = 1, 0.0, 1, "Ring"
        self._spawns = 0
        self._has_loaded = threading.Event()
        self._settings = [False, False, [False], True, 0.01, 10, 0.0, True, 3000.0, 2000.0, True]

    def standin(self):
        is_synchronous, is_dark, tick, _, _, substeps = self._settings[:6]
        return {
            "actors": [actor.kind for actor in self._actors.values()],
            "settings": [is_synchronous, is_dark, tick[1:], substeps],
            "spawns": self._spawns,
            "loads": self._episode - 1,
            "frame": self._frame,
        }

    def version(self):
        return self._options.version

    def get_episode_info(self):
        return [self._episode, [self._token(WORLD_STREAM)]]

    def get_episode_settings(self):
        return self._settings

    def set_episode_settings(self, settings):
        self._settings = settings
        return self.tick_cue()

    def get_available_maps(self):
        return [f"/Game/Carla/Maps/{town}" for town in ("Ring", "Loop", f"{LARGE_MAP}/{LARGE_MAP}")]

    def load_new_episode(self, town, *_):
        self._town, self._actors = town, {}
        self._episode += 1

    def get_map_info(self):
        turns = [0.1 * (1 + k) for k in range(6)]
        places = [CENTRE + cmath.rect(RADIUS + LANE / 2, math.pi / 2 - turn) for turn in turns]
        starts = [
            [[p.real, p.imag, 0.5], [0.0, -math.degrees(t), 0.0]]
            for p, t in zip(places, turns, strict=True)
        ]
        return [f"Carla/Maps/{self._town}", starts]

    def get_map_data(self):
        return ROAD

    def get_required_files(self, *_):
        return []

    def query_lights_state(self, *_):
        return []

    def get_actor_definitions(self):
        def attributes(kind):
            listed = BLUEPRINTS[kind].items()
            return [[name, type, usual, [usual], True, False] for name, (type, usual) in listed]

        numbered = enumerate(BLUEPRINTS, 1)
        return [[n, kind, kind.replace(".", ","), attributes(kind)] for n, kind in numbered]

    def spawn_actor(self, description, transform, parent=0, *_):
        self._spawns += 1
        id = WORLD_STREAM + self._spawns
        self._actors[id] = Actor(description, 0j, 0.0, parent)
        self.set_actor_transform(id, transform)
        return self._described(id)

    spawn_actor_with_parent = spawn_actor

    def get_actors_by_id(self, ids):
        return [self._described(id) for id in ids if id in self._actors]

    def get_actor_bounding_box(self, _):
        return BOX

    def get_sensor_token(self, id):
        return [self._token(id)]

    def destroy_actor(self, id):
        return self._actors.pop(id, None) is not None

    def apply_control_to_vehicle(self, id, control):
        self._actors[id].control = control

    def set_actor_transform(self, id, transform):
        (x, y, _), (_, yaw, _) = transform
        self._actors[id].at, self._actors[id].yaw = complex(x, y), math.radians(yaw)

    def set_actor_target_velocity(self, id, velocity):
        self._actors[id].speed = math.hypot(*velocity)

    def set_actor_target_angular_velocity(self, *_):
        pass

    def tick_cue(self):
        seconds = self._settings[2][1] if self._settings[2][0] else 0.02
        self._frame += 1
        self._seconds += seconds
        if self._town != LARGE_MAP or any(actor.is_a_hero for actor in self._actors.values()):
            for actor in self._actors.values():
                actor.drive(seconds)
        header = struct.pack("<Qdf3ii", self._episode, time.time(), seconds, 0, 0, 0, 0)
        states = b"".join(actor.packed(id) for id, actor in self._actors.items())
        self._send(WORLD_STREAM, WORLD, header + states)
        for id, actor in self._actors.items():
            if actor.kind in CAMERAS and not self._settings[1]:
                self._send(id, CAMERAS[actor.kind], self._picture(actor), self._options.jitter)
            elif actor.kind == "sensor.other.collision" and self._is_on_the_rail(actor.parent):
                car = self._described(actor.parent)
                self._send(id, COLLISION, msgpack.packb([car, car, [100.0, 0.0, 0.0]]))
        return self._frame

    def _is_on_the_rail(self, id):
        return id in self._actors and abs(self._actors[id].at - CENTRE) > RADIUS + LANE / 2 + RAIL

    def _picture(self, camera):
        """Return a flat colour: red is the frame number, and green is the car's speed."""
        attributes = {name: value for name, _, value in camera.description[2]}
        width, height = (int(attributes[f"image_size_{axis}"]) for axis in "xy")
        red = self._frame % 256 if self._options.jitter else 0
        bgra = bytes([10, min(255, round(10 * self._actors[camera.parent].speed)), red, 255])
        return struct.pack("<IIf", width, height, 90) + bgra * (width * height)

    def _token(self, stream):
        return struct.pack("<IHBB16x", stream, self._options.port + 1, 1, 0)

    def _described(self, id):
        actor = self._actors[id]
        token = self._token(id) if actor.kind.startswith("sensor") else b""
        return [id, actor.parent, actor.description, BOX, b"", token]

    def _send(self, stream, kind, body, max_delay=0.0):
        message = struct.pack("<QQd6f", kind, self._frame, self._seconds, *[0] * 6) + body

        def send():
            with self._lock:
                for listener in self._listeners.get(stream, ()):
                    with contextlib.suppress(OSError):
                        listener.sendall(struct.pack("<I", len(message)) + message)

        if max_delay:
            threading.Timer(random.uniform(0, max_delay), send).start()
        else:
            send()

    def _answer_calls(self, connection):
        unpacker = msgpack.Unpacker()
        with connection, contextlib.suppress(OSError):
            while data := connection.recv(1 << 16):
                unpacker.feed(data)
                for *head, name, (_, *args) in unpacker:
                    if name not in ("version", "standin"):  # The rest need the game's thread.
                        self._has_loaded.wait()
                    with self._lock:
                        result = getattr(self, name)(*args)
                    if len(head) == 2:  # Otherwise the call expects no answer.
                        reply = [[False]] if result is None else [[1, result]]
                        connection.sendall(msgpack.packb([1, head[1], None, reply]))

    def _subscribe(self, connection):
        (stream,) = struct.unpack("<I", connection.recv(4, socket.MSG_WAITALL))
        with self._lock:
            self._listeners.setdefault(stream, []).append(connection)

    def _run(self):
        for offset, serve in ((1, self._subscribe), (0, self._answer_calls)):
            server = socket.create_server(("127.0.0.1", self._options.port + offset))
            threading.Thread(target=accept, args=(server, serve), daemon=True).start()
        time.sleep(self._options.loading)
        self._has_loaded.set()
        while True:
            time.sleep(0.02)
            with self._lock:
                if not self._settings[0]:
                    self.tick_cue()


def accept(server, serve):
    while True:
        connection = server.accept()[0]
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=serve, args=(connection,), daemon=True).start()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("-carla-rpc-port", dest="port", type=int)
    parser.add_argument("--version", default="0.9.16")
    parser.add_argument("--loading", type=float, default=0.0, help="seconds until the world runs")
    parser.add_argument(
        "--jitter", type=float, default=0.0, help="seconds that a frame may be late"
    )
    with open(os.environ.get("STANDIN_LOG", os.devnull), "a") as log:
        log.write(json.dumps({"pid": os.getpid(), "args": sys.argv[1:]}) + "\n")
    Simulator(parser.parse_known_args()[0])._run()
