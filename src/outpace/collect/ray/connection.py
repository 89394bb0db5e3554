"""All that Outpace asks of Ray: actors, their results, the object store and the free CPUs."""

from __future__ import annotations

import contextlib
import logging
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

from outpace.collect.ray import addresses
from outpace_worker.errors import OutpaceError, UsageError

_LOOK_SECONDS = 0.5
_LOCAL_STORE_BYTES = 1 << 30  # Ray would set aside a third of memory, for a few rollouts.

Handle = Any  # Of an actor.
Ticket = Any  # For a result, or for a value in the object store.


class Lost(Exception):
    """The actor's process or node has gone, and Ray is starting it again."""


@contextlib.contextmanager
def connected(address: str, local_cpus: int) -> Iterator[Cluster]:
    """A connection that the user's own script has made is used as it is, and left open."""
    with contextlib.ExitStack() as stack:
        with addresses.reaching(address, stack) as options:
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
        self.free_cpus = 0
        self.freed_at = 0.0  # When their number was last seen to rise.
        self._look()
        # On a thread, since a head node that hangs must not keep the run from being saved.
        self._looking = threading.Thread(target=self._watch, name="outpace-cluster", daemon=True)
        self._looking.start()

    def cpus_of_each_node(self) -> list[int]:
        nodes = [node for node in self._ray.nodes() if node["Alive"]]
        return [int(node["Resources"].get("CPU", 0)) for node in nodes]

    def start(self, kind: type, cpus: float, prefers_this_node: bool = False) -> Handle:
        """Ray places it as soon as there is room, and again whenever it is lost."""
        strategy: Any = "SPREAD"
        if prefers_this_node:
            from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

            strategy = NodeAffinitySchedulingStrategy(this_node(), True, _spill_on_unavailable=True)
        actor = self._ray.remote(num_cpus=cpus, max_restarts=-1, scheduling_strategy=strategy)
        return actor(kind).remote()

    def ask(self, actor: Handle, method: str, *args: Any, outlasts_losses: bool = False) -> Ticket:
        """An actor answers in the order that it was asked."""
        bound = getattr(actor, method)
        return (bound.options(max_task_retries=-1) if outlasts_losses else bound).remote(*args)

    def ready(self, tickets: Sequence[Ticket], timeout: float) -> list[Ticket]:
        """All that have their answer, as soon as any has."""
        if not tickets:
            time.sleep(timeout)
            return []
        done, rest = self._ray.wait(list(tickets), timeout=timeout)
        if done and rest:
            done += self._ray.wait(rest, num_returns=len(rest), timeout=0)[0]
        return list(done)

    def answer(self, ticket: Ticket) -> Any:
        errors = self._ray.exceptions
        try:
            return self._ray.get(ticket)
        except errors.RayError as error:
            is_ours = isinstance(error, errors.RayTaskError)
            if is_ours or getattr(error, "actor_init_failed", False):
                raise OutpaceError(
                    "An actor cannot run. Every node needs the same Outpace and the same Python "
                    f"as this one. Ray says: {_last_line(error)}"
                ) from None
            raise Lost from None

    def share(self, value: Any) -> Ticket:
        """It is stored once, and goes once to each node that asks for it."""
        return self._ray.put(value)

    def end(self, actor: Handle, restart: bool = False) -> None:
        self._ray.kill(actor, no_restart=not restart)

    def close(self) -> None:
        self._is_closed.set()
        self._looking.join(2 * _LOOK_SECONDS)

    def _look(self) -> None:
        began = time.perf_counter()
        free = int(self._ray.available_resources().get("CPU", 0) + 1e-3)
        if free > self.free_cpus:
            self.freed_at = time.perf_counter()
        self.free_cpus, self.looked_at = free, began

    def _watch(self) -> None:
        while not self._is_closed.wait(_LOOK_SECONDS):
            with contextlib.suppress(Exception):  # The actors' own answers will tell.
                self._look()


def this_node() -> str:
    return str(_import_ray().get_runtime_context().get_node_id())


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
