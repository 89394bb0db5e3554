"""Write the episodes of an ML-Agents `.demo` as records: `python THIS FILE FOLDER MAX_STEPS`.

It runs under the interpreter that has ML-Agents' client, so it imports nothing from Outpace.

The file is protobuf messages, each after its length: metadata, the behaviour's parameters at byte
33, and then one for each decision or ending. A decision is recorded before it is made. So its
action and its reward are in the next message, and an episode's last action is in none.
Only the sample files of 2019, which a script converted, have each action beside its observation.
"""

from __future__ import annotations

import struct
import sys
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

_PARAMETERS_AT = 33
_PNG_SIZE_AT = 16


def _messages(file: BinaryIO) -> Iterator[bytes]:
    """Until the file ends, which may be in the middle of one."""
    length = shift = 0
    while byte := file.read(1):
        length, shift = length | (byte[0] & 0x7F) << shift, shift + 7
        if byte[0] < 0x80:
            if len(message := file.read(length)) < length:
                return
            yield message
            length = shift = 0


def _episodes(file: BinaryIO, max_steps: int) -> Iterator[tuple[Any, list[Any]]]:
    from google.protobuf.message import DecodeError
    from mlagents_envs.communicator_objects import agent_info_action_pair_pb2 as pair_pb2
    from mlagents_envs.communicator_objects import brain_parameters_pb2, demonstration_meta_pb2

    metadata = demonstration_meta_pb2.DemonstrationMetaProto.FromString(next(_messages(file)))
    file.seek(_PARAMETERS_AT)
    messages, pairs = _messages(file), []
    parameters = brain_parameters_pb2.BrainParametersProto.FromString(next(messages))
    # The count is zero if Unity did not close the file. If it did, other bytes follow the last.
    for _, message in zip(range(min(metadata.number_steps or max_steps, max_steps)), messages):  # noqa: B905
        try:
            pairs.append(pair_pb2.AgentInfoActionPairProto.FromString(message))
        except DecodeError:
            break
        if pairs[-1].agent_info.done:
            yield parameters, pairs
            pairs = []
    yield parameters, pairs if pairs and _action(pairs[-1].action_info) else pairs[:-1]


def _as_record(parameters: Any, pairs: list[Any], is_converted: bool) -> dict[str, Any]:
    from mlagents_envs.rpc_utils import behavior_spec_from_proto, steps_from_proto

    infos = [pair.agent_info for pair in pairs]
    for sensor in (sensor for info in infos for sensor in info.observations):
        _put_channels_first(sensor)
    spec, last = behavior_spec_from_proto(parameters, infos[0]), infos[-1]
    decisions, ending = steps_from_proto(infos, spec)
    arrays = {
        "reward": np.array([info.reward + info.group_reward for info in infos[1:]]),
        "terminated": np.array([i.done and not i.max_step_reached for i in infos[1:]]),
        "is_last_action_lost": np.array(last.done and not is_converted),
    }
    for index, sensor in enumerate(last.observations):
        values = np.concatenate([decisions.obs[index], ending.obs[index]])
        values = (values * 255.5).astype(np.uint8) if sensor.compression_type else values
        arrays |= {f"observation/obs_{index}": values[:-1]}
        arrays |= {f"final_observation/obs_{index}": values[-1]}
    if decisions.action_mask:
        arrays["action_mask"] = ~np.concatenate(decisions.action_mask, axis=1)[: len(infos) - 1]
    # An ending holds no new action, so the one before stands in for it.
    sources = pairs[:-1] if is_converted else [*pairs[1:-1], pairs[-2 if last.done else -1]]
    actions = np.array([_action(pair.action_info) for pair in sources])
    size, branches = spec.action_spec
    if size and branches:
        parts = {"action/continuous": actions[:, :size], "action/discrete": actions[:, size:]}
        return arrays | parts
    return arrays | {"action": actions}


def _action(message: Any) -> list[float]:
    both = [*message.continuous_actions, *message.discrete_actions]
    return both or list(message.vector_actions_deprecated)


def _put_channels_first(sensor: Any) -> None:
    """Before version 3 of Unity's package, a PNG's shape had its channels last."""
    if sensor.compression_type:
        width, height = struct.unpack_from(">II", sensor.compressed_data, _PNG_SIZE_AT)
        if tuple(sensor.shape[:2]) == (height, width) != tuple(sensor.shape[1:]):
            sensor.shape[:] = sensor.shape[2], height, width


def main(path: str, folder: str, max_steps: str) -> None:
    with open(path, "rb") as file:
        for index, (parameters, pairs) in enumerate(_episodes(file, int(max_steps))):
            if not index:  # The recorder has no action yet when it writes its first message.
                is_old = not parameters.HasField("action_spec")
                is_converted = is_old and any(_action(pairs[0].action_info) if pairs else ())
            if len(pairs) > 1:
                np.savez(f"{folder}/{index:09d}.npz", **_as_record(parameters, pairs, is_converted))


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except ImportError as error:
        sys.exit(
            f"that takes ML-Agents' client ({error}). Give --python an interpreter that has "
            "mlagents-envs."
        )
    except Exception as error:
        sys.exit(f"it is damaged, or no demonstration ({error!r}). Record it again.")
