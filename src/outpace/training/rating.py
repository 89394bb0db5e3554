"""The Elo rating that best explains the policy's recent results against rated opponents."""

from __future__ import annotations

import numpy as np

FIRST_RATING = 1200.0  # As in ML-Agents.
_RECENT_GAMES, _RECENT_MATCHES = 500, 25  # For each side. The stricter limit applies.
_PRIOR_GAMES = 4  # Draws against the last rating. Without them, winning every game has no rating.
_WIDEST_CHANGE, _HALVINGS = 1000.0, 16

# The opponent's rating, the policy's side, the number of games and the policy's points.
Match = list[float]


def with_match(matches: list[Match], rating: float, side: int, points: list[float]) -> list[Match]:
    own = [match for match in matches if match[1] == side]
    own = [*own, [rating, side, len(points), sum(points)]][-_RECENT_MATCHES:]
    while sum(match[2] for match in own[1:]) >= _RECENT_GAMES:
        del own[0]
    return [match for match in matches if match[1] != side] + own


def rating_from(matches: list[Match], last_rating: float) -> float:
    """Both sides count the same, since one may be far easier to win with."""
    ratings, sides, games, points = np.array(matches).T
    by_side = np.bincount(sides.astype(int), games, minlength=2)
    weights = by_side.min() / by_side[sides.astype(int)]
    ratings, games = np.append(ratings, last_rating), np.append(weights * games, _PRIOR_GAMES)
    won = weights @ points + _PRIOR_GAMES / 2
    low, high = last_rating - _WIDEST_CHANGE, last_rating + _WIDEST_CHANGE
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        expected = games @ (1 / (1 + 10 ** ((ratings - middle) / 400)))
        low, high = (middle, high) if expected < won else (low, middle)
    return round((low + high) / 2, 1)
