"""What the user is told about a GPU that cannot be used. No GPU is needed."""

import pytest
import torch

from outpace import UsageError
from outpace.planner import gpu


@pytest.fixture(autouse=True)
def _with_a_card(monkeypatch):
    monkeypatch.setattr(gpu, "_has_an_nvidia_card", lambda: True)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    gpu.found_device.cache_clear()
    yield
    gpu.found_device.cache_clear()


@pytest.mark.parametrize("is_built", [False, True])
def test_a_card_that_is_idle_for_want_of_the_cuda_build_is_named_once(
    is_built, monkeypatch, caplog
):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: is_built)
    assert [gpu.found_device("auto") for _ in range(2)] == ["cpu", "cpu"]
    assert caplog.text.count("NVIDIA card stays idle") == (not is_built)


def test_a_full_gpu_is_left_out_or_is_a_clear_error_if_it_was_named(monkeypatch, caplog):
    def fail(*_, **__):
        raise RuntimeError("CUDA error: out of memory\nFor debugging, consider")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", fail)
    assert gpu.found_device("auto") == "cpu"
    assert "cuda:0 cannot be used: CUDA error: out of memory. The CPU" in caplog.text
    with pytest.raises(UsageError, match=r"out of memory\. Free it, or use --device cpu"):
        gpu.found_device("cuda")
