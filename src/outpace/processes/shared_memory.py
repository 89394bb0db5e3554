"""Memory-mapped files that workers share with the trainer, and that a crash cannot leave behind."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable

from outpace_worker.errors import UsageError
from outpace_worker.ipc import shared_memory

_BLOCK = 1 << 20


class SharedFile:
    """Anonymous, unless it is given a folder: Windows cannot pass descriptors to a child."""

    def __init__(self, folder: str | None) -> None:
        self.handle: shared_memory.Handle
        if folder is None:
            self.descriptor = self.handle = _anonymous_file()
        else:
            self.descriptor, self.handle = tempfile.mkstemp(dir=folder)

    def lay_out(
        self, build: Callable[[shared_memory.Allocate], shared_memory.Layout]
    ) -> shared_memory.Layout:
        """Allocate all the space now, since touching a missing page would be a bus error."""
        size = shared_memory.size_of(build)
        try:
            for start in range(0, size, _BLOCK):
                block = bytes(min(_BLOCK, size - start))
                while block:
                    block = block[os.write(self.descriptor, block) :]
        except OSError as error:
            os.ftruncate(self.descriptor, 0)
            raise UsageError(
                f"The workers need {size / 1e6:,.0f} MB of shared memory: {error.strerror}. Free "
                "that much, point TMPDIR at a larger disk, or use fewer envs or an image_size."
            ) from None
        return shared_memory.mapped(self.handle, build)

    def text(self) -> str:
        os.lseek(self.descriptor, 0, os.SEEK_SET)
        return os.read(self.descriptor, _BLOCK).decode(errors="replace")

    def close(self) -> None:
        os.close(self.descriptor)
        if isinstance(self.handle, str):
            with contextlib.suppress(OSError):  # Windows refuses while it is mapped.
                os.unlink(self.handle)


def _anonymous_file() -> int:
    with contextlib.suppress(AttributeError, OSError):
        return os.memfd_create("outpace")  # Plain memory, whatever the size of /dev/shm.
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
