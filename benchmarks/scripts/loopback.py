"""Keeps Ray on loopback, with its telemetry off. Read against the source of Ray 2.61."""

import atexit
import os
import shutil
import sys
import tempfile
from pathlib import Path


def confine_ray():
    """Return keywords for `ray.init`. Call this before importing Ray."""
    if "ray" in sys.modules:
        raise RuntimeError("Ray reads these settings as it is imported, so confine it first.")
    home = Path(tempfile.mkdtemp(prefix="ray"))
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    # Without this file Ray asks the clouds' metadata addresses where it is, telemetry or not.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    os.environ.update(
        HOME=str(home),
        USERPROFILE=str(home),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # Stops Ray from replacing 127.0.0.1.
    )
    return {
        "address": "local",  # Never a cluster that is already running.
        "include_dashboard": False,
        "resources": {"TPU": 0},  # Finding one would also lead to a metadata address.
        "_node_ip_address": "127.0.0.1",
        "_temp_dir": str(home),
    }
