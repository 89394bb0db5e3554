"""The project as a whole: its packages, its installation and its docs."""

import ast
import json
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import outpace
from envs import Counter
from games import Zoo
from helpers import metrics

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def test_the_worker_has_the_syntax_of_python_3_7():
    for path in (ROOT / "src/outpace_worker").rglob("*.py"):
        ast.parse(path.read_text(), feature_version=(3, 7))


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
    assert (packages / "outpace/viewer/static/index.html").exists()
    for plan in ("inline", "central", "actors"):
        options = "--steps=20k", "--seed=0", "--json", f"--plan={plan}"
        result = run("venv/bin/outpace", "train", "CartPole-v1", *options)
        assert json.loads(result)["mean_return"] > 60


def test_every_public_name_exists():
    assert all(getattr(outpace, name).__name__ == name for name in outpace.__all__)
    with pytest.raises(AttributeError):
        outpace.trian  # noqa: B018


def test_the_docs_explain_every_logged_metric(train):
    page = (ROOT / "docs/metrics.md").read_text()
    runs = [train(Counter, steps=100, algo=algo) for algo in ("ppo", "impala")]
    runs.append(train("Pendulum-v1", steps=100))
    runs.append(train(Counter, steps=1000, expert="random"))
    for env, algo in (("Pendulum-v1", "sac"), (Counter, "rainbow")):
        runs.append(train(env, steps=64, algo=algo, learning_starts=0))
    runs.append(train(Zoo, steps=1000, self_play=True, curriculum={"pay": [{"value": 1}]}))
    logged = {re.sub("/.*", "/KEY", name) for run in runs for name in metrics(run)[0]}
    assert logged == set(re.findall(r"^\| `(\S+)` \|", page.split("## The summary")[0], re.M))
