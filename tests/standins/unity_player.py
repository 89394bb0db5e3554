"""A stand-in for a Unity player: a gRPC client for ML-Agents, with a few small scenes.

It runs under the client's interpreter, and logs what it receives to the file in STANDIN_LOG.
"""

import argparse
import contextlib
import io
import json
import math
import os
import random
import struct
import sys
import time
import uuid
from collections import deque
from pathlib import Path

import grpc
import numpy as np
from animal_arenas import Arenas
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto
from mlagents_envs.communicator_objects.unity_to_external_pb2_grpc import UnityToExternalProtoStub
from PIL import Image
from unity_scenes import SCENES, Agent, Buffer, Goal

OK, RESET = 200, 1
GOAL_SIGNAL, VARIABLE_ROWS = 1, [4, 1]
AVERAGE, MOST_RECENT, SUM, HISTOGRAM = range(4)
ENGINE, PARAMETERS, ARENA = "e951342c", "534c891e", "9c36c837"
STATS = uuid.UUID("a1d8f7b7-cec8-50f9-b78b-d3e165a78520")
ENGINE_KEYS = ("screen", "quality_level", "time_scale", "target_frame_rate", "capture_frame_rate")


def log_event(**fields):
    with open(os.environ.get("STANDIN_LOG", os.devnull), "a") as log:
        log.write(json.dumps({"pid": os.getpid(), **fields}) + "\n")


def png(pixels):
    packed = io.BytesIO()
    Image.fromarray(pixels).save(packed, "PNG")
    return packed.getvalue()


class Roller(Agent):
    """Roll to a target, as in ML-Agents' own tutorial."""

    behavior, continuous = "Roller?team=0", 2

    def __init__(self, player, id):
        super().__init__(player, id)
        self.at = self.speed = 0j
        self.target = complex(random.uniform(-4, 4), random.uniform(-4, 4))

    def observe(self):
        target, at, speed = self.target, self.at, self.speed
        return [[target.real, 0.5, target.imag, at.real, 0.5, at.imag, speed.real, speed.imag]]

    def act(self, continuous, _):
        self.speed = 0.8 * self.speed + 0.2 * complex(*continuous)
        self.at += self.speed
        has_arrived = abs(self.at - self.target) < 1.42
        if has_arrived or max(abs(self.at.real), abs(self.at.imag)) > 5:
            self.ending = "done"
        elif self.age == 100:
            self.ending = "interrupted"
        return float(has_arrived)


class Matcher(Agent):
    """Earns 1 for choosing its cue, and up to 1 for a matching push. One choice is invalid.

    Each agent has its own decision period and episode length. Odd ones are truncated, and leave.
    """

    continuous, branches = 1, (3, 2)

    def __init__(self, player, id):
        super().__init__(player, id)
        self.behavior = f"Matcher?team={id % 2}"
        self.period, self.leaves = 1 + id % 3, bool(id % 2)

    def observe(self):
        self.cue = random.randrange(3)
        self.forbidden = [choice == (self.cue + 1) % 3 for choice in range(3)] + [False] * 2
        if self.player.options.grid is not None:
            return [[self.id % 6, self.age], self.player.grid(self.cue)]
        if not self.player.options.camera:
            return [[self.id % 6, self.age], [self.cue]]
        return [[self.id % 6, self.age], self.player.view(self.cue)]

    def act(self, continuous, discrete):
        if self.player.options.strict and (self.forbidden[discrete[0]] or abs(continuous[0]) > 1):
            log_event(broke_the_rules=True)
        if self.age == 2 + self.id % 6:
            self.ending = "interrupted" if self.leaves else "done"
            self.player.stats.append(("span", self.age, AVERAGE))
        pushed = 1 - min(1.0, abs(continuous[0] - (self.cue - 1) / 2))
        return self.player.parameters.get("pay", 1.0) * ((discrete[0] == self.cue) + pushed)


class Rival(Agent):
    behavior, branches, period = "Rival?team=1", (2,), 2

    def observe(self):
        return [[self.age % 2]]

    def act(self, _, discrete):
        self.ending = "done" if self.age == 5 else None
        return float(discrete[0])


class Hallway(Agent):
    """Always finds the goal, and records a statistic of every aggregation method."""

    behavior, branches = "Hallway?team=0", (2,)

    def __init__(self, player, id):
        super().__init__(player, id)
        player.stats.append(("correct", 0, SUM))

    def observe(self):
        return [[self.age]]

    def act(self, *_):
        self.player.stats += [("age", self.age, AVERAGE), ("ages", self.age, HISTOGRAM)]
        self.player.stats.append(("last_age", self.age, MOST_RECENT))
        if self.age == 5:
            self.ending = "done"
            self.player.stats.append(("correct", 1, SUM))
        return 0.0


class Animal(Agent):
    """Animal-AI's agent. Food completes an arena. The observed height encodes the food's x."""

    behavior, branches = "AnimalAI?team=0", (3, 3)

    def __init__(self, player, id):
        super().__init__(player, id)
        self._enter(player.arenas.begin_episode())
        self.limit, self.facing = self.arena.limit, 1j ** random.uniform(0, 4)
        if player.options.aimed:
            self.facing = 1j

    def _enter(self, arena):
        self.arena, self.at = arena, random.choice(arena.starts)

    def observe(self):
        options, bearing = self.player.options, np.angle((self.arena.food - self.at) / self.facing)
        camera = [self.player.view(int(np.sign(bearing)) + 1)] * options.useCamera
        rays = [math.sin(bearing), math.cos(bearing)] * (2 * options.raysPerSide + 1)
        place = self.at.real, self.arena.food.real / 100, self.at.imag
        state = [100 * (1 - self.age / self.limit), 0, 0, 0, *place]
        return camera + [rays] * options.useRayCasts + [state]

    def act(self, _, discrete):
        self.player.csv.write("0," * 300 + "\n")
        self.facing *= 1j ** (0.3 * (0, -1, 1)[discrete[1]])
        self.at += (0, 1, -1)[discrete[0]] * self.facing
        has_eaten = abs(self.at - self.arena.food) < 2
        if has_eaten and self.arena.merges:
            self._enter(self.player.arenas.merge())
        elif has_eaten or self.age >= self.limit:
            self.ending = "done"
        return has_eaten - 1 / self.limit


class Grid(bytes):
    """A grid sensor's PNG, which needs no graphics."""


class Player:
    def __init__(self, options):
        self.options, self.parameters, self.stats = options, {}, []
        self._kind = Hallway if options.hallway else Matcher if options.matchers else Roller
        self._kind = SCENES.get(options.scene, self._kind)
        self.shared, self.due = {}, []  # For the agents to talk, and the ids that come back.
        if options.playerMode:
            self._kind = Animal
            # The real player also writes this log, and has no option to turn it off.
            os.makedirs("ObservationLogs", exist_ok=True)
            self.csv = Path(f"ObservationLogs/Observations_{os.getpid()}.csv").open("w", 1)  # noqa: SIM115
        self.agents, self._waiting, self._announced = [], {}, set()
        self.ticks = self._ids = self.decisions = 0
        self.last_rewards = deque(maxlen=100)  # A Roller's last reward is its return.
        side = options.resolution
        frames = np.zeros((3, side, side, 3), np.uint8)
        if options.noise:
            frames[:] = np.random.randint(0, 256, frames.shape)
        for cue, frame in enumerate(frames):
            frame[:, :, cue] = np.linspace(128, 255, side)
        self._views = [png(frame * (not options.nographics)) for frame in frames]

    def view(self, cue):
        return self._views[cue]

    def grid(self, cue):
        cells = np.zeros((self.options.resolution, self.options.resolution, 3), np.uint8)
        cells[cue, 1, cue] = 0 if self.options.empty else 255
        return Grid(png(cells))

    def answer(self, request):
        self._read_side_channels(request.side_channel)
        self._reply = UnityMessageProto(header={"status": OK})
        if request.command == RESET:
            self.agents, self._waiting, self.ticks = [], {}, 0
            self.shared, self._ids = {}, 0 if self.options.scene else self._ids
            for _ in range(self.options.agents):
                self._join(self._kind)
        else:
            waiting, self._waiting = self._waiting, {}
            for behavior, agents in waiting.items():
                actions = request.agent_actions[behavior].value
                self.decisions += len(agents)
                for agent, action in zip(agents, actions, strict=True):
                    agent.action = action.continuous_actions, action.discrete_actions
            while not self._reply.unity_output.rl_output.agentInfos:
                self._tick()
        for key, value, method in self.stats:
            body = struct.pack("<i", len(key)) + key.encode() + struct.pack("<fi", value, method)
            message = STATS.bytes_le + struct.pack("<i", len(body)) + body
            self._reply.unity_output.rl_output.side_channel += message
        self.stats = []
        return self._reply

    def _tick(self):
        self.ticks += 1
        for agent in list(self.agents):
            if self.ticks % agent.period == 0:
                agent.age += 1
                self._report(agent, agent.act(*agent.action))
                if agent.ending:
                    self.agents.remove(agent)
                if agent.ending and not agent.is_disabled:
                    self._join(type(agent), None if agent.leaves else agent.id)
        while self.due:
            self._join(self._kind, self.due.pop())
        if self.ticks == 5 and self.options.rival:
            self._join(Rival)
        if self.ticks == 200:
            for _ in range(self.options.latecomers):
                self._join(self._kind)

    def _join(self, kind, id=None):
        self._ids += id is None
        self.agents.append(kind(self, self._ids - 1 if id is None else id))
        self._report(self.agents[-1], 0.0)

    def _report(self, agent, reward):
        output = self._reply.unity_output
        if agent.behavior not in self._announced:
            self._announced.add(agent.behavior)
            brain = output.rl_initialization_output.brain_parameters.add(brain_name=agent.behavior)
            brain.action_spec.num_continuous_actions = agent.continuous
            brain.action_spec.num_discrete_actions = len(agent.branches)
            brain.action_spec.discrete_branch_sizes.extend(agent.branches)
        info = output.rl_output.agentInfos[agent.behavior].value.add(id=agent.id, reward=reward)
        info.group_id, info.group_reward = agent.group, agent.group_reward
        for obs in agent.observe():
            if isinstance(obs, bytes):
                shape = (1 if self.options.grayscale else 3, *[self.options.resolution] * 2)
                if self.options.channels_last:  # Before com.unity.ml-agents 3.0.
                    shape = (*shape[1:], shape[0])
                name = self.options.grid if isinstance(obs, Grid) else "Eye"
                info.observations.add(
                    name=name, shape=shape, compression_type=1, compressed_data=bytes(obs)
                )
            else:
                sensor = info.observations.add(shape=np.shape(obs))
                sensor.float_data.data.extend(np.ravel(obs).tolist())
                sensor.observation_type = GOAL_SIGNAL * isinstance(obs, Goal)
                sensor.dimension_properties.extend(VARIABLE_ROWS * isinstance(obs, Buffer))
        if agent.ending:
            self.last_rewards.append(reward)
            info.done, info.max_step_reached = True, agent.ending == "interrupted"
        else:
            info.action_mask.extend(agent.forbidden)
            self._waiting.setdefault(agent.behavior, []).append(agent)

    def _read_side_channels(self, data):
        while data:
            channel, (size,) = (
                uuid.UUID(bytes_le=data[:16]).hex[:8],
                struct.unpack("<i", data[16:20]),
            )
            body, data = data[20 : 20 + size], data[20 + size :]
            if channel == ENGINE:
                key = ENGINE_KEYS[body[0]]
                log_event(
                    **{key: struct.unpack("<f" if key == "time_scale" else "<i", body[4:8])[0]}
                )
            elif channel == PARAMETERS:
                name, rest = body[4 : 4 + body[0]].decode(), body[4 + body[0] :]
                values = (
                    struct.unpack("<f", rest[4:])
                    if not rest[0]
                    else struct.unpack("<2f", rest[12:20])
                )
                self.parameters[name] = sum(values) / len(values)
                log_event(parameter=name, values=values)
            elif channel == ARENA:
                self.arenas = Arenas(Path(body.decode()).read_text("utf-8"))


def parse_options():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--mlagents-port", type=int, default=5004)
    parser.add_argument("--playerMode")
    parser.add_argument("--api", default="1.5.0")
    for name, default in (("agents", 1), ("latecomers", 0), ("resolution", 16), ("raysPerSide", 0)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--grid", help="the name of a grid sensor")
    parser.add_argument("--scene", choices=SCENES)
    parser.add_argument("--shapes", type=json.loads)
    scenes = ("matchers", "hallway", "rival", "camera", "empty", "aimed")
    for name in (*scenes, "noise", "strict", "crash", "channels-last"):
        parser.add_argument(f"--{name}", action="store_true")
    for name in ("--useCamera", "--useRayCasts", "--grayscale", "-nographics"):
        parser.add_argument(name, action="store_true")
    return parser.parse_known_args()[0]


def main():
    options = parse_options()
    log_event(args=sys.argv[1:], started=time.time())
    if options.crash:
        sys.exit(7)
    settings = [("grpc.enable_http_proxy", 0), ("grpc.initial_reconnect_backoff_ms", 100)]
    channel = grpc.insecure_channel(f"127.0.0.1:{options.mlagents_port}", settings)
    exchange = UnityToExternalProtoStub(channel).Exchange
    handshake = UnityMessageProto(header={"status": OK})
    about = handshake.unity_output.rl_initialization_output
    about.communication_version, about.package_version = options.api, "3.0.0"
    about.capabilities.baseRLCapabilities = True
    with contextlib.suppress(grpc.RpcError):  # The trainer has gone.
        welcome = exchange(handshake, wait_for_ready=True, timeout=100)
        random.seed(welcome.unity_input.rl_initialization_input.seed)
        play(Player(options), exchange)


def play(player, exchange):
    request = exchange(UnityMessageProto(header={"status": OK}))
    since = until = time.time()
    try:
        while request.header.status == OK:
            until = time.time()
            request = exchange(player.answer(request.unity_input.rl_input))
    finally:
        mean_return = float(np.mean(player.last_rewards or 0))
        log_event(since=since, until=until, decisions=player.decisions, mean_return=mean_return)


if __name__ == "__main__":
    main()
