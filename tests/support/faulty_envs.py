"""Envs with one thing wrong, or one thing odd, for the planner and the doctor to find."""

import ctypes
import os
import socket
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

MARKUP = "<script>document.title='run'</script><img src=x onerror=alert(1)>\x1b[2J"


def burn(seconds, clock=time.process_time):
    until = clock() + seconds
    while clock() < until:
        pass


class Walker(gymnasium.Env):
    """A random walk of 50 steps, and sound but for its `ailment`."""

    def __init__(self, ailment=None):
        self.observation_space, self.action_space = Box(-60, 60, (2,)), Discrete(2)
        self.ailment, self.kept, self.steps = ailment, [], 0
        if ailment == "fails to start":
            raise RuntimeError("no licence")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rng = np.random.default_rng() if self.ailment == "unseeded" else self.np_random
        rng = np.random if self.ailment == "global seed" else rng
        self.position, self.t = np.float32([rng.uniform(-1, 1), 0]), 0
        if self.ailment == "slow reset":
            burn(0.02, time.perf_counter)  # As long on a busy machine as on an idle one.
        return self.position.copy(), {}

    def step(self, action):
        self.t, self.steps = self.t + 1, self.steps + 1
        self.position[0] += (2 * action - 1) * (self.ailment != "endless")
        observation, reward, info = self.position.copy(), float(action), {}
        match self.ailment:
            case "NaN" if self.t == 30:
                observation[1] = np.nan
            case "NaN reward" if self.t == 30:
                reward = np.nan
            case "outside" if self.t == 50:
                observation[1] = 99
            case "constant":
                reward = 0.5
            case "leak":
                self.kept.append(b"x" * 20_000)
                burn(2e-4)
            case "heavy info":
                info = {MARKUP: np.ones(50_000), "small": 1}
            case "renders":
                self.render()
            case "computes":
                self.integrate()
            case "sleeps":
                time.sleep(0.01)
            case "raises":
                raise ValueError(MARKUP)
            case "raises later" if self.steps == 200:
                raise ValueError("the gearbox fell out")
            case "hangs":
                time.sleep(600)
            case "segfaults":
                ctypes.string_at(0)
        return observation, reward, False, self.t == 50 and self.ailment != "endless", info

    def render(self):
        burn(0.002)

    def integrate(self):
        return sum([x**0.5 for x in range(200)]) + self.solve()

    def solve(self):
        return np.linalg.eigvals(np.vander(np.linspace(0, 1, 70))).sum()


class Film(gymnasium.Env):
    def __init__(self, side=160, declared=255):
        self.observation_space = Box(0, declared, (side, side, 3), np.uint8)
        self.action_space, self.t = Discrete(2), 0

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(self.observation_space.shape, np.uint8), {}

    def step(self, action):
        self.t += 1
        frame = np.full(self.observation_space.shape, self.t, np.uint8)
        return frame, float(action), False, self.t == 200, {}


class Logged(Walker):
    """It leaves a line in `made` for each copy, and in `stepped` a byte for each step."""

    def __init__(self, ailment=None):
        super().__init__(ailment)
        with open("made", "a") as file:
            file.write(f"{os.getpid()}\n")

    def step(self, action):
        with open("stepped", "a") as file:
            file.write(".")
        return super().step(action)


def indexed_sleeper(index):
    return Logged("sleeps")


def one_port_for_all(index):
    """It takes an index, and then does not use it."""
    lock = socket.socket(socket.AF_UNIX)
    lock.bind("port")
    env = Logged("sleeps")
    env.close = lambda: (lock.close(), Path("port").unlink())
    return env


class Exclusive(Walker):
    """Only one can hold the lock, which it asks for `when` it is made, or at its first reset."""

    def __init__(self, when, blocks=False):
        super().__init__("renders")
        self.lock, self.blocks = os.open("lock", os.O_CREAT), blocks
        if when == "made":
            self.connect()

    def connect(self):
        import fcntl

        fcntl.flock(self.lock, fcntl.LOCK_EX | (0 if self.blocks else fcntl.LOCK_NB))

    def reset(self, *, seed=None, options=None):
        self.connect()
        return super().reset(seed=seed)


WORLD = {"t": 0}


class GlobalEngine(Walker):
    """All copies in a process move one clock on, and each says if another has."""

    def reset(self, *, seed=None, options=None):
        WORLD["t"] = 0
        return super().reset(seed=seed)

    def step(self, action):
        WORLD["t"] += 1
        observation, reward, terminated, truncated, _ = super().step(action)
        observation[1] = WORLD["t"] % 50
        if self.ailment == "noisy":
            observation[1] = WORLD["t"] % 2 + np.random.default_rng().normal(0, 1e-3)
        return observation, reward, terminated, truncated, {"disturbed": WORLD["t"] != self.t}


class Tiring(Walker):
    """Its steps become slow once the file `tired` exists."""

    def step(self, action):
        if os.path.exists("tired"):
            burn(0.002)
        return super().step(action)
