"""Words in shared memory that tell a spinning process of a message before the socket can.

The message is always sent too, and read later, so that no wake-up can be lost and a dead peer is
still noticed. A bell only takes its two system calls out of the time that a step lasts.
"""

from __future__ import annotations

import platform

import numpy as np

from outpace_worker.ipc.shared_memory import Allocate

READ_IT = 1  # The hint for a message that has to be read. Any other stands for the message.
NOTHING_TO_SAY = 2  # The hint for an empty reply.
# Elsewhere a bell could be seen before the stores that came ahead of it.
_STORES_ARE_ORDERED = platform.machine().lower() in ("x86_64", "amd64")
_WORDS_APART = 16  # So that no two bells share a cache line.


class Bells:
    """One for each worker, in one direction. Both sides count the requests."""

    def __init__(self, workers: int, allocate: Allocate) -> None:
        self._words = allocate((workers * _WORDS_APART,), np.int64).data

    def ring(self, worker: int, request: int, hint: int) -> None:
        self._words[worker * _WORDS_APART] = request << 8 | (
            hint if _STORES_ARE_ORDERED else READ_IT
        )

    def hint(self, worker: int, request: int) -> int:
        """Zero until it has rung for this request."""
        word: int = self._words[worker * _WORDS_APART]
        return word & 0xFF if word >> 8 == request else 0
