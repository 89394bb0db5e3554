"""Start the probe in any interpreter that has this folder on its PYTHONPATH.

A script may start other interpreters, so this file must be valid even in Python 2.
"""

import os
import sys

_here = os.path.dirname(os.path.realpath(__file__))
sys.path[:] = [_entry for _entry in sys.path if os.path.realpath(_entry) != _here]

if sys.hexversion >= 0x03070000 and os.path.isdir(os.environ.get("OUTPACE_PROFILE", "")):
    # Load the package by its path, under a private name, since the script may import Outpace too.
    _package = sys.modules["_outpace_probe"] = type(sys)("_outpace_probe")
    _package.__path__ = [os.path.dirname(_here)]
    __import__("_outpace_probe.probe").probe.start(os.environ["OUTPACE_PROFILE"])

# Run the interpreter's own sitecustomize, if this file has shadowed one.
_ours = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError as _error:
    if getattr(_error, "name", "sitecustomize") != "sitecustomize":
        raise
finally:
    sys.modules.setdefault("sitecustomize", _ours)
