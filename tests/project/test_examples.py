"""Each example's command trains on its real simulator."""

import importlib.util
import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

from helpers import command, living

ROOT = Path(__file__).parents[2]
OWN_NETWORK = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def run(*words):
    """SUMO listens on all interfaces, so it gets a network namespace if the system allows one."""
    is_isolated = (
        any("traffic_light.py" in word for word in words)
        and shutil.which("unshare")
        and subprocess.run([*OWN_NETWORK, "true"], capture_output=True).returncode == 0
    )
    prefix = OWN_NETWORK if is_isolated else []
    return subprocess.run([*prefix, *command(*words)], capture_output=True, text=True, timeout=200)


@pytest.mark.integration
@pytest.mark.parametrize("example", sorted(path.name for path in ROOT.glob("examples/*.py")))
def test_it_trains(example):
    line = re.search(r"outpace (train .*)", (ROOT / "examples" / example).read_text())[1]
    words = shlex.split(line.replace("examples/", f"{ROOT}/examples/"))
    done = run(*words, "--steps=64", "--envs=1", "--plan=central", "--json")
    assert json.loads(done.stdout).get("steps") == 64, done.stderr


def sumo_servers():
    """Those started in this test's folder, even if their parent has ended."""
    mine = {"name": "sumo", "cwd": str(Path.cwd())}
    return living(each.pid for each in psutil.process_iter(list(mine)) if each.info == mine)


KILL_ONCE = """
import pathlib, psutil

def kill_once(update):
    if not (note := pathlib.Path("killed")).exists():
        (server,) = (each for each in psutil.Process().children(True) if each.name() == "sumo")
        note.write_text(f"{update.steps} {server.cwd()}")
        server.kill()
"""


@pytest.mark.integration
@pytest.mark.skipif(not importlib.util.find_spec("sumo_rl"), reason="It needs sumo-rl.")
def test_a_run_goes_on_when_sumo_is_killed():
    Path("kill.py").write_text(KILL_ONCE)
    # With one instance, the run can only reach its budget on a new server.
    done = run(
        "train",
        f"{ROOT}/examples/traffic_light.py:TrafficLight",
        "--set=callback=kill.py:kill_once",
        *["--steps=1500", "--envs=1", "--plan=central", "--json"],
    )
    assert done.returncode == 0, done.stderr
    summary = json.loads(done.stdout)
    assert (summary["stopped_by"], summary["restarts"]) == ("steps", 1), done.stderr
    killed_at, folder = Path("killed").read_text().split(maxsplit=1)
    assert 0 < int(killed_at) < summary["steps"] == 1500
    assert Path(folder) == Path.cwd()  # Otherwise the next line could not fail.
    assert not sumo_servers()
