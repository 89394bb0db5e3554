"""Convert the tensors of a format 1 checkpoint, so that its policy acts and values as before."""

from __future__ import annotations

from typing import Any

import numpy as np

from outpace.config.stored import PLAIN_INPUTS
from outpace.utils.jit import Array

_SUPPORT = np.linspace(-12.6, 12.6, 64, dtype=np.float32)  # Of SAC's critics, in format 2.
_VARIANCE = (1.5 * (_SUPPORT[1] - _SUPPORT[0])) ** 2  # Wide enough that the mean is exact.


def upgrade(groups: dict[str, dict[str, Array]], model_config: dict[str, Any]) -> None:
    model_config |= {"cnn": "nature", **PLAIN_INPUTS}
    _upgrade_normalizer(groups["normalizer"])
    if model_config["algo"] == "sac":
        _upgrade_sac(groups["weights"], groups["optimizer"], len(model_config["hidden"]))


def _upgrade_normalizer(normalizer: dict[str, Array]) -> None:
    for name in [key.removesuffix(".mean") for key in normalizer if key.endswith(".mean")]:
        mean, variance = normalizer[f"{name}.mean"], normalizer[f"{name}.variance"]
        if name == "vector":  # Format 1 treated a spread this small as a constant.
            variance[np.sqrt(variance) <= 1e-11 * np.abs(mean) + 1e-12] = 0.0
        # With a deviation this large, every input is scaled by its standard deviation.
        normalizer[f"{name}.deviation"] = np.full_like(variance, np.sqrt(variance.max(initial=0)))
    normalizer["tail"] = np.zeros(1)


def _upgrade_sac(weights: dict[str, Array], optimizer: dict[str, Array], last_layer: int) -> None:
    """Each critic had a single output. It now outputs a narrow Gaussian around that value."""
    layers = f"critic.{last_layer}", f"learner.twin.{last_layer}"
    for layer in layers:
        _output_gaussian(weights, layer)
    if not optimizer:
        return
    for index in range(2):
        _output_gaussian(optimizer, f"target.{index}.{last_layer}")
    for moment in ("mean", "square"):
        for name in (f"{layer}.{part}" for layer in layers for part in ("weight", "bias")):
            optimizer[f"{moment}.{name}"] = np.zeros_like(weights[name])


def _output_gaussian(arrays: dict[str, Array], layer: str) -> None:
    """Apart from a constant, a Gaussian's logits are linear in its mean."""
    slopes = _SUPPORT / _VARIANCE
    arrays[f"{layer}.weight"] = slopes[:, None] * arrays[f"{layer}.weight"]
    arrays[f"{layer}.bias"] = slopes * (arrays[f"{layer}.bias"] - _SUPPORT / 2)
