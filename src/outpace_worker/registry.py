"""Envs that are registered under an id, with Gymnasium or with legacy gym."""

from __future__ import annotations

import contextlib
import copy
import importlib
import sys
from dataclasses import replace
from typing import Any

from . import names
from .errors import UsageError, suggest


def find_registration(env_id: str, also_known: list[str]) -> Any:
    """The registry's entry for an id. An id with no version gets the newest."""
    with contextlib.suppress(ImportError):
        importlib.import_module("gymnasium")
    found = _look_up(env_id)
    if found is None:
        try:  # Atari's ids exist only once it has been imported.
            importlib.import_module("ale_py")
        except ModuleNotFoundError as error:
            if env_id.startswith("ALE/") or "NoFrameskip" in env_id:
                names.refuse_missing_package(error, env_id)
        found = _look_up(env_id)
    if found is None:
        known = [name for registry in _registries() for name in registry] + also_known
        raise UsageError(
            f"There is no env {env_id!r}.{suggest(env_id, known)} Give a Gymnasium id, "
            "module:id for one that a module registers, or file.py:Name."
        )
    if not hasattr(found, "kwargs"):  # Until 0.22, gym kept them private.
        return _with_kwargs(found, found._kwargs)
    if found.entry_point is None:  # Registered as a vector env only.
        return replace(found, entry_point=found.vector_entry_point, vector_entry_point=None)
    return found


def creator_of(entry_point: Any) -> Any:
    return entry_point if callable(entry_point) else names.load(entry_point, "entry point")


def make_registered(registration: Any, args: dict[str, Any]) -> Any:
    """The env without the checker and time limit, which cost time and reject old-style envs."""
    if not getattr(registration, "additional_wrappers", ()):
        kwargs = {**registration.kwargs, **args}
        env = creator_of(registration.entry_point)(**kwargs)
        with contextlib.suppress(AttributeError):
            env.unwrapped.spec = _with_kwargs(registration, kwargs)
        return env
    import gymnasium

    bare = replace(registration, max_episode_steps=None, disable_env_checker=True)
    return gymnasium.make(bare, **args)


def _with_kwargs(registration: Any, kwargs: dict[str, Any]) -> Any:
    """`replace` cannot copy an entry of gym before 0.24."""
    changed = copy.copy(registration)
    changed.kwargs = kwargs
    return changed


def _registries() -> list[Any]:
    # Legacy gym counts only if the user's code imported it.
    modules = (sys.modules.get(f"{library}.envs.registration") for library in ("gymnasium", "gym"))
    return [getattr(m.registry, "env_specs", m.registry) for m in modules if m is not None]


def _look_up(env_id: str) -> Any:
    for registry in _registries():
        if env_id in registry:
            return registry[env_id]
        versions = {
            int(version): entry
            for name, entry in registry.items()
            for stem, _, version in [name.rpartition("-v")]
            if stem == env_id and version.isdigit()
        }
        if versions:
            return versions[max(versions)]
    return None
