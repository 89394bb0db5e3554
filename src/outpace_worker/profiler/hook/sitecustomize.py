"""With this folder on PYTHONPATH, an interpreter starts the probe. Even Python 2 can read this."""

import os
import sys

_here = os.path.dirname(os.path.realpath(__file__))
sys.path[:] = [_entry for _entry in sys.path if os.path.realpath(_entry) != _here]

if sys.hexversion >= 0x03070000 and os.path.isdir(os.environ.get("OUTPACE_PROFILE", "")):
    # By its path alone, and under a name that a script which uses Outpace will not meet.
    _package = sys.modules["_outpace_profiling"] = type(sys)("_outpace_profiling")
    _package.__path__ = [os.path.dirname(_here)]
    __import__("_outpace_profiling.probe").probe.start(os.environ["OUTPACE_PROFILE"])

# The interpreter may have a sitecustomize of its own, which this one has hidden.
_ours = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError as _error:
    if getattr(_error, "name", "sitecustomize") != "sitecustomize":
        raise
finally:
    sys.modules.setdefault("sitecustomize", _ours)
