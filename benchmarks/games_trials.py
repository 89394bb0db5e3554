"""The trials of `benchmarks.games`. Each function measures one seed."""

import random
import tempfile
from contextlib import contextmanager

import outpace
from benchmarks.workloads.board_games import losing_lines, mcts

PARTICLES = ("simple_tag", "simple_adversary", "simple_speaker_listener")


@contextmanager
def _trained(env: str, **settings):
    with tempfile.TemporaryDirectory() as folder:
        yield outpace.train(env, out=folder, quiet=True, **settings)


def tic_tac_toe(seed: int) -> dict:
    with _trained("classic/tictactoe-v3", time="2m", seed=seed) as run:
        act = outpace.load(run).act
        return {
            "steps": run.steps,
            "games lost to minimax": losing_lines(act, against_any_move=False),
            "games lost to any play": losing_lines(act, against_any_move=True),
        }


def connect_four(seed: int) -> dict:
    random.seed(seed)
    with _trained("classic/connect_four-v3", time="15m", seed=seed) as run:
        return {
            "steps": run.steps,
            "won against random play": outpace.evaluate(run, opponent="random", episodes=1000).won,
            "won against MCTS": outpace.evaluate(run, opponent=mcts, episodes=200).won,
        }


def particles(seed: int, name: str) -> dict:
    """Each policy, and then random play in its place, plays beside the other trained policies."""
    with _trained(f"mpe2:mpe/{name}", steps="500k", seed=seed) as run:
        figures = {}
        for policy in run.policies:
            played = {"policy": policy, "episodes": 200}
            figures[policy] = outpace.evaluate(run, **played).mean_return
            at_random = outpace.evaluate(run, expert="random", opponent=run, **played)
            figures[f"random {policy}"] = at_random.mean_return
        return figures
