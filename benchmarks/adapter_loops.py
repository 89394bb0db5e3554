"""Time an adapter against a bare loop over its client, in the client's own interpreter.

The adapter's side is all that a worker does in a step: it decodes the actions, steps, checks what
came back, and writes that where the trainer reads it.
"""

import atexit
import json
import pickle
import queue
import sys
from contextlib import closing
from statistics import median
from time import perf_counter

import numpy as np

from outpace_worker.envs.actions import idle_action
from outpace_worker.envs.factory import EnvFactory
from outpace_worker.envs.preprocessing import Preprocessing
from outpace_worker.envs.resolve import EnvSource
from outpace_worker.envs.slots import READY

ROUNDS, STEPS = 10, 300
TURN_LEFT = 2  # In Habitat, where the idle action would be STOP.


def bare_unity(adapter, _):
    unity = adapter.unity
    ((behavior, spec),) = unity.behavior_specs.items()

    def step():
        decisions, _ = unity.get_steps(behavior)
        unity.set_actions(behavior, spec.action_spec.empty_action(len(decisions)))
        unity.step()
        return decisions.obs

    return step


def bare_habitat(adapter, _):
    def step():
        observation, _, done, _ = adapter.env.step({"action": TURN_LEFT})
        return list((adapter.env.reset() if done else observation).values())

    return step


def bare_carla(_, spare_port):
    """Use a second server, because only one client may tick a server."""
    import carla

    client = carla.Client("127.0.0.1", spare_port)
    world, frames = client.get_world(), queue.SimpleQueue()
    settings, blueprints = world.get_settings(), world.get_blueprint_library()
    settings.synchronous_mode, settings.fixed_delta_seconds = True, 0.05
    world.apply_settings(settings)
    start = world.get_map().get_spawn_points()[0]
    car = world.spawn_actor(blueprints.find("vehicle.tesla.model3"), start)
    camera_blueprint = blueprints.find("sensor.camera.rgb")
    for side in "xy":
        camera_blueprint.set_attribute(f"image_size_{side}", "84")
    camera = world.spawn_actor(camera_blueprint, carla.Transform(), attach_to=car)
    camera.listen(frames.put)
    atexit.register(camera.stop)  # A running camera thread can abort the interpreter at exit.
    while frames.empty():
        world.tick()

    def step(_client=client):  # The default argument keeps the client alive.
        car.apply_control(carla.VehicleControl())
        frame, image = world.tick(), frames.get()
        while image.frame < frame:
            image = frames.get()
        step.image = image  # Keep the image alive, because the array is a view of it.
        return [np.frombuffer(image.raw_data, np.uint8)]

    return step


BARE = {"unity": bare_unity, "animalai": bare_unity, "habitat": bare_habitat, "carla": bare_carla}


def microseconds(work) -> float:
    """Return the median time of a call. The median ignores the slow steps that reset."""
    times = []
    for _ in range(STEPS):
        work()
        times.append(perf_counter())
    return 1e6 * median(np.diff(times).tolist())


def measure(env: str, args: dict, spare_port: int) -> list[dict]:
    prefix = env.partition(":")[0]
    with closing(EnvFactory(EnvSource(env, args), Preprocessing(), seed=0)) as env_factory:
        envs, bare = env_factory.start(1, False), BARE[prefix](env_factory.adapter, spare_port)
        action = [TURN_LEFT] if prefix == "habitat" else idle_action(envs.spec)
        rows = np.tile(action, (len(envs.slots.status), 1)).astype(float)

        def adapter_step():
            ready = np.flatnonzero(envs.slots.status & READY)
            envs.step(ready, rows[: len(ready)])

        envs.reset(0)
        pairs = [(np.array(part), np.array(part)) for part in bare()]

        def copy():
            for target, source in pairs:
                target[...] = source

        sides, rounds = {"bare": bare, "adapter": adapter_step, "control": bare, "copy": copy}, []
        for number in range(ROUNDS):
            rounds.append({})
            for name in list(sides)[:: -1 if number % 2 else 1]:
                envs.reset(0)
                rounds[-1][name] = microseconds(sides[name])
        return rounds


if __name__ == "__main__":
    print(json.dumps(measure(*pickle.load(sys.stdin.buffer))))
