"""A Ray cluster of two nodes, with a slow link between them that loses packets and can be cut.

Each node has a network namespace that is joined only to the other's, so nothing can reach outside.
It needs Linux, root and `ip`. Not every kernel has netem, so each namespace has a TUN device, and a
process that delays its packets and passes them over the veth pair.
"""

import contextlib
import fcntl
import json
import os
import random
import secrets
import select
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections import deque
from pathlib import Path

from outpace.collect.ray.addresses import loopback_only

HEAD, WORKER = 0, 1
_NODE_IPS, _VETH_IPS = ("10.99.0.1", "10.99.0.2"), ("10.99.1.1", "10.99.1.2")
_PORT = 6379
_TUNSETIFF, _IFF_TUN_NO_PI = 0x400454CA, 0x1001
# So that no look-up is addressed to this machine's name server. The mount is the command's own.
_WITHOUT_DNS = '[ ! -e /etc/resolv.conf ] || mount --bind /dev/null /etc/resolv.conf && exec "$@"'
# Not `ray start`, which on a node that joins looks for a route to a public address.
_START_NODE = """
import json, sys
from ray._private.node import Node
from ray._private.parameter import RayParams

options = json.loads(sys.argv[1])
is_head = "gcs_address" not in options
Node(RayParams(**options), head=is_head, shutdown_at_exit=False, spawn_reaper=False)
"""


def can_make_namespaces() -> bool:
    """Root in a container may lack the capability."""
    if not (sys.platform == "linux" and shutil.which("ip") and shutil.which("unshare")):
        return False
    trial = ["unshare", "--net", "--mount", "ip", "tuntap", "add", "name", "slow", "mode", "tun"]
    return os.geteuid() == 0 and subprocess.run(trial, capture_output=True).returncode == 0


class Network:
    address = f"{_NODE_IPS[HEAD]}:{_PORT}"

    def __init__(self, delay: float, loss: float, **variables: str) -> None:
        """`delay` is in seconds. It and `loss` apply in each direction."""
        self._names = [f"outpace-{secrets.token_hex(4)}" for _ in (HEAD, WORKER)]
        self._children: list[subprocess.Popen] = []
        with contextlib.ExitStack() as stack:
            self._home = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray", dir="/tmp"))
            self._variables, self._options = loopback_only(Path(self._home))
            self._variables |= variables | {"RAY_TMPDIR": self._home, "RAY_AUTH_MODE": "token"}
            for node, name in enumerate(self._names):
                subprocess.run(["ip", "netns", "add", name], check=True)
                stack.callback(self._delete, node)
            self._ip(HEAD, f"link add name wire type veth peer wire netns {self._names[WORKER]}")
            for node in (HEAD, WORKER):
                self._ip(node, "tuntap add name slow mode tun")
                self._ip(node, f"address add {_NODE_IPS[node]}/24 dev slow")
                self._ip(node, f"address add {_VETH_IPS[node]}/24 dev wire")
                for device in ("lo", "slow", "wire mtu 1600"):  # Room for a packet inside another.
                    self._ip(node, f"link set dev {device} up")
                link = [sys.executable, "-m", __name__, *map(str, (node, delay, loss))]
                self.popen(node, link, cwd=Path(__file__).parents[1])
            self._stack = stack.pop_all()

    def start_ray(self, node: int, cpus: int) -> None:
        options = {key.lstrip("_"): value for key, value in self._options.items()}
        options |= {"gcs_server_port": _PORT} if node == HEAD else {"gcs_address": self.address}
        options |= {"node_ip_address": _NODE_IPS[node], "num_cpus": cpus, "num_gpus": 0}
        options |= {"object_store_memory": 150 << 20}
        if self.popen(node, [sys.executable, "-c", _START_NODE, json.dumps(options)]).wait(120):
            raise RuntimeError("Ray did not start.")

    def popen(self, node: int, command: list[str], **options) -> subprocess.Popen:
        inside = [
            "ip",
            "netns",
            "exec",
            self._names[node],
            "sh",
            "-c",
            _WITHOUT_DNS,
            "sh",
            *command,
        ]
        self._children.append(subprocess.Popen(inside, env=os.environ | self._variables, **options))
        return self._children[-1]

    def cut(self) -> None:
        """Packets are dropped with no error to their sender, since the TUN devices stay up."""
        self._ip(HEAD, "link set dev wire down")

    def heal(self) -> None:
        self._ip(HEAD, "link set dev wire up")

    def pids(self, node: int) -> list[int]:
        listed = subprocess.check_output(["ip", "netns", "pids", self._names[node]])
        return [int(pid) for pid in listed.split()]

    def __enter__(self):
        return self

    def __exit__(self, *_) -> None:
        self._stack.close()
        for child in self._children:
            child.wait()

    def _ip(self, node: int, words: str) -> None:
        subprocess.run(["ip", "-netns", self._names[node], *words.split()], check=True)

    def _delete(self, node: int) -> None:
        while pids := self.pids(node):
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        subprocess.run(["ip", "netns", "delete", self._names[node]], check=True)


def _pass_packets(node: int, delay: float, loss: float) -> None:
    tun = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tun, _TUNSETIFF, struct.pack("16sH22x", b"slow", _IFF_TUN_NO_PI))
    wire = socket.socket(type=socket.SOCK_DGRAM)
    wire.bind((_VETH_IPS[node], _PORT))
    wire.setblocking(False)
    delayed: deque[tuple[float, bytes]] = deque()
    while True:
        timeout = max(0, delayed[0][0] - time.monotonic()) if delayed else None
        ready = select.select([tun, wire], [], [], timeout)[0]
        if tun in ready:
            packet = os.read(tun, 2048)
            if random.random() >= loss:
                delayed.append((time.monotonic() + delay, packet))
        with contextlib.suppress(OSError):  # The link is cut.
            if wire in ready:
                os.write(tun, wire.recv(2048))
            while delayed and delayed[0][0] <= time.monotonic():
                wire.sendto(delayed.popleft()[1], (_VETH_IPS[1 - node], _PORT))


if __name__ == "__main__":
    _pass_packets(int(sys.argv[1]), float(sys.argv[2]), float(sys.argv[3]))
