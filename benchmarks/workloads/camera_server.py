"""The simulator behind `camera`: a car on a winding road, in a process of its own.

It prints its port, serves one client on loopback, and exits when that client disconnects.
"""

import math
import socket
import struct
import sys
import time

import numpy as np

SIDE, STATE = 96, 8
REQUEST = struct.Struct("<?qff")  # Reset or not; a seed, or -1; steering; throttle.
OUTCOME = struct.Struct("<f??")  # Reward; left the road; out of time. The state and frame follow.
REPLY_BYTES = OUTCOME.size + 4 * STATE + SIDE * SIDE * 3
_STEPS, _HORIZON = 100, 32


class Road:
    """The reward is the speed, less when off centre. Only the frame shows where the road is."""

    def __init__(self) -> None:
        self.rng = np.random.default_rng()
        self.reset()

    def reset(self) -> None:
        self.offset, self.phase = self.rng.uniform(-0.4, 0.4), self.rng.uniform(0, math.tau)
        self.speed = self.steering = self.throttle = self.drift = 0.0
        self.steps = 0

    def tick(self, steering: float, throttle: float) -> tuple[float, bool, bool]:
        self.steering, self.throttle = steering, throttle
        self.speed += 0.3 * ((throttle + 1) / 2 - self.speed)
        self.phase += 0.08 * self.speed
        self.drift = self.speed * (0.25 * steering - 0.15 * math.sin(self.phase))
        self.offset += self.drift
        self.steps += 1
        off_road = abs(self.offset) > 1
        return (
            0.0 if off_road else self.speed * (1 - self.offset**2),
            off_road,
            self.steps >= _STEPS,
        )

    def state(self) -> np.ndarray:
        controls = (self.steering, self.throttle, self.steering * self.speed)
        return np.array((self.speed, *controls, self.steps / _STEPS, 0, 0, 1), np.float32)

    def frame(self) -> np.ndarray:
        nearness = np.linspace(0.1, 1, SIDE - _HORIZON)[:, None]
        centre = -0.6 * self.offset * nearness + 0.6 * math.sin(self.phase) * (1 - nearness) ** 2
        across = abs(np.linspace(-1, 1, SIDE) - centre) / nearness
        frame = np.empty((SIDE, SIDE, 3), np.uint8)
        frame[:_HORIZON], frame[_HORIZON:] = (130, 170, 230), (60, 150, 60)
        frame[_HORIZON:][across < 0.6] = 70
        frame[_HORIZON:][across < 0.04] = 240
        return frame


def serve(tick_seconds: float) -> None:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        print(listener.getsockname()[1], flush=True)
        client, _ = listener.accept()
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    road, requests = Road(), client.makefile("rb")
    while request := requests.read(REQUEST.size):
        due = time.perf_counter() + tick_seconds
        reset, seed, steering, throttle = REQUEST.unpack(request)
        if seed >= 0:
            road.rng = np.random.default_rng(seed)
        if reset:
            road.reset()
        outcome = (0.0, False, False) if reset else road.tick(steering, throttle)
        reply = OUTCOME.pack(*outcome) + road.state().tobytes() + road.frame().tobytes()
        time.sleep(max(0.0, due - time.perf_counter()))
        client.sendall(reply)


if __name__ == "__main__":
    serve(float(sys.argv[1]))
