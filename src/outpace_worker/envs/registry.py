"""Envs that are registered under an id, with Gymnasium, legacy gym or PettingZoo."""

from __future__ import annotations

import contextlib
import copy
import importlib
import re
import sys
from dataclasses import dataclass, replace
from typing import Any

from outpace_worker import names
from outpace_worker.errors import UsageError, suggest


@dataclass
class _PettingZooEntry:
    """An entry of PettingZoo's registry, with the fields of Gymnasium's that Outpace reads."""

    id: str
    entry_point: Any
    kwargs: dict[str, Any]
    max_episode_steps: None = None  # The env applies its own `max_cycles`.


def find_registration(env_id: str, also_known: list[str]) -> Any:
    """Return the registry's entry for an id. An id with no version gets the newest."""
    with contextlib.suppress(ImportError):
        importlib.import_module("gymnasium")
    found = _look_up(env_id, _registries())
    if found is None:
        try:  # Importing `ale_py` registers the Atari ids.
            importlib.import_module("ale_py")
        except ModuleNotFoundError as error:
            if env_id.startswith("ALE/") or "NoFrameskip" in env_id:
                names.raise_if_package_missing(error, env_id)
        found = _look_up(env_id, _registries())
    if found is None:
        with contextlib.suppress(ImportError):
            importlib.import_module("pettingzoo")
        found = _look_up(re.sub(r"_v(\d+)$", r"-v\1", env_id), _pettingzoo_registries())
    if found is None:
        registries = _registries() + _pettingzoo_registries()
        known = [name for registry in registries for name in registry] + also_known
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


def kwargs_for(registration: Any, args: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments for one env. The registry's are copied, since an env may modify them."""
    kwargs = {**copy.deepcopy(registration.kwargs), **args}
    if isinstance(registration, _PettingZooEntry) and kwargs.get("max_cycles") == -1:
        del kwargs["max_cycles"]  # As `pettingzoo.make` does.
    return kwargs


def make_registered(registration: Any, args: dict[str, Any]) -> Any:
    """Make the env without Gymnasium's checker and time limit, which reject legacy envs.

    Those wrappers also cost time at every step.
    """
    kwargs = kwargs_for(registration, args)
    if not _needs_wrappers(registration, kwargs.get("render_mode")):
        env = creator_of(registration.entry_point)(**kwargs)
        with contextlib.suppress(AttributeError):
            env.unwrapped.spec = _with_kwargs(registration, kwargs)
        return env
    import gymnasium

    bare = replace(registration, max_episode_steps=None, disable_env_checker=True)
    return gymnasium.make(bare, **args)


def _needs_wrappers(registration: Any, render_mode: Any) -> bool:
    """Gymnasium adds a wrapper for `human` or `rgb_array_list` if the env lacks that mode."""
    if not hasattr(registration, "additional_wrappers"):
        return False
    metadata = getattr(creator_of(registration.entry_point), "metadata", None)
    modes = metadata.get("render_modes", ()) if isinstance(metadata, dict) else ()
    can_be_added = render_mode == "human" or str(render_mode).endswith("_list")
    is_added = can_be_added and bool(modes) and render_mode not in modes
    return bool(registration.additional_wrappers) or is_added


def _with_kwargs(registration: Any, kwargs: dict[str, Any]) -> Any:
    """Copy an entry with new kwargs. `dataclasses.replace` fails on entries of gym before 0.24."""
    changed = copy.copy(registration)
    changed.kwargs = kwargs
    return changed


def _registries() -> list[Any]:
    # Legacy gym counts only if the user's code imported it.
    modules = (sys.modules.get(f"{library}.envs.registration") for library in ("gymnasium", "gym"))
    return [getattr(m.registry, "env_specs", m.registry) for m in modules if m is not None]


def _pettingzoo_registries() -> list[Any]:
    """Return the registries, if this version has any. A parallel env comes first."""
    module = sys.modules.get("pettingzoo")
    return [
        {name: _from_pettingzoo(spec) for name, spec in getattr(module, kind, {}).items()}
        for kind in ("parallel_registry", "aec_registry")
    ]


def _from_pettingzoo(spec: Any) -> _PettingZooEntry:
    limit = {} if spec.max_cycles is None else {"max_cycles": spec.max_cycles}
    return _PettingZooEntry(spec.id, spec.entry_point, {**limit, **spec.kwargs})


def _look_up(env_id: str, registries: list[Any]) -> Any:
    for registry in registries:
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
