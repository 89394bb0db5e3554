"""Messages between a trainer and its workers: a kind, a length and a payload, over one socket.

Observations and actions are in shared memory, and a message only says whose turn it is. Passing
through the kernel also orders the stores before it, which ARM would not do by itself.
"""

from __future__ import annotations

import io
import pickle
import struct
from typing import Any, Tuple

import numpy as np

Message = Tuple[int, bytes]

# To a worker.
SETUP, OPEN, PROBE, START, RESET, STEP, CALL, RECYCLE, WEIGHTS = range(9)
# From a worker.
ALIVE, ENV_INFO, ANSWER, REPORT, INFO, AGENT_STATUS, REPLY, LOG, FAULT, RESTARTED = range(9, 19)
# The stages that an ALIVE message can report. Each stage has a time limit of its own.
MAKING, FIRST_RESET, RUNNING = b"m", b"f", b"r"
FIRST_RESET_TIMEOUTS = 5  # A first reset may load a world, so it gets this many step timeouts.

HEARTBEAT_SECONDS = 0.05  # A worker that steps an env by itself sends RUNNING this often.
READ_BYTES = 1 << 16
_HEADER = struct.Struct("<BQ")
_PROTOCOL = 4  # The newest that Python 3.7 reads.


def frame(kind: int, payload: bytes = b"") -> bytes:
    return _HEADER.pack(kind, len(payload)) + payload


def overdue(seconds: float) -> str:
    return f"it did not answer within {seconds:g} s; if it is only slow, raise --step-timeout"


class Inbox:
    """Splits a stream of bytes into messages."""

    def __init__(self) -> None:
        self._bytes = bytearray()

    def feed(self, data: bytes) -> list[Message]:
        buffer, messages = self._bytes, []
        if not buffer and len(data) >= _HEADER.size:  # Nearly always it is one whole message.
            kind, length = _HEADER.unpack_from(data)
            if len(data) == _HEADER.size + length:
                return [(kind, data[_HEADER.size :])]
        buffer += data
        while len(buffer) >= _HEADER.size:
            kind, length = _HEADER.unpack_from(buffer)
            end = _HEADER.size + length
            if len(buffer) < end:
                break
            messages.append((kind, bytes(buffer[_HEADER.size : end])))
            del buffer[:end]
        return messages


def pack_portably(value: Any) -> bytes:
    """Pickle for another interpreter. Arrays go as .npy: NumPy 1 cannot unpickle NumPy 2's."""
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer, _PROTOCOL)
    pickler.dispatch_table = dict.fromkeys([np.ndarray, *np.sctypeDict.values()], _reduce_array)
    pickler.dump(value)
    return buffer.getvalue()


def _reduce_array(array: Any) -> tuple[Any, ...]:
    if array.dtype.hasobject:
        return list, (array.tolist(),)
    saved = io.BytesIO()
    np.save(saved, array, allow_pickle=False)
    return _load_array, (saved.getvalue(), isinstance(array, np.generic))


def _load_array(saved: bytes, is_scalar: bool) -> Any:
    array = np.load(io.BytesIO(saved), allow_pickle=False)
    return array[()] if is_scalar else array
