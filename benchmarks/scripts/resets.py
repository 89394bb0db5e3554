"""Cause: a plain class with `step` and `reset` builds the same world again for each episode.

Fix: build the world once.
"""

import random
from collections import deque

import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

from benchmarks.scripts import stopwatch

SIDE, NUM_ENVS, EPISODE = 48, 16, 40
MOVES = ((0, 1), (1, 0), (0, -1), (-1, 0))


class Maze:
    """The reward is for getting nearer to the centre, by the shortest way round the walls."""

    def __init__(self, seed, rebuild):
        self.rng, self.rebuild = random.Random(seed), rebuild
        self.build()

    def build(self):
        layout, centre = random.Random(0), (SIDE // 2, SIDE // 2)
        floor = {(x, y) for x in range(SIDE) for y in range(SIDE) if layout.random() > 0.2}
        self.distances, frontier = {centre: 0}, deque([centre])
        while frontier:
            x, y = frontier.popleft()
            for dx, dy in MOVES:
                cell = (x + dx, y + dy)
                if cell in floor and cell not in self.distances:
                    self.distances[cell] = self.distances[x, y] + 1
                    frontier.append(cell)
        self.cells = list(self.distances)

    def reset(self):
        if self.rebuild:
            self.build()
        self.place, self.steps = self.rng.choice(self.cells), 0
        return self.observe()

    def step(self, action):
        (x, y), (dx, dy) = self.place, MOVES[action]
        if (x + dx, y + dy) in self.distances:
            self.place = (x + dx, y + dy)
        self.steps += 1
        reward = self.distances[x, y] - self.distances[self.place]
        return self.observe(), reward, self.steps == EPISODE

    def observe(self):
        x, y = self.place
        free = [(x + dx, y + dy) in self.distances for dx, dy in MOVES]
        return np.array([2 * x / SIDE - 1, 2 * y / SIDE - 1, *free], np.float32)


def play(mazes, policy):
    with stopwatch.reset:
        observations = [maze.reset() for maze in mazes]
    history, dones = [], [False]
    while not all(dones):
        with stopwatch.inference, torch.no_grad():
            inputs = torch.from_numpy(np.stack(observations))
            actions = Categorical(logits=policy(inputs)).sample()
            moves = actions.tolist()
        with stopwatch.env:
            outcomes = [maze.step(move) for maze, move in zip(mazes, moves, strict=True)]
        observations, rewards, dones = zip(*outcomes, strict=True)
        history.append((inputs, actions, rewards))
    return history


def reinforce(policy, optimizer, history):
    inputs, actions, rewards = zip(*history, strict=True)
    returns = torch.tensor(rewards, dtype=torch.float32).flip(0).cumsum(0).flip(0)
    advantages = returns - returns.mean(1, keepdim=True)
    log_probs = Categorical(logits=policy(torch.stack(inputs))).log_prob(torch.stack(actions))
    optimizer.zero_grad()
    (-log_probs * advantages).mean().backward()
    optimizer.step()


def main():
    options = stopwatch.options(steps=32_000, cured_steps=96_000)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    mazes = [Maze(seed, rebuild=not options.cured) for seed in range(NUM_ENVS)]
    policy = nn.Sequential(nn.Linear(6, 64), nn.Tanh(), nn.Linear(64, len(MOVES)))
    optimizer = torch.optim.Adam(policy.parameters(), 3e-3)
    steps = 0
    while steps < options.steps:
        history = play(mazes, policy)
        with stopwatch.learning:
            reinforce(policy, optimizer, history)
        steps += len(history) * NUM_ENVS
    stopwatch.finish(steps, options.truth)


if __name__ == "__main__":
    main()
