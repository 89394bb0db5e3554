"""Envs that can see or hurt the process that they are in."""

import argparse
import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

LENGTH = 20


def fail(how):
    if how == "segfault":
        ctypes.string_at(0)
    if how == "abort":
        os.abort()
    if how == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "os._exit":
        os._exit(0)
    if how == "sys.exit":
        sys.exit(3)
    if how == "hang":
        ctypes.PyDLL(None).sleep(600)  # It holds the GIL, as compiled code may.
        time.sleep(600)
    raise ConnectionError("the line dropped")


class Steady(gymnasium.Env):
    """It observes its step, and each pays `level`."""

    metadata: ClassVar = {"render_modes": ["rgb_array"]}
    observation_space, action_space = Box(0, LENGTH, (1,)), Discrete(2)
    level, steps = 1.0, 0

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t, self.steps = self.t + 1, self.steps + 1
        return np.float32([self.t]), self.level, self.t == LENGTH, False, {}

    def set_level(self, level):
        self.level = level


class FailsWhenTold(Steady):
    """Once for each time that the file `fail` is made."""

    def __init__(self, how):
        self.how = how

    def step(self, action):
        if self.t == 5 and os.path.exists("fail"):
            os.unlink("fail")
            fail(self.how)
        return super().step(action)


class FailsOnceSaved(Steady):
    """Once, when `run` has a checkpoint. With `simulator`, it has a process until it is closed."""

    def __init__(self, how, simulator=False):
        self.how, self.simulator = how, None
        if simulator:
            sleeper = [sys.executable, "-c", "import time; time.sleep(600)"]
            nowhere = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
            self.simulator = subprocess.Popen(sleeper, **nowhere)
            with open("simulators", "a") as file:
                print(self.simulator.pid, file=file)

    def step(self, action):
        if self.t == 5 and not os.path.exists("failed") and any(Path().glob("run/*/step-*[0-9]")):
            Path("failed").touch()
            fail(self.how)
        return super().step(action)

    def close(self):
        if self.simulator:
            self.simulator.kill()


class FailsAlways(Steady):
    """At that step of each copy, or in every reset but the first, or as it is made or closed."""

    def __init__(self, how, at):
        self.how, self.at = how, at
        if at == "make":
            fail(how)

    def reset(self, *, seed=None, options=None):
        if self.at == "reset" and self.steps:
            fail(self.how)
        return super().reset()

    def step(self, action):
        if self.steps + 1 == self.at:
            fail(self.how)
        return super().step(action)

    def render(self):
        fail(self.how)

    def close(self):
        if self.at == "close":
            fail(self.how)


class Chatty(Steady):
    def step(self, action):
        print("out", flush=True)
        print("error", file=sys.stderr)
        os.write(2, b"from compiled code\n")
        return super().step(action)


class OwnFlags(Steady):
    """Its episodes last for its own `--steps`. Any other option makes it exit."""

    def __init__(self):
        parser = argparse.ArgumentParser()
        parser.add_argument("--steps", type=int, default=7)
        self.length = parser.parse_args().steps

    def step(self, action):
        observation, reward, *_ = super().step(action)
        return observation, reward, self.t == self.length, False, {}


def tell_to_fail():
    Path("fail").touch()
