"""Each example's command trains on its real simulator."""

import json
import re
import shlex
from pathlib import Path

import pytest

from helpers import cli

ROOT = Path(__file__).parents[2]


@pytest.mark.integration
@pytest.mark.parametrize("example", sorted(path.name for path in ROOT.glob("examples/*.py")))
def test_it_trains(example):
    line = re.search(r"outpace (train .*)", (ROOT / "examples" / example).read_text())[1]
    words = shlex.split(line.replace("examples/", f"{ROOT}/examples/"))
    done = cli(*words, "--steps=64", "--envs=1", "--plan=central", "--json")
    assert json.loads(done.stdout).get("steps") == 64, done.stderr
