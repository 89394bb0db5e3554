"""`train --watch`: start the server in a process of its own, for as long as the session lasts."""

from __future__ import annotations

import contextlib
import subprocess
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from outpace.utils.python_command import python_command
from outpace.viewer.address import listen

if TYPE_CHECKING:
    from outpace.run.folder import RunFolder

_EXIT_TIMEOUT = 5.0


@contextlib.contextmanager
def server_process(folder: RunFolder) -> Iterator[str]:
    """Yield a line for the user that gives the page's address."""
    from outpace.processes.reaper import DETACHED  # Not at the top, so that `main` starts quickly.

    # Leave out the working directory, where a file could hide a module.
    command = python_command(f"{__name__}:main", folder.path, path=filter(None, sys.path))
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
                server.wait(_EXIT_TIMEOUT)
            except subprocess.TimeoutExpired:
                server.kill()


def main(path: str) -> None:
    endpoint = listen()
    print(endpoint.url, flush=True)  # Training waits for this, so it precedes slow imports.
    from outpace.viewer.server import serve_until_stdin_closes

    serve_until_stdin_closes(endpoint, path)
