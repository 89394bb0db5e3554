"""A real Ray cluster of several nodes on this machine, which opens no socket beyond loopback.

A child process owns the nodes, so that the caller does not have to import Ray.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

from outpace.collect.ray.addresses import loopback_only


class Nodes:
    def __init__(self, *cpus: int, **variables: str) -> None:
        """Start one node for each CPU count. The first node is the head.

        Until the cluster is closed, this process and its children have the cluster's token.
        """
        self._home = tempfile.TemporaryDirectory(prefix="ray", dir="/tmp")
        loopback_variables, options = loopback_only(Path(self._home.name))
        Path(self._home.name, "ray").mkdir()  # Ray writes its address there.
        token = Path(self._home.name, ".ray/auth_token").read_text()
        self._with_token = mock.patch.dict(os.environ, RAY_AUTH_TOKEN=token)
        self._with_token.start()
        self._process = subprocess.Popen(
            [sys.executable, __file__, json.dumps(options)],
            env=os.environ | variables | loopback_variables | {"RAY_TMPDIR": self._home.name},
            cwd=self._home.name,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.pid = self._process.pid
        for count in cpus:
            self.address = self.add(count)

    def add(self, cpus: int) -> str:
        return self._request("add", cpus)

    def kill(self, number: int) -> None:
        """Kill a node with SIGKILL. Nodes are numbered in the order they were added."""
        self._request("kill", number)

    def __enter__(self):
        return self

    def __exit__(self, *_) -> None:
        self._process.communicate()
        self._home.cleanup()
        self._with_token.stop()

    def _request(self, *request) -> str:
        print(*request, file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline().strip()):
            raise RuntimeError("The cluster's process has exited.")
        return answer


def _serve(options: dict) -> None:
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
    del sys.path[0]  # This folder's modules could hide others with the same names.
    _serve(json.loads(sys.argv[1]))
