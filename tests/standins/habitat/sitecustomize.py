"""With this folder on PYTHONPATH, an interpreter that has Habitat-Lab gets the stand-in."""

import importlib.util

if importlib.util.find_spec("habitat"):
    import hollow_modules

    hollow_modules.install("habitat_sim", "magnum", "corrade")
    import room  # noqa: F401  It registers the simulator.
