"""Helpers for comparing the two back ends on each available device."""

import numpy as np
import pytest
import torch

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
any_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=needs_gpu)])


def assert_close(found, wanted, tolerance):
    assert found.keys() == wanted.keys()
    for name, expected in wanted.items():
        atol = tolerance * np.abs(expected).max() + 2e-30  # Compiled Adam stays above denormals.
        np.testing.assert_allclose(found[name], expected, rtol=0, atol=atol, err_msg=name)
