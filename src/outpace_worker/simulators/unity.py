"""`unity:PATH` and `unity:editor`: a scene of Unity ML-Agents."""

from __future__ import annotations

import logging
from typing import Any, Mapping, Sequence

from outpace_worker.envs.async_agents import AgentSteps
from outpace_worker.errors import UsageError
from outpace_worker.simulators.adapter import (
    folder_arg,
    import_client,
    int_arg,
    list_arg,
    number_arg,
    random_seed,
    text_arg,
)
from outpace_worker.simulators.unity_agents import UnityAgents, without_team
from outpace_worker.simulators.unity_connection import connect, find_player
from outpace_worker.simulators.unity_statistics import UnityStatistics
from outpace_worker.simulators.unity_survey import SURVEY_TICKS, survey_scene

EDITOR = "editor"
_INSTALL = (
    "ML-Agents' client needs Python 3.10.1 to 3.10.12. In an environment with that and without "
    "Animal-AI, run `pip install mlagents-envs==1.1.0`"
)
_EDITOR_PORT = 5004
# The defaults of mlagents-learn, except that its quality level is 5.
_ENGINE = {"width": 84, "height": 84, "quality_level": 0}
_ENGINE.update(target_frame_rate=-1, capture_frame_rate=60)
_MIN_SPARE_SLOTS = 8
_SAMPLERS = {
    "uniform": ("min_value", "max_value"),
    "gaussian": ("mean", "st_dev"),
    "multirangeuniform": ("intervals",),
}

log = logging.getLogger("outpace")


class Unity(UnityAgents):
    def __init__(
        self,
        location: str,
        index: int = 0,
        behavior: str | Sequence[str] | None = None,
        parameters: Mapping[str, Any] | None = None,
        time_scale: float = 20.0,
        graphics: bool | None = None,
        engine: Mapping[str, Any] | None = None,
        areas: int = 1,
        agents: int | Mapping[str, int] | None = None,
        groups: bool | None = None,
        args: Sequence[str] | str = (),
        port: int | None = None,
        timeout: float = 100.0,
        log_folder: str | None = None,
    ) -> None:
        client_class = import_client("mlagents_envs.environment", _INSTALL).UnityEnvironment
        is_editor = location == EDITOR
        port = port if port is None else int_arg("port", port, high=65535 - index)
        listed = behavior if isinstance(behavior, (list, tuple)) else [behavior]
        requested = [] if behavior is None else [text_arg("behavior", name) for name in listed]
        self._engine = _engine_settings(engine or {}, time_scale)
        self._initial_parameters = parameters or {}
        options = {
            "client_class": client_class,
            "port": _EDITOR_PORT if is_editor and port is None else port + index if port else 0,
            "timeout": number_arg("timeout", timeout),
            "file_name": None if is_editor else find_player(location),
            "worker_id": 0 if is_editor else index,  # This only names the log file.
            "seed": random_seed(),
            "num_areas": int_arg("areas", areas),
            "additional_args": list_arg("args", args),
            "log_folder": folder_arg("log_folder", log_folder),
        }
        if is_editor:
            log.warning("Press Play in the Unity Editor.")
        self._index, self._graphics = index, bool(graphics) or is_editor
        self._start(options, requested, agents, groups)
        if self._cameras and graphics is None and not is_editor:
            self.close()
            self._graphics = True
            self._start(options, self._behaviors, self._agents, self.has_teams)
        self._known_behaviors = set(self._behaviors)
        self._warns_of_others = not requested

    @property
    def resolved_env_args(self) -> dict[str, Any]:
        names, counts = self._behaviors, self._agents
        return {
            "behavior": names if len(names) > 1 else names[0],
            "graphics": self._graphics,
            "agents": counts if len(counts) > 1 else sum(counts.values()),
            **({"groups": True} if self.has_teams else {}),
        }

    def set_parameter(self, name: str, value: Any) -> None:
        """Set an environment parameter to a number, or to a sampler in a trainer file's form."""
        try:
            if not isinstance(value, Mapping):
                self._parameters.set_float_parameter(str(name), float(value))
                return
            sampler, arguments = value["sampler_type"], value["sampler_parameters"]
            if sampler == "constant":
                self.set_parameter(name, arguments["value"])
                return
            send = getattr(self._parameters, f"set_{sampler}_sampler_parameters")
            seed = random_seed()
            send(str(name), *(arguments[key] for key in _SAMPLERS[sampler]), seed)
        except Exception:
            raise UsageError(
                f"The environment parameter {name} is {value!r}. Give a number, or a sampler such "
                "as {sampler_type: uniform, sampler_parameters: {min_value: 0, max_value: 1}}."
            ) from None

    def prepare_for_training(self, instances: int) -> None:
        if self._cameras and not self._graphics and self._index == 0:
            log.warning(
                "The player runs with no graphics, as asked, so the policy sees nothing through "
                "%s. Leave out --env-arg graphics=false, and no_graphics in a trainer file.",
                ", ".join(self._cameras),
            )

    def reset(self) -> AgentSteps:
        self._statistics.add(self._stats_channel.get_and_reset_stats())
        self._statistics.clear()  # They belong to episodes that were never reported.
        return super().reset()

    def read_steps(self) -> AgentSteps:
        """Put the statistics since the last episode ended into the info of each that ends now."""
        steps = super().read_steps()
        if self._warns_of_others:
            self._warn_of_late_behaviors()
        self._statistics.add(self._stats_channel.get_and_reset_stats())
        if not (steps and steps[0][1].ending):
            return steps
        info = self._statistics.take(sum(bool(step.ending) for _, step in steps)) or None
        return [(agent, step._replace(info=info) if step.ending else step) for agent, step in steps]

    def _warn_of_late_behaviors(self) -> None:
        for name in set(map(without_team, self.unity.behavior_specs)) - self._known_behaviors:
            self._known_behaviors.add(name)
            log.warning(
                "The behaviour %s appeared late, so its agents get idle actions. To train it too, "
                "give --env-arg 'behavior=[%s]'.",
                name,
                ", ".join(sorted(self._known_behaviors)),
            )

    def _start(
        self, options: dict[str, Any], requested: list[str], agents: Any, groups: bool | None
    ) -> None:
        channels = self._open_side_channels()
        unity = connect(**options, side_channels=channels, no_graphics=not self._graphics)
        try:
            by_name = agents if isinstance(agents, Mapping) else {}
            ticks = 0 if requested and agents is not None else SURVEY_TICKS
            survey = survey_scene(unity, list(by_name) or requested, ticks)
            counts = {name: int_arg("agents", count) for name, count in by_name.items()}
            names = counts or survey.agents
            self._behaviors = requested or list(dict.fromkeys(map(without_team, names)))
            if not (by_name or agents is None):
                counts = dict.fromkeys(self._behaviors, int_arg("agents", agents))
            counts = counts or survey.agents
            self._cameras = survey.cameras
            self.has_teams = survey.has_groups if groups is None else bool(groups)
            # An agent may change its behaviour, so each has room for them all.
            super().__init__(unity, counts, max(sum(counts.values()), _MIN_SPARE_SLOTS))
        except BaseException:
            unity.close()
            raise

    def _open_side_channels(self) -> list[Any]:
        def channel(module: str, name: str) -> Any:
            return getattr(import_client(f"mlagents_envs.side_channel.{module}", _INSTALL), name)()

        engine = channel("engine_configuration_channel", "EngineConfigurationChannel")
        engine.set_configuration_parameters(**self._engine)
        self._parameters = channel("environment_parameters_channel", "EnvironmentParametersChannel")
        if not isinstance(self._initial_parameters, Mapping):
            raise UsageError("Give the env's parameters as a mapping: parameters='{mass: 2}'.")
        for name, value in self._initial_parameters.items():
            self.set_parameter(name, value)
        self._stats_channel = channel("stats_side_channel", "StatsSideChannel")
        self._statistics = UnityStatistics()
        return [engine, self._parameters, self._stats_channel]


def _engine_settings(engine: Mapping[str, Any], time_scale: float) -> dict[str, Any]:
    if not isinstance(engine, Mapping) or not all(
        key in _ENGINE and isinstance(value, int) for key, value in engine.items()
    ):
        raise UsageError(
            f"The env's engine is {engine!r}. Give whole numbers for any of {', '.join(_ENGINE)}."
        )
    return {**_ENGINE, **engine, "time_scale": number_arg("time_scale", time_scale)}
