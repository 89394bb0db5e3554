"""Every learner with every encoder: a name, an env and settings for a short run on a device."""

from functools import partial

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from torch import nn

from envs import Anything, Tiles
from experts import Dot, name_the_side
from games import Dungeon, Nim, Zoo

_IMAGE, _VECTOR = Box(0, 255, (40, 40, 3), np.uint8), Box(-1, 1, (5,))


class Encoder(nn.Sequential):
    def __init__(self, space):
        super().__init__(nn.Linear(space.shape[0], 8), nn.ReLU())


def _cases():
    for algo in ("ppo", "impala", "sac", "rainbow"):
        env = partial(partial, Anything, action_space=Discrete(3) if algo == "rainbow" else None)
        parts = {"entity_keys": ["tiles"], "goal_keys": ["goal"], "critic_only": ["answer"]}
        own = {
            "mlp": (env(), {}),
            "small-cnn": (env(Dict(image=_IMAGE, state=_VECTOR)), {"frame_stack": 2}),
            "large-cnn": (env(_IMAGE), {"cnn": "large"}),
            "nature-cnn": (env(_IMAGE), {"cnn": "nature"}),
            "grid": (env(Box(0, 1, (6, 7, 2), np.int8)), {}),
            "entities": (Tiles, parts),
            "own-encoder": (env(_VECTOR), {"encoder": Encoder}),
            "memory": (env(), {"recurrent": True}),
            "expert": (Dot, {"expert": name_the_side}),
        }
        if algo == "rainbow":
            del own["memory"]
        early = {"learning_starts": 64, "update_ratio": 0.05} if algo in ("sac", "rainbow") else {}
        for name, (make, settings) in own.items():
            yield pytest.param(make, {"algo": algo, **early, **settings}, id=f"{algo}-{name}")
    for name, game in {"self-play": Nim, "several-policies": Zoo, "teams": Dungeon}.items():
        yield pytest.param(game, {}, id=name)


every_network = pytest.mark.parametrize(("env", "settings"), list(_cases()))
