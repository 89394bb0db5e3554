"""Write a `.demo` in the order in which Unity's recorder does: `python THIS FILE closed|cut`.

It has two episodes of three steps. The first terminates, and the second runs out of time.
"""

import io
import sys

from google.protobuf.internal.encoder import _VarintBytes
from mlagents_envs.communicator_objects.agent_info_action_pair_pb2 import AgentInfoActionPairProto
from mlagents_envs.communicator_objects.brain_parameters_pb2 import BrainParametersProto
from mlagents_envs.communicator_objects.demonstration_meta_pb2 import DemonstrationMetaProto
from PIL import Image


def delimited(message):
    data = message.SerializeToString()
    return _VarintBytes(len(data)) + data


def pair(episode, step):
    png = io.BytesIO()
    Image.new("RGB", (24, 20), (10 * step, 0, 0)).save(png, "png")
    camera = {"shape": [3, 20, 24], "compression_type": 1, "compressed_data": png.getvalue()}
    state = {"shape": [2], "float_data": {"data": [episode, step]}}
    info = {"observations": [camera, state], "reward": step, "done": step == 3}
    info["max_step_reached"] = step == 3 and episode == 1
    info["action_mask"] = [choice == (step + 2) % 3 for choice in range(3)]
    stored = max(0, min(step, 2) - 1)  # An ending repeats the action of the message before it.
    action = {"continuous_actions": [stored / 4], "discrete_actions": [stored]}
    return AgentInfoActionPairProto(agent_info=info, action_info=action)


path, ending = sys.argv[1:]
metadata = DemonstrationMetaProto(api_version=1, number_steps=8 * (ending == "closed"))
actions = {"num_continuous_actions": 1, "num_discrete_actions": 1, "discrete_branch_sizes": [3]}
data = delimited(metadata).ljust(33, b"\0") + delimited(BrainParametersProto(action_spec=actions))
data += b"".join(delimited(pair(episode, step)) for episode in range(2) for step in range(4))
with open(path, "wb") as file:
    file.write(data + metadata.SerializeToString() if ending == "closed" else data[:-9])
