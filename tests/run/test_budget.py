"""How the learning rate follows a run's limits."""

import pytest

from outpace.config.schema import Settings
from outpace.run.budget import Budget
from outpace.run.progress import Progress


@pytest.mark.parametrize(
    ("given", "steps", "scale"),
    [
        ({"steps": 4_000_000, "time": 20}, 1_000_000, 0.75),
        ({"time": 100}, 1_000_000, 0.9),
        ({"until_return": 1}, 250_000, 1.0),
        ({"until_return": 1}, 1_000_000, 0.5),
        ({"time": 100, "deterministic": True}, 4_000_000, 0.25),
        ({"until_return": 1, "lr_schedule": "constant"}, 1_000_000, 1.0),
    ],
)
def test_the_rate_falls_even_in_a_run_with_no_known_end(given, steps, scale):
    config, progress = Settings.of(given), Progress(steps=steps, seconds=10)
    assert Budget.of(config, Progress()).rate_scale(config, progress) == pytest.approx(scale)
