"""A callback's calls on the envs in workers: the log that is replayed, and the replies."""

from __future__ import annotations

from typing import Any

from outpace_worker.errors import Fault
from outpace_worker.ipc import protocol
from outpace_worker.ipc.serve import unpack


class EnvCalls:
    def __init__(self) -> None:
        self.log: list[bytes] = []
        self._interned: dict[bytes, bytes] = {}  # So that a repeated call is stored once.
        self._call_id = 0
        self._replies: dict[int, Any] | None = None  # By env instance, while a call is open.

    def open(self, call: bytes) -> bytes:
        """Log a pickled call, and return the CALL message for the running workers."""
        self.log.append(self._interned.setdefault(call, call))
        self._call_id += 1
        self._replies = {}
        return protocol.pack_portably((self._call_id, [], call))

    def replay_message(self, instances: range) -> bytes:
        """The CALL message that brings a new process up to date."""
        if self.is_waiting_for(instances):
            return protocol.pack_portably((self._call_id, self.log[:-1], self.log[-1]))
        return protocol.pack_portably((self._call_id, self.log, None))

    def is_waiting_for(self, instances: range) -> bool:
        replies = self._replies
        return replies is not None and any(instance not in replies for instance in instances)

    def add_reply(self, instances: range, call_id: int, first: int, packed: bytes) -> None:
        if call_id == self._call_id and self._replies is not None:
            results = unpack(packed, "the call's result")
            if isinstance(results, Fault):
                results = [results] * (instances.stop - first)
            self._replies.update(enumerate(results, first))

    def results(self) -> list[Any]:
        """The open call's results in order. A call that failed raises, and is not replayed."""
        results = [result for _, result in sorted((self._replies or {}).items())]
        for result in results:
            if isinstance(result, Fault):
                self.log.pop()
                raise result.error()
        return results

    def close(self) -> None:
        self._replies = None
