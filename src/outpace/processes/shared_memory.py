"""Memory-mapped files that workers share with the trainer, and that a crash cannot leave behind."""

from __future__ import annotations

import contextlib
import os
import tempfile
import zlib
from collections.abc import Callable
from typing import IO

from outpace_worker.errors import UsageError
from outpace_worker.ipc import shared_memory

_BLOCK = 1 << 20


class SharedFile:
    """Anonymous, unless `is_named`: Windows cannot pass descriptors to a child."""

    def __init__(self, is_named: bool) -> None:
        # Windows deletes a named one when the last process lets go of it, even in a crash.
        self._file = tempfile.NamedTemporaryFile(prefix="outpace-") if is_named else _anonymous()  # noqa: SIM115
        self.descriptor = self._file.fileno()
        self.handle: shared_memory.Handle = self._file.name if is_named else self.descriptor

    def lay_out(
        self, build: Callable[[shared_memory.Allocate], shared_memory.Layout]
    ) -> shared_memory.Layout:
        """Allocate all the space now, since touching a missing page would be a bus error."""
        size = shared_memory.size_of(build)
        try:
            for start in range(0, size, _BLOCK):
                self._write(bytes(min(_BLOCK, size - start)))
        except OSError as error:
            os.ftruncate(self.descriptor, 0)
            raise UsageError(
                f"The workers need {size / 1e6:,.0f} MB of shared memory: {error.strerror}. Free "
                "that much, point TMPDIR at a larger disk, or use fewer envs or an image_size."
            ) from None
        return shared_memory.mapped(self.handle, build)

    def post(self, data: bytes) -> shared_memory.Posted:
        """Write over the last data that was posted."""
        os.lseek(self.descriptor, 0, os.SEEK_SET)
        self._write(data)
        return shared_memory.Posted(self.handle, len(data), zlib.crc32(data))

    def text(self) -> str:
        os.lseek(self.descriptor, 0, os.SEEK_SET)
        return os.read(self.descriptor, _BLOCK).decode(errors="replace")

    def close(self) -> None:
        self._file.close()

    def _write(self, data: bytes) -> None:
        while data:
            data = data[os.write(self.descriptor, data) :]


def _anonymous() -> IO[bytes]:
    with contextlib.suppress(AttributeError, OSError):
        # Plain memory, whatever the size of /dev/shm.
        return open(os.memfd_create("outpace"), "r+b", buffering=0)
    return tempfile.TemporaryFile()
