"""A stand-in for ML-Agents' `ModelRunner`, which runs an ONNX file for the agents of a scene."""

import numpy as np
import onnxruntime


class ModelRunner:
    """Keeps each agent's recurrent state under an id that outlives the episode."""

    def __init__(self, path):
        self._session = onnxruntime.InferenceSession(path)
        self._shapes = {port.name: port.shape[1:] for port in self._session.get_inputs()}
        self._memories = {}

    def decide(self, requests):
        """Run one batch of (agent id, inputs by name). The inputs are None at an episode's end.

        Unity runs the model on that row too, with zeros for its observations and its memory.
        It ignores that row's action, but keeps its `recurrent_out`.
        """
        rows = []
        for agent, inputs in requests:
            if inputs is None:
                self._memories.pop(agent, None)
            row = {name: np.zeros(shape) for name, shape in self._shapes.items()}
            if "action_masks" in row:
                row["action_masks"] += 1
            if agent in self._memories:
                row["recurrent_in"] = self._memories[agent]
            rows.append(row | (inputs or {}))
        feed = {name: np.float32([row[name] for row in rows]) for name in self._shapes}
        names = [port.name for port in self._session.get_outputs()]
        outputs = dict(zip(names, self._session.run(names, feed), strict=True))
        for (agent, _), memory in zip(requests, outputs.get("recurrent_out", ()), strict=False):
            self._memories[agent] = memory
        return outputs
