"""`unity:PATH` and `unity:editor`: a scene of Unity ML-Agents."""

from __future__ import annotations

import logging
from typing import Any, Mapping, Sequence

from outpace_worker.envs.async_agents import Reports
from outpace_worker.errors import UsageError, suggest
from outpace_worker.simulators.adapter import client, drawn_seed, folder, number, text, whole, words
from outpace_worker.simulators.unity_agents import UnityAgents, set_actions, teams_of, without_team
from outpace_worker.simulators.unity_connection import connect, player_at
from outpace_worker.simulators.unity_statistics import Statistics

EDITOR = "editor"
_INSTALL = (
    "ML-Agents' client needs Python 3.10.1 to 3.10.12. In an environment with that and without "
    "Animal-AI, run `pip install mlagents-envs==1.1.0`"
)
_EDITOR_PORT = 5004
# What mlagents-learn sets, but for its quality level of 5.
_ENGINE = {"width": 84, "height": 84, "quality_level": 0}
_ENGINE.update(target_frame_rate=-1, capture_frame_rate=60)
_LOOKING_TICKS, _MOST_LOOKING_TICKS = 32, 1000  # Agents and behaviours may come late.
_LEAST_SPARE_SEATS = 8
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
        place: str,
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
        kind = client("mlagents_envs.environment", _INSTALL).UnityEnvironment
        is_editor = place == EDITOR
        port = port if port is None else whole("port", port, most=65535 - index)
        behavior = behavior if behavior is None else text("behavior", behavior)
        self._engine = _engine_settings(engine or {}, time_scale)
        self._given_parameters = parameters or {}
        options = {
            "kind": kind,
            "port": _EDITOR_PORT if is_editor and port is None else port + index if port else 0,
            "timeout": number("timeout", timeout),
            "file_name": None if is_editor else player_at(place),
            "worker_id": 0 if is_editor else index,  # It only names the log.
            "seed": drawn_seed(),
            "num_areas": whole("areas", areas),
            "additional_args": words("args", args),
            "log_folder": folder("log_folder", log_folder),
        }
        if is_editor:
            log.warning("Press Play in the Unity Editor.")
        self._index, self._graphics = index, bool(graphics) or is_editor
        self._start(options, behavior, agents)
        if self._cameras and graphics is None and not is_editor:
            self.close()
            self._graphics = True
            self._start(options, self.behavior, self.usual_agents)
        self.seats = self.usual_agents + max(self.usual_agents, _LEAST_SPARE_SEATS)

    @property
    def resolved_env_args(self) -> dict[str, Any]:
        return {"behavior": self.behavior, "graphics": self._graphics, "agents": self.usual_agents}

    def set_parameter(self, name: str, value: Any) -> None:
        """A number, or a sampler as a trainer file has it. A callback can call this."""
        try:
            if not isinstance(value, Mapping):
                self._parameters.set_float_parameter(str(name), float(value))
                return
            kind, given = value["sampler_type"], value["sampler_parameters"]
            if kind == "constant":
                self.set_parameter(name, given["value"])
                return
            send = getattr(self._parameters, f"set_{kind}_sampler_parameters")
            seed = drawn_seed()
            send(str(name), *(given[key] for key in _SAMPLERS[kind]), seed)
        except Exception:
            raise UsageError(
                f"The environment parameter {name} is {value!r}. Give a number, or a sampler such "
                "as {sampler_type: uniform, sampler_parameters: {min_value: 0, max_value: 1}}."
            ) from None

    def take_share(self, instances: int) -> None:
        if self._cameras and not self._graphics and self._index == 0:
            log.warning(
                "The player runs with no graphics, as asked, so the policy sees nothing through "
                "%s. Leave out --env-arg graphics=false, and no_graphics in a trainer file.",
                ", ".join(self._cameras),
            )

    def reset(self) -> Reports:
        self._statistics.add(self._stats_channel.get_and_reset_stats())
        self._statistics.clear()  # They are of episodes that were never reported.
        return super().reset()

    def reports(self) -> Reports:
        """An ending's info has the statistics since the ending before."""
        reports = super().reports()
        self._statistics.add(self._stats_channel.get_and_reset_stats())
        if not (reports and reports[0][1].ending):
            return reports
        info = self._statistics.take(sum(bool(turn.ending) for _, turn in reports)) or None
        return [(a, turn._replace(info=info) if turn.ending else turn) for a, turn in reports]

    def _start(self, options: dict[str, Any], behavior: str | None, agents: int | None) -> None:
        channels = self._open_side_channels()
        unity = connect(**options, side_channels=channels, no_graphics=not self._graphics)
        try:
            ticks = _LOOKING_TICKS * (agents is None)
            behavior, counted, self._cameras = _look_around(unity, behavior, ticks)
            self.usual_agents = counted if agents is None else whole("agents", agents)
            super().__init__(unity, behavior)
        except BaseException:
            unity.close()
            raise

    def _open_side_channels(self) -> list[Any]:
        def channel(module: str, name: str) -> Any:
            return getattr(client(f"mlagents_envs.side_channel.{module}", _INSTALL), name)()

        engine = channel("engine_configuration_channel", "EngineConfigurationChannel")
        engine.set_configuration_parameters(**self._engine)
        self._parameters = channel("environment_parameters_channel", "EnvironmentParametersChannel")
        if not isinstance(self._given_parameters, Mapping):
            raise UsageError("Give the env's parameters as a mapping: parameters='{mass: 2}'.")
        for name, value in self._given_parameters.items():
            self.set_parameter(name, value)
        self._stats_channel = channel("stats_side_channel", "StatsSideChannel")
        self._statistics = Statistics()
        return [engine, self._parameters, self._stats_channel]


def _engine_settings(given: Mapping[str, Any], time_scale: float) -> dict[str, Any]:
    if not isinstance(given, Mapping) or not all(
        key in _ENGINE and isinstance(value, int) for key, value in given.items()
    ):
        raise UsageError(
            f"The env's engine is {given!r}. Give whole numbers for any of {', '.join(_ENGINE)}."
        )
    return {**_ENGINE, **given, "time_scale": number("time_scale", time_scale)}


def _look_around(unity: Any, wanted: str | None, least_ticks: int) -> tuple[str, int, list[str]]:
    """The behaviour to train, the most of its agents at once, and its cameras."""
    living: set[tuple[str, int]] = set()
    drawn: set[tuple[str, int]] = set()  # By behaviour and sensor.
    crowds = []
    unity.reset()
    for tick in range(_MOST_LOOKING_TICKS):
        for team in unity.behavior_specs:
            asking, ended = unity.get_steps(team)
            living -= {(team, agent) for agent in ended.agent_id}
            living |= {(team, agent) for agent in asking.agent_id}
            drawn |= {(without_team(team), at) for at, x in enumerate(asking.obs) if _is_drawn(x)}
        crowds.append([team for team, _ in living])
        if tick >= least_ticks and (teams_of(unity, wanted) if wanted else unity.behavior_specs):
            break
        for team in unity.behavior_specs:
            set_actions(unity, team)
        unity.step()
    names = sorted({without_team(team) for team in unity.behavior_specs})
    behavior = wanted or "".join(names[:1])
    teams = teams_of(unity, behavior)
    choices = f"Its behaviours are {', '.join(names)}. Pick one with --env-arg behavior=NAME."
    if not names:
        raise UsageError("No agent asks for a decision. Give one a Decision Requester.")
    if not teams:
        raise UsageError(f"The scene has no {behavior!r}.{suggest(behavior, names)} {choices}")
    if not wanted and len(names) > 1:
        raise UsageError(f"The scene has agents of several kinds, and a run trains one. {choices}")
    cameras = [
        sensor.name or f"obs_{at}"
        for at, sensor in enumerate(unity.behavior_specs[teams[0]].observation_specs)
        if len(sensor.shape) == 3 and _is_camera(sensor.name, (without_team(behavior), at) in drawn)
    ]
    return behavior, max(sum(team in teams for team in crowd) for crowd in crowds) or 1, cameras


def _is_camera(name: str, is_drawn: bool) -> bool:
    """With no graphics a camera gives a flat colour. So does an empty grid, so names come first."""
    if any(part in name for part in _CAMERA_NAMES):
        return True
    return not is_drawn and not any(part in name for part in _GRID_NAMES)


def _is_drawn(batch: Any) -> bool:
    """Whether these are images of more than a flat colour, with channels first or last."""
    if batch.ndim != 4:
        return False
    return all((batch != corner).any() for corner in (batch[:, :, :1, :1], batch[:, :1, :1]))
