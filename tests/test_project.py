"""The project as a whole: its packages, its installation and its docs."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import outpace
from envs import Counter
from helpers import metrics

ROOT = Path(__file__).parents[1]
WORKER_SCRIPT = """
import numpy as np
from outpace_worker.launch import Launcher, Preprocessing
from outpace_worker.source import EnvSource

class Box:
    shape, dtype, low, high = (32, 32, 3), np.uint8, 0, 255

class Discrete:
    shape, dtype, n = (), np.int64, 9

class Old:
    observation_space, action_space = Box(), Discrete()
    def reset(self):
        return np.zeros(Box.shape, np.uint8)
    def step(self, action):
        return np.full(Box.shape, action, np.uint8), 1, False, {}

envs = Launcher(EnvSource(Old, {}), Preprocessing(image_size=(8, 8)), 0).start(2, True)
envs.step(envs.reset(0), np.array([[3.0], [7.0]]))
print(envs.slots.current.images[0].sum(axis=(1, 2, 3)).tolist())
"""


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def test_the_worker_needs_only_numpy_and_the_syntax_of_python_3_7():
    for path in (ROOT / "src/outpace_worker").glob("*.py"):
        ast.parse(path.read_text(), feature_version=(3, 7))
    hide = "import sys; sys.modules.update(dict.fromkeys(['outpace', 'gymnasium', 'cv2', 'numba']))"
    assert run(sys.executable, "-c", hide + WORKER_SCRIPT) == "[576, 1344]\n"


@pytest.mark.integration
def test_the_worker_runs_under_python_3_7():
    python = os.environ.get("OUTPACE_TEST_PYTHON37") or pytest.skip(
        "OUTPACE_TEST_PYTHON37 is unset"
    )
    shutil.copytree(ROOT / "src/outpace_worker", "outpace_worker")
    assert run(python, "-c", WORKER_SCRIPT) == "[576, 1344]\n"


@pytest.mark.integration
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_outside_the_checkout_and_trains(source, tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", "dist", ROOT)
        (package,) = Path("dist").glob("outpace-*.whl")
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    python = tmp_path / "venv/bin/python"
    run(*pip, "--python", python, "install", "--no-deps", package)
    # The dependencies are borrowed. A path added this way brings no editable install with it.
    packages = Path(run(python, "-c", "import site; print(site.getsitepackages()[0])").strip())
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert run(python, "-c", "import outpace; print(outpace.__file__)").startswith(str(packages))
    assert (packages / "outpace/py.typed").exists()
    result = run("venv/bin/outpace", "train", "CartPole-v1", "--steps=20k", "--seed=0", "--json")
    assert json.loads(result)["mean_return"] > 60


def test_every_public_name_exists():
    assert all(getattr(outpace, name).__name__ == name for name in outpace.__all__)
    with pytest.raises(AttributeError):
        outpace.trian  # noqa: B018


def test_the_docs_explain_every_logged_metric(train):
    page = (ROOT / "docs/metrics.md").read_text()
    logged = {re.sub("/.*", "/KEY", name) for name in metrics(train(Counter, steps=100))[0]}
    assert logged == set(re.findall(r"^\| `(\S+)` \|", page.split("## The summary")[0], re.M))


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_python_examples_in_the_docs_run(page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)
    assert examples
    run(sys.executable, "-c", "\n".join(examples))
