"""`train --watch`: start the server in a process of its own, for as long as the session lasts."""

from __future__ import annotations

import contextlib
import subprocess
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from outpace.viewer.address import listen

if TYPE_CHECKING:
    from outpace.run.folder import RunFolder

_LEAVING_SECONDS = 3.0


@contextlib.contextmanager
def server_process(folder: RunFolder) -> Iterator[str]:
    """Gives a line that says where the page is."""
    from outpace.processes.reaper import DETACHED

    # With the trainer's own path, and not a working directory that may hide a module.
    code = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as it; it.main(sys.argv[1])"
    command = [sys.executable, "-c", code, str(folder.path), *filter(None, map(str, sys.path))]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, **DETACHED) as server:
        assert server.stdin is not None
        assert server.stdout is not None
        try:
            url = server.stdout.readline().strip()
            yield f"Watch at {url}" if url else "The page's server did not start."
        finally:
            server.stdin.close()
            try:
                server.wait(_LEAVING_SECONDS)
            except subprocess.TimeoutExpired:
                server.kill()


def main(path: str) -> None:
    place = listen()
    print(place.url, flush=True)  # Before the slow imports, since training waits for it.
    from outpace.viewer.server import serve_until_input_ends

    serve_until_input_ends(place, path)
