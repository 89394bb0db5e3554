"""`unity:PATH` and `unity:editor`: a scene of Unity ML-Agents."""

from __future__ import annotations

import logging
from typing import Any, Mapping, Sequence

from outpace_worker.envs.async_agents import AgentSteps
from outpace_worker.errors import UsageError, suggest
from outpace_worker.simulators.adapter import (
    folder_arg,
    import_client,
    int_arg,
    list_arg,
    number_arg,
    random_seed,
    text_arg,
)
from outpace_worker.simulators.unity_agents import UnityAgents, set_actions, teams_of, without_team
from outpace_worker.simulators.unity_connection import connect, find_player
from outpace_worker.simulators.unity_statistics import UnityStatistics

EDITOR = "editor"
_INSTALL = (
    "ML-Agents' client needs Python 3.10.1 to 3.10.12. In an environment with that and without "
    "Animal-AI, run `pip install mlagents-envs==1.1.0`"
)
_EDITOR_PORT = 5004
# The defaults of mlagents-learn, except that its quality level is 5.
_ENGINE = {"width": 84, "height": 84, "quality_level": 0}
_ENGINE.update(target_frame_rate=-1, capture_frame_rate=60)
_SURVEY_TICKS, _MAX_SURVEY_TICKS = 32, 1000  # Agents and behaviours may appear late.
_MIN_SPARE_SLOTS = 8
# Parts of the names that Unity gives its sensors.
_CAMERA_NAMES, _GRID_NAMES = ("Camera", "RenderTexture"), ("GridSensor", "-OneHot")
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
        behavior: str | None = None,
        parameters: Mapping[str, Any] | None = None,
        time_scale: float = 20.0,
        graphics: bool | None = None,
        engine: Mapping[str, Any] | None = None,
        areas: int = 1,
        agents: int | None = None,
        args: Sequence[str] | str = (),
        port: int | None = None,
        timeout: float = 100.0,
        log_folder: str | None = None,
    ) -> None:
        client_class = import_client("mlagents_envs.environment", _INSTALL).UnityEnvironment
        is_editor = location == EDITOR
        port = port if port is None else int_arg("port", port, high=65535 - index)
        behavior = behavior if behavior is None else text_arg("behavior", behavior)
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
        self._start(options, behavior, agents)
        if self._cameras and graphics is None and not is_editor:
            self.close()
            self._graphics = True
            self._start(options, self.behavior, self.usual_agents)
        self.agent_slots = self.usual_agents + max(self.usual_agents, _MIN_SPARE_SLOTS)

    @property
    def resolved_env_args(self) -> dict[str, Any]:
        return {"behavior": self.behavior, "graphics": self._graphics, "agents": self.usual_agents}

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
        self._statistics.add(self._stats_channel.get_and_reset_stats())
        if not (steps and steps[0][1].ending):
            return steps
        info = self._statistics.take(sum(bool(step.ending) for _, step in steps)) or None
        return [(agent, step._replace(info=info) if step.ending else step) for agent, step in steps]

    def _start(self, options: dict[str, Any], behavior: str | None, agents: int | None) -> None:
        channels = self._open_side_channels()
        unity = connect(**options, side_channels=channels, no_graphics=not self._graphics)
        try:
            ticks = _SURVEY_TICKS if agents is None else 0
            behavior, counted, self._cameras = _survey_scene(unity, behavior, ticks)
            self.usual_agents = counted if agents is None else int_arg("agents", agents)
            super().__init__(unity, behavior)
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


def _survey_scene(unity: Any, requested: str | None, min_ticks: int) -> tuple[str, int, list[str]]:
    """Run the scene briefly. Return the behaviour to train, its agent count and its cameras."""
    present: set[tuple[str, int]] = set()  # Pairs of a team and an agent id.
    non_blank: set[tuple[str, int]] = set()  # Pairs of a behaviour and a sensor index.
    teams_by_tick = []
    unity.reset()
    for tick in range(_MAX_SURVEY_TICKS):
        for team in unity.behavior_specs:
            decisions, terminals = unity.get_steps(team)
            present -= {(team, agent) for agent in terminals.agent_id}
            present |= {(team, agent) for agent in decisions.agent_id}
            sensors = [i for i, batch in enumerate(decisions.obs) if _has_content(batch)]
            non_blank |= {(without_team(team), i) for i in sensors}
        teams_by_tick.append([team for team, _ in present])
        has_appeared = teams_of(unity, requested) if requested else unity.behavior_specs
        if tick >= min_ticks and has_appeared:
            break
        for team in unity.behavior_specs:
            set_actions(unity, team)
        unity.step()
    behavior = _choose_behavior(unity, requested)
    teams, name = teams_of(unity, behavior), without_team(behavior)
    cameras = [
        sensor.name or f"obs_{i}"
        for i, sensor in enumerate(unity.behavior_specs[teams[0]].observation_specs)
        if len(sensor.shape) == 3 and _is_camera(sensor.name, (name, i) in non_blank)
    ]
    agents = max(sum(team in teams for team in each_tick) for each_tick in teams_by_tick)
    return behavior, agents or 1, cameras


def _choose_behavior(unity: Any, requested: str | None) -> str:
    names = sorted({without_team(team) for team in unity.behavior_specs})
    if not names:
        raise UsageError("No agent asks for a decision. Give one a Decision Requester.")
    choices = f"Its behaviours are {', '.join(names)}. Pick one with --env-arg behavior=NAME."
    if requested and not teams_of(unity, requested):
        raise UsageError(f"The scene has no {requested!r}.{suggest(requested, names)} {choices}")
    if not requested and len(names) > 1:
        raise UsageError(f"The scene has agents of several kinds, and a run trains one. {choices}")
    return requested or names[0]


def _is_camera(name: str, has_content: bool) -> bool:
    """Go by the name first: a camera without graphics and an empty grid both give a flat colour."""
    if any(part in name for part in _CAMERA_NAMES):
        return True
    return not has_content and not any(part in name for part in _GRID_NAMES)


def _has_content(batch: Any) -> bool:
    """Return whether these images, with channels first or last, are not one flat colour."""
    if batch.ndim != 4:
        return False
    return all((batch != corner).any() for corner in (batch[:, :, :1, :1], batch[:, :1, :1]))
