"""Each peer in a Python environment of its own, installed from PyPI at first use."""

import json
import os
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

FOLDER = Path(os.environ.get("OUTPACE_PEERS", Path.home() / ".cache" / "outpace-peers"))
_TORCH = "torch==2.13.0"
_FIRST_PERSON = ["vizdoom==1.3.3", "miniworld==2.1.0", "opencv-python-headless"]
_REQUIREMENTS = {
    "sb3": ["stable-baselines3==2.9.2", "gymnasium[box2d,mujoco]", *_FIRST_PERSON],
    "sbx": ["sbx-rl==0.28.0", "gymnasium[box2d,mujoco]"],
    "sample_factory": ["sample-factory==2.1.1", "setuptools<81", *_FIRST_PERSON],
    "pufferlib": ["numpy<2", "setuptools<81", "wheel", "Cython"],
    "rllib": ["ray[rllib]==2.61.0", "mpe2==1.2.0"],
}
PEERS = tuple(_REQUIREMENTS)


class NotInstalled(Exception):
    """A peer could not be installed. The message gives the reason."""


@cache
def _install(peer: str) -> str | None:
    """Install the peer if it is missing. Return the error message if that fails."""
    if (FOLDER / peer / "installed").exists():
        return None
    try:
        _run(sys.executable, "-m", "venv", "--clear", FOLDER / peer)
        _pip(peer, "install", _TORCH)
        _pip(peer, "install", _TORCH, *_REQUIREMENTS[peer])
        if peer == "pufferlib":
            _build_pufferlib()
    except (NotInstalled, OSError) as error:
        return str(error)
    (FOLDER / peer / "installed").touch()
    return None


def python_of(peer: str) -> Path:
    if reason := _install(peer):
        raise NotInstalled(reason)
    return FOLDER / peer / "bin" / "python"


def versions(peer: str) -> dict[str, str]:
    wanted = "stable_baselines3 sbx_rl sample_factory pufferlib ray torch jax gymnasium numpy"
    listed = json.loads(_pip(peer, "list", "--format=json"))
    return {
        p["name"]: p["version"] for p in listed if p["name"].replace("-", "_") in wanted.split()
    }


def _build_pufferlib() -> None:
    """Build PufferLib without its games, which download from GitHub."""
    with tempfile.TemporaryDirectory() as folder:
        # Its setup.py leaves this name undefined when the games are left out.
        patch = "import builtins; builtins.c_extension_paths = []"
        Path(folder, "sitecustomize.py").write_text(patch)
        # Hide CUDA's compiler, or PufferLib builds for a GPU even with a CPU-only PyTorch.
        path = os.pathsep.join(p for p in os.get_exec_path() if not Path(p, "nvcc").exists())
        wanted = "--no-build-isolation", _TORCH, "pufferlib==3.0.0"
        _pip("pufferlib", "install", *wanted, NO_OCEAN="1", PYTHONPATH=folder, PATH=path)


def _pip(peer: str, *arguments, **variables: str) -> str:
    python = FOLDER / peer / "bin" / "python"
    return _run(python, "-m", "pip", "--disable-pip-version-check", *arguments, **variables)


def _run(*command, **variables: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    if done.returncode:
        raise NotInstalled("\n".join(done.stderr.strip().splitlines()[-8:]))
    return done.stdout
