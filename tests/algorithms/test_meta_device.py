"""The device code, on PyTorch's meta device. It has shapes but no values, and needs no GPU."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from device_cases import every_network
from outpace.algorithms.off_policy_torch import OffPolicyTorchBackend
from outpace.algorithms.on_policy_torch import OnPolicyTorchBackend
from outpace.planner import rules
from outpace.training import imitation

aten = torch.ops.aten


class LikeCuda(TorchDispatchMode):
    """Refuses to mix devices, and to copy between them within a gradient step, as a graph would."""

    is_in_a_step = False
    steps = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.overloadpacket is aten.to:  # Under `inference_mode`, it comes here whole.
            with self:
                return op.decompose(*args, **kwargs)
        tensors = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)]
        devices = {each.device.type for each in tensors if each.dim() or each.is_meta}
        if op is aten._to_copy.default:
            devices.add(kwargs.get("device", args[0].device).type)
        if len(devices) < 2:
            return op(*args, **kwargs)
        if op in (aten._to_copy.default, aten.copy_.default):
            assert not self.is_in_a_step, "a gradient step copies to or from the CPU"
        else:
            assert op is aten.gru.data, f"{op} mixes devices"  # Its batch sizes stay on the CPU.
        if op is aten._to_copy.default and args[0].is_meta:
            return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        return op(*args, **kwargs)

    def watching(self, gradient_step):
        def step(*args, **kwargs):
            self.is_in_a_step = "sequences" not in kwargs  # A GRU's step is never a graph.
            self.steps += 1
            try:
                return gradient_step(*args, **kwargs)
            finally:
                self.is_in_a_step = False

        return step


def test_the_stand_in_notices_a_mixed_device_and_a_wait():
    on_device = torch.ones(2, device="meta")
    with LikeCuda() as mode:
        with pytest.raises(AssertionError, match="mixes devices"):
            on_device[torch.tensor([0])]
        with pytest.raises(AssertionError, match="copies to or from"):
            mode.watching(on_device.cpu)()
        with pytest.raises(RuntimeError, match="meta"):
            on_device.sum().item()


@pytest.mark.integration
@every_network
def test_training_keeps_to_its_device_and_no_gradient_step_waits(env, settings, train, monkeypatch):
    mode = LikeCuda()
    monkeypatch.setattr(rules, "found_device", lambda _: "meta")
    monkeypatch.setattr(imitation, "_PRETRAINING_ROUND", 1)
    for backend in (OnPolicyTorchBackend, OffPolicyTorchBackend):
        monkeypatch.setattr(backend, "_gradient_step", mode.watching(backend._gradient_step))
    with mode:
        run = train(env, device="cuda", steps=300, overlap=False, check_copies=False, **settings)
    assert (run.plan["device"], run.plan["act_device"]) == ("meta", "meta")
    assert mode.steps > 1
