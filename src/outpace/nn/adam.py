"""PyTorch's Adam, with its state under the checkpoint's names and at fixed addresses.

It calls the function, since `torch.optim.Adam.step` opens a CUDA context even for CPU weights.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from outpace.nn.compiled.adam import ADAM_BETAS, ADAM_EPSILON
from outpace.nn.cuda import to_numpy
from outpace.utils.jit import Array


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
        self._device, self._graphs, self._is_fused = device, graphs, device.type != "mps"
        self._groups = [[k for k in self.trained if is_actors(k) == own] for own in (True, False)]
        self._rates: list[Tensor | float] = [
            torch.zeros((), dtype=torch.float32, device=device) if graphs else 0.0 for _ in range(2)
        ]
        # The fused step walks memory in order, so moments need their weight's layout.
        self._moments = {
            f"{moment}.{name}": torch.zeros_like(parameter)
            for name, parameter in self.trained.items()
            for moment in ("mean", "square")
        }
        self._steps = {
            name: torch.zeros((), dtype=torch.float32, device=device if self._is_fused else "cpu")
            for name in self.trained
        }
        # Every tensor that a step writes to.
        self.written = [*self.trained.values(), *self._moments.values(), *self._steps.values()]

    def set_learning_rate(self, rate: float, actor_scale: float) -> None:
        pairs = zip(self._rates, (rate * actor_scale, rate), strict=True)
        self._rates = [old.fill_(new) if isinstance(old, Tensor) else new for old, new in pairs]

    def zero_grad(self) -> None:
        for parameter in self.trained.values():
            parameter.grad = None

    @torch.no_grad()
    def step(self) -> None:
        for group, rate in zip(self._groups, self._rates, strict=True):
            gradients = {k: g for k in group if (g := self.trained[k].grad) is not None}
            adam(
                [self.trained[name] for name in gradients],
                list(gradients.values()),
                [self._moments[f"mean.{name}"] for name in gradients],
                [self._moments[f"square.{name}"] for name in gradients],
                [],
                [self._steps[name] for name in gradients],
                fused=self._is_fused, capturable=self._graphs, amsgrad=False, beta1=ADAM_BETAS[0],
                beta2=ADAM_BETAS[1], lr=rate, weight_decay=0.0, eps=ADAM_EPSILON, maximize=False,
            )  # fmt: skip

    def state(self) -> dict[str, Array]:
        steps = torch.stack(list(self._steps.values())).max()
        return to_numpy(self._moments | {"steps": steps.long()[None]}, self._device)

    def restore(self, saved: dict[str, Array]) -> None:
        for name, moment in self._moments.items():
            if name in saved:
                moment.copy_(torch.from_numpy(saved[name]))
            else:
                moment.zero_()
        for name, steps in self._steps.items():
            steps.fill_(int(saved["steps"][0]) if f"mean.{name}" in saved else 0)
