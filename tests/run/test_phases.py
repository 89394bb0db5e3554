"""How a run's time is divided into phases."""

import pytest

from outpace.run.phases import QUEUED, with_learning


@pytest.mark.parametrize(
    ("queued", "update", "taken"), [(4, 9, 4), (4, 2, 2), (0, 9, 0), (4, 0, 0)]
)
def test_a_core_that_an_update_took_from_the_actors_is_not_charged_to_the_env(
    queued, update, taken
):
    phases = with_learning({"env": 8, "reset": 0, "inference": 2, QUEUED: queued}, 1, update)
    assert phases["learning"] == 1 + taken
    assert phases["env"] == pytest.approx(4 * phases["inference"])
    assert sum(phases.values()) == pytest.approx(11)
