"""The stand-in player's agents for several behaviours, teams, groups and special sensors."""

import random

import numpy as np


class Agent:
    """`observe` returns lists of floats and PNGs. `act` returns a reward, and may set `ending`."""

    behavior, continuous, branches = "", 0, ()
    period, ending, forbidden = 1, None, ()
    leaves = False  # If true, an agent with a new id replaces this one when its episode ends.
    is_disabled = False  # If true, nothing replaces it.
    group, group_reward = 0, 0.0

    def __init__(self, player, id):
        self.player, self.id, self.age = player, id, 0


class Goal(list):
    """A vector sensor whose type is a goal signal."""


class Buffer(list):
    """A buffer sensor's rows."""


class Duellist(Agent):
    """Agents 2n and 2n + 1 are on different teams. The only one to name its own cue wins."""

    branches = (3,)

    def __init__(self, player, id):
        super().__init__(player, id)
        self.behavior, self.cue = f"Duellist?team={id % 2}", random.randrange(3)

    def observe(self):
        return [np.eye(3)[self.cue]]

    def act(self, *_):
        pair = self.id // 2, self.player.ticks
        if pair not in self.player.shared:
            both = [agent for agent in self.player.agents if agent.id // 2 == pair[0]]
            self.player.shared[pair] = {a.id: a.action[1][0] == a.cue for a in both}
        self.ending, is_right = "done", self.player.shared[pair]
        return float(is_right[self.id] - is_right[self.id ^ 1])


class Jumper(Agent):
    """Each episode is under one of two behaviours, which need other actions for the same cue."""

    def __init__(self, player, id):
        super().__init__(player, id)
        self.is_big = random.random() < 0.5
        self.behavior = "Big?team=0" if self.is_big else "Small?team=0"
        self.continuous, self.branches = (1, ()) if self.is_big else (0, (2,))

    def observe(self):
        self.cue = random.randrange(2)
        return [[self.cue, self.age] if self.is_big else [self.cue]]

    def act(self, continuous, discrete):
        self.ending = "done" if self.age == 3 else None
        is_right = (continuous[0] < 0) == self.cue if self.is_big else discrete[0] == self.cue
        return is_right * self.player.parameters.get("pay", 1.0) / 3


class Hero(Agent):
    """Agents 2n and 2n + 1 are a group, which is paid at step 4 if the first has left by then.

    Leaving costs it 0.1.
    """

    behavior, branches = "Hero?team=0", (2,)

    def __init__(self, player, id):
        super().__init__(player, id)
        self.group = 1 + id // 2

    def observe(self):
        return [[self.id % 2, self.age]]

    def act(self, _, discrete):
        shared, is_first = self.player.shared, self.id % 2 == 0
        if self.age == 4:
            self.ending = "done"
            if not is_first and shared.pop(self.group, False):
                self.group_reward = 1.0
                self.player.due.append(self.id - 1)
        elif is_first and discrete[0]:
            self.ending, self.is_disabled, shared[self.group] = "done", True, True
            return -0.1
        return 0.0


class Sorter(Agent):
    """Earns 1 for the colour of its largest tile or of its smallest, as the goal says."""

    behavior, branches = "Sorter?team=0", (2,)

    def observe(self):
        self.wants_largest = random.random() < 0.5
        sizes = random.sample(range(1, 9), random.randint(2, 4))
        self.tiles = [[size / 4, random.choice((-1, 1))] for size in sizes]
        padding = [[0, 0]] * (5 - len(self.tiles))
        return [Buffer(self.tiles + padding), Goal(np.eye(2)[int(self.wants_largest)])]

    def act(self, _, discrete):
        self.ending = "done"
        return float(discrete[0] == ((max if self.wants_largest else min)(self.tiles)[1] > 0))


class Shaped(Agent):
    """It has the spaces that `--shapes` gives, and earns at random."""

    def __init__(self, player, id):
        super().__init__(player, id)
        vars(self).update(player.options.shapes[id % len(player.options.shapes)])

    def observe(self):
        kinds = {"goal": Goal, "buffer": Buffer, "numbers": list}
        return [
            self.player.view(0) if kind == "camera" else kinds[kind](np.random.rand(*shape))
            for kind, *shape in self.sensors
        ]

    def act(self, *_):
        self.ending = "done" if self.age == 5 else None
        return random.uniform(-1, 1)


SCENES = {"duel": Duellist, "jump": Jumper, "dungeon": Hero, "sorter": Sorter, "shaped": Shaped}
