"""The worker process on a node: it installs the user's code, and then runs an `Actor`."""

from __future__ import annotations

import pickle
import threading
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from outpace.collect import actor
from outpace.collect.actor import Actor, ActorConfig
from outpace.collect.ray.layout import ActorLayout
from outpace.collect.ray.user_code import UserCode
from outpace.collect.worker_host import WorkerHost
from outpace.collect.worker_pool import WorkerPool
from outpace.utils.jit import Array
from outpace.utils.machine import usable_cores
from outpace_worker.envs.seeds import instance_seed
from outpace_worker.errors import EnvError, Fault
from outpace_worker.ipc import protocol
from outpace_worker.ipc.connection import Connection, Disconnected
from outpace_worker.ipc.serve import EnvConfig, EnvInfo, numbered_from, unpack

_HEARTBEAT_SECONDS = 1.0


def serve(connection: Connection) -> None:
    packed, scratch = connection.expect(protocol.SETUP)
    user_code: UserCode = pickle.loads(packed)
    local_path = user_code.install(Path(scratch))

    def local_args(args: dict[str, Any]) -> dict[str, Any]:
        return {key: local_path(value) for key, value in args.items()}

    kind, payload = connection.next()
    if kind == protocol.PROBE:
        inspect, settings = unpack(payload, "the env and its arguments")
        settings = settings.updated(
            env=local_path(settings.env),
            encoder=local_path(settings.encoder),
            expert=local_path(settings.expert),
            env_args=local_args(settings.env_args),
        )
        connection.send_object(protocol.ANSWER, inspect(settings))
        connection.next()  # It raises Disconnected, which ends the process.

    packed, first = pickle.loads(payload)
    env: EnvConfig = unpack(packed, "the env and its arguments")
    env = env._replace(
        env=local_path(env.env), args=local_args(env.args), expert=local_path(env.expert)
    )
    layout, job = connection.expect(protocol.START)
    config: ActorConfig = unpack(job, "the encoder")[1]
    encoder = local_path(config.network.encoder)
    config = config._replace(network=replace(config.network, encoder=encoder))
    if layout.is_inline:
        with closing(env.launch(first)) as env_factory, connection.reporting_faults():
            connection.send_object(protocol.ENV_INFO, EnvInfo.of(env_factory))
            actor.serve(connection, env, env_factory, config)
    else:
        _serve_with_workers(connection, env._replace(offset=first), config, layout)


def _serve_with_workers(
    connection: Connection, env: EnvConfig, config: ActorConfig, layout: ActorLayout
) -> None:
    """This process runs no env code and times its own workers, so a thread sends its heartbeat."""
    threading.Thread(target=_send_heartbeats, args=[connection], daemon=True).start()
    instances = len(config.instances)
    workers, threaded = layout.workers_for(instances), layout.is_threaded and instances > 1
    limits = layout.step_timeout, layout.recycle_memory
    try:
        with ExitStack() as stack:
            with numbered_from(env.offset):
                host = stack.enter_context(closing(WorkerHost(env, layout.python, 1, *limits)))
                connection.send_object(protocol.ENV_INFO, EnvInfo.of(host))
                host.faults.listen(
                    lambda cause: connection.send(protocol.RESTARTED, cause.encode())
                )
                host.place(instances, workers, threaded)
                pool = _ActorsWorkerPool(
                    host,
                    lock_step=False,
                    threaded=threaded,
                    may_spin=workers < usable_cores(),
                    recycle_episodes=config.recycle_episodes,
                    frame_queue=config.frame_queue,
                    total_instances=config.total_instances,
                )
            pool.first_instance = env.offset
            Actor(connection, pool, config).run()
    except EnvError as error:
        # The workers have been restarted as often as is useful, so this actor is not.
        connection.send_object(protocol.FAULT, replace(Fault.of(error), kind=Fault.INVALID))


class _ActorsWorkerPool(WorkerPool):
    first_instance = 0

    def reset(self, seed: int) -> Array:
        """Every actor gets the same seed, and numbers its own instances from zero."""
        return super().reset(instance_seed(seed, self.first_instance))


def _send_heartbeats(connection: Connection) -> None:
    with suppress(Disconnected):
        while True:
            time.sleep(_HEARTBEAT_SECONDS)
            connection.send(protocol.ALIVE)
