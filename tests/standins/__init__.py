"""Stand-ins for the simulators that cannot run in CI, and helpers that start them."""

import contextlib
import gzip
import json
import os
import shlex
import socket
import subprocess
import time
from pathlib import Path

import msgpack

from outpace_worker.simulators.carla_server import free_ports

FOLDER = Path(__file__).parent
HABITAT_PATH = str(FOLDER / "habitat")
POINTNAV = "benchmark/nav/pointnav/pointnav_habitat_test.yaml"
ARENA = """\
!ArenaConfig
arenas:
  0: !Arena
    pass_mark: 0
    t: 40
    items:
    - !Item
      name: Agent
      positions:
      - !Vector3 {x: 20, y: 0, z: 20}
    - !Item
      name: GoodGoal
      positions:
      - !Vector3 {x: 20, y: 0, z: 27}
      sizes:
      - !Vector3 {x: 2, y: 2, z: 2}
"""


def python_of(client):
    """Return the interpreter in which `.ci/clients` installed this client, or None."""
    folder = os.environ.get("OUTPACE_CLIENTS")
    python = Path(folder or "", client, "bin/python")
    return str(python) if folder and python.exists() else None


def program(path, client, script, *args):
    """Write an executable that starts a stand-in. For CARLA the shell stays as its parent."""
    command = shlex.join([python_of(client), str(FOLDER / script), *map(str, args)])
    Path(path).write_text(f'#!/bin/sh\n{"" if client == "carla" else "exec "}{command} "$@"\n')
    Path(path).chmod(0o755)
    return os.path.abspath(path)


@contextlib.contextmanager
def carla_server(*args, port=None):
    port = port or free_ports()
    command = [python_of("carla"), FOLDER / "carla_server.py", f"-carla-rpc-port={port}", *args]
    with subprocess.Popen(command) as process:
        try:
            while process.poll() is None and not _answers(port):
                time.sleep(0.05)
            process.port = port
            yield process
        finally:
            process.kill()


def carla_facts(port):
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(msgpack.packb([0, 0, "standin", [None]]))
        return msgpack.unpackb(connection.recv(1 << 16))[3][0][1]


def habitat_overrides(folder, scenes=4, side=16, episodes_each=3):
    """Write a PointNav dataset whose goals are a few steps ahead, and return its overrides."""
    episodes = [
        {
            "episode_id": f"{scene}-{number}",
            "scene_id": f"room{scene}.glb",
            "start_position": [0, 0, 0],
            "start_rotation": [0, 0, 0, 1],
            "goals": [{"position": [0, 0, -0.25 * (1 + number % 3)]}],
        }
        for scene in range(scenes)
        for number in range(episodes_each)
    ]
    path = Path(folder, "episodes.json.gz").absolute()
    path.write_bytes(gzip.compress(json.dumps({"episodes": episodes}).encode()))
    sensors = "habitat.simulator.agents.main_agent.sim_sensors"
    sizes = [f"{kind}_sensor.{edge}" for kind in ("rgb", "depth") for edge in ("width", "height")]
    return [
        f"habitat.dataset.data_path={path}",
        f"habitat.dataset.scenes_dir={path.parent}",
        "habitat.environment.max_episode_steps=12",
        *(f"{sensors}.{size}={side}" for size in sizes),
    ]


def _answers(port):
    with contextlib.suppress(OSError):
        return bool(carla_facts(port))
    return False
