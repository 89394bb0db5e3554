"""A stand-in for habitat-sim: an empty room. It adds each scene and its GPU to STANDIN_LOG."""

import cmath
import json
import math
import os

import habitat
import numpy as np
import quaternion
from gym.spaces import Box
from habitat.core.simulator import AgentState, DepthSensor, RGBSensor, SensorSuite, Simulator
from habitat.sims.habitat_simulator.actions import HabitatSimActions as Actions


class Blank:
    def _get_observation_space(self, *_, config, **__):
        return Box(0, self.most, (config.height, config.width, self.channels), self.dtype)

    def get_observation(self, *_, **__):
        return np.ones(self.observation_space.shape, self.dtype)


class Colour(Blank, RGBSensor):
    most, channels, dtype = 255, 3, np.uint8


class Depth(Blank, DepthSensor):
    most, channels, dtype = 1, 1, np.float32


@habitat.registry.register_simulator(name="Sim-v0")
class Room(Simulator):
    previous_step_collided = False

    def __init__(self, config):
        self.habitat_config, self._scene = config, None
        wanted = config.agents.main_agent.sim_sensors
        kinds = {"rgb_sensor": Colour, "depth_sensor": Depth}
        self._sensors = SensorSuite([kinds[name](config=each) for name, each in wanted.items()])

    @property
    def sensor_suite(self):
        return self._sensors

    def reconfigure(self, config, episode=None):
        self._start = complex(*episode.start_position[::2])
        if config.scene != self._scene:
            self._scene = config.scene
            with open(os.environ.get("STANDIN_LOG", os.devnull), "a") as log:
                gpu = config.habitat_sim_v0.gpu_device_id
                log.write(
                    json.dumps({"pid": os.getpid(), "scene": config.scene, "gpu": gpu}) + "\n"
                )

    def reset(self):
        self._at, self._turn = self._start, 0.0
        return self.get_observations_at()

    def step(self, action, *_, **__):
        if action == Actions.move_forward:  # Toward -z, until it has turned.
            self._at += cmath.rect(self.habitat_config.forward_step_size, -math.pi / 2 - self._turn)
        lefts = (action == Actions.turn_left) - (action == Actions.turn_right)
        self._turn += lefts * math.radians(self.habitat_config.turn_angle)
        return self.get_observations_at()

    def get_observations_at(self, *_, **__):
        return self._sensors.get_observations()

    def get_agent_state(self, agent_id=0):
        position = np.array([self._at.real, 0, self._at.imag], np.float32)
        return AgentState(position, quaternion.from_rotation_vector([0, self._turn, 0]))

    def geodesic_distance(self, start, ends, episode=None):
        return float(np.linalg.norm(np.reshape(ends, (-1, 3)) - start, axis=1).min())

    def step_physics(self, *_, **__):
        pass

    def seed(self, seed):
        pass

    def close(self, destroy=True):
        pass
