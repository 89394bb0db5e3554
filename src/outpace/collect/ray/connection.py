"""The only module that imports Ray: connecting, actors, the object store and the CPUs."""

from __future__ import annotations

import contextlib
import logging
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

from outpace.collect.ray import addresses
from outpace_worker.errors import OutpaceError, UsageError

_CPU_CHECK_SECONDS = 0.5
_LOCAL_STORE_BYTES = 1 << 30  # By default Ray would reserve a third of the memory.

ObjectRef = Any


class ActorLost(Exception):
    """The actor's process or node is gone."""


@contextlib.contextmanager
def connected(address: str, local_cpus: int) -> Iterator[Cluster]:
    """A connection that the user's own script has made is used as it is, and left open."""
    with contextlib.ExitStack() as stack:
        with addresses.ray_options(address, stack) as options:
            ray = _import_ray()
            if not ray.is_initialized():
                if address == addresses.LOCAL:
                    options |= {"num_cpus": local_cpus, "object_store_memory": _LOCAL_STORE_BYTES}
                stack.callback(ray.shutdown)
                _init(ray, address, options)
        yield stack.enter_context(contextlib.closing(Cluster(ray)))


class Cluster:
    def __init__(self, ray: Any) -> None:
        self._ray = ray
        self._is_closed = threading.Event()
        self.node_cpus = self._read_node_cpus()
        self.suspect_nodes: set[str] = set()  # Ray lists a dead node as alive for a while.
        free = int(ray.available_resources().get("CPU", 0) + 1e-3)
        # If none is free, they may be held by the actors of a run that has only just ended.
        self._others_cpus = sum(self.node_cpus.values()) - free if free else 0
        # On a thread, since a head node that hangs must not keep the run from being saved.
        self._watcher = threading.Thread(target=self._watch, name="outpace-cluster", daemon=True)
        self._watcher.start()

    @property
    def usable_cpus(self) -> int:
        """All the CPUs but those that other jobs held at the start."""
        total = sum(cpus for node, cpus in self.node_cpus.items() if node not in self.suspect_nodes)
        return total - self._others_cpus

    def start_actor(
        self, cls: type, argument: Any, cpus: float, threads: int, prefers_this_node: bool
    ) -> Any:
        """Ray places the actor as soon as there is room for it."""
        strategy: Any = "SPREAD"
        if prefers_this_node:
            from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

            strategy = NodeAffinitySchedulingStrategy(this_node(), True, _spill_on_unavailable=True)
        remote = self._ray.remote(
            num_cpus=cpus, max_concurrency=threads, scheduling_strategy=strategy
        )
        return remote(cls).remote(argument)

    def wait(self, refs: list[ObjectRef], timeout: float) -> list[ObjectRef]:
        """Return all the results that are ready, as soon as one is."""
        if not refs:
            time.sleep(timeout)
            return []
        ready, rest = self._ray.wait(refs, timeout=timeout)
        if ready and rest:
            ready += self._ray.wait(rest, num_returns=len(rest), timeout=0)[0]
        return list(ready)

    def get(self, ref: ObjectRef, timeout: float | None = None) -> Any:
        errors = self._ray.exceptions
        try:
            return self._ray.get(ref, timeout=timeout)
        except errors.RayError as error:
            if isinstance(error, errors.RayTaskError) or getattr(error, "actor_init_failed", False):
                raise OutpaceError(
                    "An actor cannot run. Every node needs the same Outpace and the same Python "
                    f"as this one. Ray says: {_last_line(error)}"
                ) from None
            raise ActorLost from None

    def put(self, value: Any) -> ObjectRef:
        return self._ray.put(value)

    def kill(self, actor: Any) -> None:
        self._ray.kill(actor)

    def close(self) -> None:
        self._is_closed.set()
        self._watcher.join(2 * _CPU_CHECK_SECONDS)

    def _read_node_cpus(self) -> dict[str, int]:
        nodes = [node for node in self._ray.nodes() if node["Alive"]]
        return {node["NodeID"]: int(node["Resources"].get("CPU", 0)) for node in nodes}

    def _watch(self) -> None:
        while not self._is_closed.wait(_CPU_CHECK_SECONDS):
            with contextlib.suppress(Exception):  # A lost cluster shows in the actors' replies.
                self.node_cpus = self._read_node_cpus()


def this_node() -> str:
    return str(_import_ray().get_runtime_context().get_node_id())


def head_address() -> str:
    return str(_import_ray().get_runtime_context().gcs_address)


def _import_ray() -> Any:
    try:
        import ray
    except ImportError:
        raise UsageError('--ray needs Ray. Run: pip install "ray==2.61.*"') from None
    return ray


def _init(ray: Any, address: str, options: dict[str, Any]) -> None:
    constants = ray._private.ray_constants
    handler, could_span = signal.getsignal(signal.SIGTERM), constants.ENABLE_RAY_CLUSTER
    # Ray read the variable as it was imported, which may have been before it was set.
    constants.ENABLE_RAY_CLUSTER = constants.env_bool(addresses.SPANS_MACHINES, could_span)
    try:
        ray.init(address, logging_level=logging.ERROR, **options)
    except Exception as error:
        raise UsageError(
            f"Cannot use Ray at {address}: {_last_line(error).rstrip('.')}. Run Outpace on one of "
            "the cluster's nodes, with the cluster's version of Ray."
        ) from None
    finally:
        constants.ENABLE_RAY_CLUSTER = could_span
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def _last_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[-1].strip()
