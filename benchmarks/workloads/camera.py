"""`camera`: the client of a driving simulator that takes 1/60 s a tick."""

import socket
import subprocess
import sys

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict

from benchmarks.workloads import camera_server
from benchmarks.workloads.camera_server import OUTCOME, REPLY_BYTES, REQUEST, SIDE, STATE


class Camera(gymnasium.Env):
    def __init__(self, tick_seconds: float = 1 / 60) -> None:
        image = Box(0, 255, (SIDE, SIDE, 3), np.uint8)
        self.observation_space = Dict(camera=image, state=Box(-1.0, 1.0, (STATE,)))
        self.action_space = Box(-1.0, 1.0, (2,))
        command = [sys.executable, camera_server.__file__, str(tick_seconds)]
        self.server = subprocess.Popen(command, stdout=subprocess.PIPE)
        with self.server.stdout as output:
            self.socket = socket.create_connection(("127.0.0.1", int(output.readline())))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.replies = self.socket.makefile("rb")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._request(True, -1 if seed is None else seed, 0.0, 0.0)[0], {}

    def step(self, action):
        return *self._request(False, -1, *action), {}

    def close(self) -> None:
        self.replies.close()
        self.socket.close()
        self.server.wait(10)

    def _request(self, *request):
        self.socket.sendall(REQUEST.pack(*request))
        reply = self.replies.read(REPLY_BYTES)
        state = np.frombuffer(reply, np.float32, STATE, OUTCOME.size)
        frame = np.frombuffer(reply, np.uint8, offset=OUTCOME.size + state.nbytes)
        return {"camera": frame.reshape(SIDE, SIDE, 3), "state": state}, *OUTCOME.unpack_from(reply)
