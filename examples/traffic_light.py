"""Keep the queues at a traffic light short. It needs `pip install eclipse-sumo sumo-rl`.

outpace train examples/traffic_light.py:TrafficLight --steps 20k
"""

from importlib.resources import files

import sumo  # noqa: F401  The import sets SUMO_HOME, which sumo_rl needs.
import sumo_rl
import traci

FILES = files("sumo_rl") / "nets/single-intersection/single-intersection"
NETWORK, ROUTES = f"{FILES}.net.xml", f"{FILES}.rou.xml"
OPTIONS = ["-n", NETWORK, "-r", ROUTES, "--time-to-teleport=-1", "--no-step-log", "--no-warnings"]
# Validation can fetch XML schemas from the web.
OPTIONS += [f"--xml-validation{kind}=never" for kind in ("", ".net", ".routes")]


class TrafficLight(sumo_rl.SumoEnvironment):
    """Every 5 s, choose the road that gets green. The reward is minus the number of halted cars."""

    def __init__(self, index: int = 0, seconds: int = 500):
        # TraCI finds a free port. `index` only tells Outpace that instances share no server.
        super().__init__(
            NETWORK,
            ROUTES,
            num_seconds=seconds,
            single_agent=True,
            reward_fn="queue",
            add_system_info=False,  # These two ask the server about every car at every step.
            add_per_agent_info=False,
        )

    def reset(self, *, seed=None, options=None):
        self.episode = 0  # Otherwise sumo_rl stops the server, and TraCI waits 1 s for a new one.
        return super().reset(seed=seed)

    def _start_simulation(self):
        # sumo_rl would use the last seed again, so that all episodes had the same traffic.
        options = [*OPTIONS, f"--seed={self.np_random.integers(2**31)}"]
        if self.sumo:
            self.sumo.load(options)
        else:
            traci.start([self._sumo_binary, *options], label=self.label)
            self.sumo = traci.getConnection(self.label)


class FixedTime:
    """The baseline: each road gets a fixed number of steps. The defaults did best of 12 tried."""

    def __init__(self, north: int = 2, west: int = 4):
        self.cycle = [0] * north + [1] * west
        self.reset()

    def reset(self):
        self.steps = -1

    def __call__(self, obs):
        self.steps += 1
        return self.cycle[self.steps % len(self.cycle)]
