"""A real Ray cluster of several nodes on this machine, which opens no socket beyond loopback.

A process of its own holds the nodes, so that whoever uses them has not imported Ray.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

from outpace.collect.ray.addresses import confinement


class Nodes:
    def __init__(self, *cpus: int, **variables: str) -> None:
        """A node for each number of CPUs. The first is the head.

        While it is open, this process and those that it starts have the cluster's token.
        """
        self._home = tempfile.TemporaryDirectory(prefix="ray", dir="/tmp")
        confining, options = confinement(Path(self._home.name))
        Path(self._home.name, "ray").mkdir()  # Ray notes its address there.
        token = Path(self._home.name, ".ray/auth_token").read_text()
        self._with_token = mock.patch.dict(os.environ, RAY_AUTH_TOKEN=token)
        self._with_token.start()
        self._keeper = subprocess.Popen(
            [sys.executable, __file__, json.dumps(options)],
            env=os.environ | variables | confining | {"RAY_TMPDIR": self._home.name},
            cwd=self._home.name,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.pid = self._keeper.pid
        for count in cpus:
            self.address = self.add(count)

    def add(self, cpus: int) -> str:
        return self._ask("add", cpus)

    def kill(self, number: int) -> None:
        """With SIGKILL. Nodes are numbered as they were added."""
        self._ask("kill", number)

    def __enter__(self):
        return self

    def __exit__(self, *_) -> None:
        self._keeper.communicate()
        self._home.cleanup()
        self._with_token.stop()

    def _ask(self, *request) -> str:
        print(*request, file=self._keeper.stdin, flush=True)
        if not (answer := self._keeper.stdout.readline().strip()):
            raise RuntimeError("The cluster has gone.")
        return answer


def _keep(options: dict) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    from ray.cluster_utils import Cluster

    cluster, nodes = Cluster(), []
    options = {key.lstrip("_"): value for key, value in options.items()}
    try:
        for line in sys.stdin:
            verb, number = line.split()
            if verb == "add":
                nodes.append(cluster.add_node(num_cpus=int(number), **options))
            else:
                cluster.remove_node(nodes[int(number)], allow_graceful=False)
            print(cluster.address, file=answers, flush=True)
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    del sys.path[0]  # This folder has modules with common names.
    _keep(json.loads(sys.argv[1]))
