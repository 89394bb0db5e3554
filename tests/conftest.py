import itertools
import os
import signal
import tempfile

import pytest
from hypothesis import settings

import outpace
from outpace.config.plan import NEED_WORKERS

# Tests run side by side, and PyTorch's threads spin while they wait for a busy core.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# Tests start hundreds of processes, and each would compile the source again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# Under `&` or `nohup` these are ignored, and a command that a test stops would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
if hasattr(signal, "SIGHUP"):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OUTPACE_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def train(tmp_path):
    """`outpace.train`, seeded and quiet, into a new folder each time, and with nothing measured."""
    numbers = itertools.count()

    def train(env, **settings):
        defaults = {"seed": 0, "quiet": True, "out": tmp_path / f"run{next(numbers)}"}
        if "config" not in settings:
            needs_workers = any(settings.get(key) for key in NEED_WORKERS)
            defaults["plan"] = "central" if needs_workers else "inline"
        return outpace.train(env, **defaults | settings)

    return train


@pytest.fixture(params=["native", "portable"])
def transport(request, monkeypatch):
    """Descriptors and nameless memory, or the TCP and named files that Windows gets."""
    if request.param == "portable":
        os.mkdir("temporary")
        monkeypatch.setenv("OUTPACE_PORTABLE", "1")
        monkeypatch.setenv("TMPDIR", os.path.abspath("temporary"))
        monkeypatch.setattr(tempfile, "tempdir", None)
    return request.param
