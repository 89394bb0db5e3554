"""How many actors a cluster has, and how each one runs its env instances."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ActorLayout:
    is_inline: bool  # Whether the actor steps its envs itself. If so, the other fields are unused.
    is_threaded: bool  # Whether the envs share one worker, with a thread each.
    is_vector_env: bool  # Whether they come as one vector env.
    python: str | None
    step_timeout: float | None
    recycle_memory: int | None

    def workers_for(self, instances: int) -> int:
        if self.is_inline:
            return 0
        return 1 if self.is_threaded or self.is_vector_env else instances


@dataclass(frozen=True)
class ClusterLayout:
    shares: list[range]  # The env instances of each actor at the start.
    max_actors: int  # Nodes that join get actors, up to this many.
    actor: ActorLayout

    @property
    def can_grow(self) -> bool:
        return self.max_actors > len(self.shares)
