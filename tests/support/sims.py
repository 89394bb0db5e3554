"""Envs that behave like simulators: slow, uneven, and with child processes."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

SLEEPER = [sys.executable, "-c", "import time; time.sleep(600)"]


class Sim(gymnasium.Env):
    """Episodes of 20 steps, each with the reward `level`. It logs its events in the folder `log`.

    The instance with index `victim` has its `fault` at step `at`. If `once` is true, the instance
    that replaces it does not.
    """

    def __init__(
        self, log="log", index=0, fault=None, at=50, once=True, victim=0, delay=0.0, children=False
    ):
        self.observation_space, self.action_space = Box(0, 20, (1,)), Discrete(2)
        self.folder, self.index, self.delay = Path(log), index, delay
        self.folder.mkdir(exist_ok=True)
        is_first_instance = not any(e["index"] == index for e in events(log, "made"))
        self.fault = fault if index == victim and (is_first_instance or not once) else None
        self.at, self.steps, self.level, self.thread = at, 0, 1.0, threading.get_ident()
        started = [
            subprocess.Popen(SLEEPER, start_new_session=True, **options).pid
            for options in ([{}, {"env": {}}] if children else [])
        ]
        self.note("made", children=started, threads=os.environ.get("OMP_NUM_THREADS"))
        if self.fault == "slow make":
            time.sleep(3)
        if self.fault == "flaky" and len(events(log, "made")) % 2 == 0:
            raise RuntimeError("the port is taken")
        if self.fault == "make":
            raise RuntimeError("no licence")

    def note(self, what, **more):
        entry = {"what": what, "index": self.index, "pid": os.getpid(), "time": time.time(), **more}
        with (self.folder / str(os.getpid())).open("a") as file:
            file.write(json.dumps(entry) + "\n")

    def reset(self, *, seed=None, options=None):
        if self.fault == "reset" and self.steps:
            raise RuntimeError("the map will not load")
        if self.fault == "slow reset" and self.steps:
            self.note("reset began")
            time.sleep(1.5)
            self.note("reset ended")
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert threading.get_ident() == self.thread
        self.steps += 1
        if self.steps == self.at:
            self.go_wrong()
        if self.delay:
            time.sleep(self.delay)
        self.t += 1
        if self.t == 20:
            self.note("episode")
        return np.float32([self.t]), self.level, self.t == 20, False, {}

    def go_wrong(self):
        if self.fault == "raise":
            raise RuntimeError("the gearbox fell out")
        if self.fault == "segfault":
            ctypes.string_at(0)
        if self.fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault == "exit":
            sys.exit(3)
        if self.fault == "hang":
            time.sleep(600)
        if self.fault == "freeze":
            self.note("frozen")
            # This holds the GIL, as compiled code may.
            ctypes.PyDLL(None).system(b"exec sleep 600")

    def raise_level(self, by):
        self.level += float(np.sum(by))
        return self.level

    def claim(self):
        (self.folder.parent / "claimed").touch(exist_ok=False)

    def close(self):
        self.note("closed")


class Leaky(Sim):
    def __init__(self, log="log", index=0):
        super().__init__(log, index, delay=0.005)
        self.leaked = []

    def step(self, action):
        if len(self.leaked) < 300:
            self.leaked.append(b"x" * 1_000_000)
        return super().step(action)


class Disagreeing(gymnasium.Env):
    """Two instances with equal observations. The fast one prefers action 0, the slow one 1."""

    def __init__(self, index):
        self.observation_space, self.action_space = Box(0, 1, (1,)), Discrete(2)
        self.is_slow = index == 1

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        time.sleep(0.012 if self.is_slow else 0.001)
        reward = 2.0 * action if self.is_slow else 1.0 - action
        return np.ones(1, np.float32), reward, True, False, {"slow": self.is_slow}


class GlobalDice(gymnasium.Env):
    """Uses only NumPy's global generator. Odd instances are slower."""

    def __init__(self, index):
        self.observation_space, self.action_space = Box(0, 1, (2,), np.float64), Box(-1, 1, (1,))
        self.index = index

    def reset(self, *, seed=None, options=None):
        return np.random.random(2), {}

    def roll(self):
        return np.random.random()

    def step(self, action):
        time.sleep(0.0003 * (self.index % 2))
        observation = np.random.random(2)
        return observation, observation[0] * action[0], observation[1] < 0.1, False, {}


class Signed(gymnasium.Wrapper):
    """CartPole that writes its process id into a folder once it is well past an episode's end.

    A run gives up on an env that keeps failing sooner.
    """

    def __init__(self, folder):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.folder, self.steps_since_an_end = folder, None

    def step(self, action):
        if self.steps_since_an_end is not None:
            self.steps_since_an_end += 1
        if self.steps_since_an_end == 20:
            Path(self.folder, str(os.getpid())).touch()
        time.sleep(0.001)
        result = super().step(action)
        if self.steps_since_an_end is None and (result[2] or result[3]):
            self.steps_since_an_end = 0
        return result


def events(log="log", what=None):
    lines = [line for path in Path(log).glob("*") for line in path.read_text().splitlines(True)]
    entries = [json.loads(line) for line in lines if line.endswith("\n")]
    return sorted((e for e in entries if what in (None, e["what"])), key=lambda e: e["time"])
