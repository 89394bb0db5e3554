"""PyTorch's Adam, with its state under the checkpoint's names and at fixed addresses."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

from outpace.nn.compiled.adam import ADAM_BETAS, ADAM_EPSILON
from outpace.nn.cuda import to_numpy
from outpace.utils.jit import Array

_MOMENTS = {
    "mean.": "exp_avg",
    "square.": "exp_avg_sq",
}  # From the checkpoint's names to PyTorch's.


class Adam:
    def __init__(
        self,
        named: dict[str, nn.Parameter],
        device: torch.device,
        graphs: bool,
        is_actors: Callable[[str], bool],
    ) -> None:
        """`is_actors` tells by a weight's name whether it learns at the actor's rate."""
        self.trained = {name: p for name, p in named.items() if p.requires_grad and p.numel()}
        self._device = device
        groups = [
            {
                "params": [p for k, p in self.trained.items() if is_actors(k) == is_actor],
                "lr": torch.zeros((), dtype=torch.float32, device=device) if graphs else 0.0,
                "is_actor": is_actor,
            }
            for is_actor in (True, False)
        ]
        self._optimizer = torch.optim.Adam(
            [group for group in groups if group["params"]],
            betas=ADAM_BETAS,
            eps=ADAM_EPSILON,
            fused=device.type != "mps",
            capturable=graphs,
        )
        self.zero_grad, self.step = self._optimizer.zero_grad, self._optimizer.step
        self.written: list[Tensor] = []  # Every tensor that a step writes to.
        for parameter in self.trained.values():  # A CUDA graph needs the state to exist.
            # The fused step walks memory in order, so moments need their weight's layout.
            state = {key: torch.zeros_like(parameter) for key in _MOMENTS.values()}
            state["step"] = torch.zeros(
                (), dtype=torch.float32, device="cpu" if device.type == "mps" else device
            )
            self._optimizer.state[parameter] = state
            self.written += [parameter, *state.values()]

    def set_learning_rate(self, rate: float, actor_scale: float) -> None:
        for group in self._optimizer.param_groups:
            own = rate * actor_scale if group["is_actor"] else rate
            group["lr"] = group["lr"].fill_(own) if isinstance(group["lr"], Tensor) else own

    def state(self) -> dict[str, Array]:
        steps = torch.stack([state["step"] for state in self._optimizer.state.values()]).max()
        return to_numpy(self._moments() | {"steps": steps.long()[None]}, self._device)

    def restore(self, saved: dict[str, Array]) -> None:
        for name, moment in self._moments().items():
            if name in saved:
                moment.copy_(torch.from_numpy(saved[name]))
            else:
                moment.zero_()
        for name, parameter in self.trained.items():
            steps = int(saved["steps"][0]) if f"mean.{name}" in saved else 0
            self._optimizer.state[parameter]["step"].fill_(steps)

    def _moments(self) -> dict[str, Tensor]:
        return {
            prefix + name: self._optimizer.state[parameter][key]
            for name, parameter in self.trained.items()
            for prefix, key in _MOMENTS.items()
        }
