"""Envs whose instances do or do not share state."""

import asyncio
import random
import signal
import socket
import socketserver
import sqlite3
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

GLOBAL = {}
MODULES_GENERATOR = np.random.default_rng()
RANDOMNESS = {
    "seeded": lambda env: env.np_random.random(),
    "random": lambda env: random.random(),
    "np.random": lambda env: np.random.random(),
    "module": lambda env: MODULES_GENERATOR.random(),
    "instance": lambda env: env.numpy_generator.random() / 2 + env.python_generator.random() / 2,
    "new": lambda env: np.random.default_rng().random(),
    "system": lambda env: random.SystemRandom().random(),
}


class Guess(gymnasium.Env):
    """The agent must repeat the bit that it sees. `mixed` says if another instance changed it."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def __init__(self, randomness="seeded", shares=False, shares_if=None, length=10):
        shares = shares or (shares_if and Path(shares_if).read_text() == "yes")
        self.world = GLOBAL if shares else {}
        self.draw, self.length = RANDOMNESS[randomness], length
        self.numpy_generator, self.python_generator = np.random.default_rng(), random.Random()
        self.mixed = False

    def show(self):
        self.bit = self.world["bit"] = int(self.draw(self) < 0.5)
        return np.float32([self.bit])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.show(), {}

    def step(self, action):
        self.t += 1
        self.mixed |= self.bit != self.world["bit"]
        reward = float(action == self.world["bit"])
        return self.show(), reward, False, self.t == self.length, {"mixed": self.mixed}


class Curriculum(Guess):
    """Each episode of an instance gives more reward than the one before."""

    episodes = 0

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        self.episodes += truncated
        return observation, reward + self.episodes, terminated, truncated, info


class GlobalGoal(Guess):
    """The shared state shows only in the last reward of a long episode."""

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        GLOBAL["goal"] = self.np_random.random()
        return result

    def step(self, action):
        observation, _, terminated, truncated, info = super().step(action)
        return observation, truncated * GLOBAL["goal"], terminated, truncated, info


class Waiting(Guess):
    """A client that sleeps in each step, and `needs` something that may fail on a thread."""

    def __init__(self, needs=None, index=0):
        super().__init__(length=4)
        self.needs = needs
        if needs == "event loop":
            asyncio.get_event_loop()
        if needs == "signals":
            signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
        if needs == "sqlite" and "database" not in GLOBAL:
            GLOBAL["database"] = sqlite3.connect(":memory:")

    def step(self, action):
        if self.needs == "sqlite":
            GLOBAL["database"].execute("select 1")
        GLOBAL["action"] = action
        time.sleep(0.002)
        return super().step(GLOBAL["action"] if self.needs == "turns" else action)


@contextmanager
def server(has_one_world, randomness):
    """Serve `Guess` on loopback, and yield the port."""
    only = Guess(randomness)

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            world = only if has_one_world else Guess(randomness)
            for line in self.rfile:
                command, number = line.split()
                if command == b"reset":
                    seed = int(number) if int(number) >= 0 else None
                    reward, over = 0, False
                    world.reset(seed=seed)
                else:
                    _, reward, _, over, _ = world.step(int(number))
                self.wfile.write(b"%d %d %d\n" % (world.bit, reward, over))

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as listening:
        listening.daemon_threads = True
        threading.Thread(target=listening.serve_forever, daemon=True).start()
        try:
            yield listening.server_address[1]
        finally:
            listening.shutdown()


class Client(gymnasium.Env):
    observation_space, action_space = Guess.observation_space, Guess.action_space

    def __init__(self, port):
        self.socket = socket.create_connection(("127.0.0.1", port))
        self.replies = self.socket.makefile()

    def ask(self, command, number):
        self.socket.sendall(f"{command} {number}\n".encode())
        bit, reward, over = map(int, self.replies.readline().split())
        return np.float32([bit]), reward, False, bool(over), {}

    def reset(self, *, seed=None, options=None):
        return self.ask("reset", -1 if seed is None else seed)[0], {}

    def step(self, action):
        return self.ask("step", int(action))

    def close(self):
        self.replies.close()
        self.socket.close()
