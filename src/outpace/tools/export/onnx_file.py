"""Trace a policy, and write it as ONNX with a note on how to call it."""

from __future__ import annotations

import io
import json
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from outpace.evaluation.agent import Agent, load
from outpace.tools.report.outputs import write_output
from outpace.utils.files import refuse_to_overwrite
from outpace.utils.format import actions
from outpace_worker import names
from outpace_worker.errors import OutpaceError, UsageError, printable

if TYPE_CHECKING:
    from outpace.tools.export.signatures import Port, Signature

FORMATS = ("onnx", "unity")
NOTE_FORMAT = 1
_NOTE_MARKER = b"\n\x07outpace\x12"  # The note's key, as protobuf writes it.


@dataclass(frozen=True)
class Exported:
    path: Path
    note: dict[str, Any]  # The file holds it too, as its metadata `outpace`.

    def to_json(self) -> str:
        return json.dumps({"path": str(self.path)} | self.note, indent=2)

    def __str__(self) -> str:
        lines = [f"Wrote {self.path}, which takes {actions(self.note['sample'])}"]
        for side in ("inputs", "outputs"):
            for port in self.note[side]:
                shape = ", ".join(map(str, port["shape"]))
                meaning = port["meaning"] and f": {port['meaning']}"
                lines.append(f"  {side[:-1]:<7}{port['name']}, {port['dtype']} [{shape}]{meaning}")
        lines.append(f"Action repeat {self.note['action_repeat']}. {self.note['usage']}")
        return "\n".join(map(printable, lines))


def export(
    run: Agent | str | os.PathLike[str] | None = None,
    /,
    out: str | os.PathLike[str] = "",
    *,
    policy: Any = None,
    format: str = "onnx",
    checkpoint: str | int = "latest",
    sample: bool | None = None,
) -> Exported:
    """Write a loaded policy, or a run's, as an ONNX file. Print the result to see how to call it.

    After a run, `policy` names one of its policies.
    With `format="unity"` it has the names and constants that ML-Agents loads.
    """
    path = Path(names.full_path(out))
    if format not in FORMATS:
        raise UsageError(f"The format must be {' or '.join(FORMATS)}, not {format!r}.")
    if path.suffix.lower() != ".onnx":  # Unity needs it, and a typo cannot overwrite a run's files.
        raise UsageError(f"Give --out a file that ends in .onnx, not {path.name!r}.")
    refuse_to_overwrite(path, _NOTE_MARKER, "--out")
    try:
        import onnx
    except ImportError:
        raise UsageError("Exporting needs ONNX. Run: pip install onnx") from None
    # The first release documented `export(policy=RUN, out=...)`.
    source, name = (policy, None) if run is None else (run, policy)
    if isinstance(source, Agent) and checkpoint != "latest":
        raise UsageError("This policy is loaded already. Give checkpoint to outpace.load.")
    agent = (
        source if isinstance(source, Agent) else load(source, checkpoint=checkpoint, policy=name)
    )
    sample = agent._samples(sample)
    signature = _signature(agent, format, sample)
    note = {
        "format": NOTE_FORMAT,
        "inputs": [_port_as_json(port) for port in signature.inputs],
        "outputs": [_port_as_json(port) for port in signature.outputs],
        "action_repeat": agent._network.spec.action_repeat,
        "sample": sample,
        "usage": signature.usage,
    }
    model = onnx.load_from_string(_traced(signature, agent._network.encoder is not None))
    _declare(onnx, model, signature)
    onnx.helper.set_model_props(model, {"outpace": json.dumps(note)})
    write_output(path, model.SerializeToString(), "--out")
    return Exported(path, note)


def _signature(agent: Agent, format: str, sample: bool) -> Signature:
    from outpace.tools.export.graph import PolicyGraph
    from outpace.tools.export.signatures import OnnxSignature, UnitySignature

    graph = PolicyGraph(agent._network, agent._snapshot, sample)
    if format == "unity":
        return UnitySignature(graph)
    return OnnxSignature(graph, agent._has_met_masks, agent._reads_masks)


def _port_as_json(port: Port) -> dict[str, Any]:
    return port._asdict() | {"shape": ["batch", *port.shape]}


def _traced(signature: Signature, has_users_encoder: bool) -> bytes:
    import torch

    from outpace.nn.pytorch import torch_defaults

    inputs, outputs = (
        [port.name for port in side] for side in (signature.inputs, signature.outputs)
    )

    class Traced(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.graph = signature.graph

        def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
            return tuple(signature(dict(zip(inputs, tensors, strict=True))))

    # A batch of one, so that an encoder whose code fixes the batch still works for one env.
    examples = tuple(
        torch.ones(1, *p.shape, dtype=getattr(torch, p.dtype), device="cpu")
        for p in signature.inputs
    )
    written: Any = io.BytesIO()
    try:
        with torch_defaults(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The newer exporter cannot write Unity's opset.
            if has_users_encoder:  # It raises if other inputs take other branches.
                others = [tuple(x * k for x in examples) for k in (0, -1, 100)]
                torch.jit.trace(Traced().eval(), examples, check_inputs=others)
            torch.onnx.export(
                Traced().eval(), examples, written, input_names=inputs, output_names=outputs,
                dynamic_axes={name: {0: "batch"} for name in inputs + outputs},
                opset_version=signature.opset, dynamo=False,
            )  # fmt: skip
    except torch.jit.TracingCheckError:  # type: ignore[attr-defined]
        raise OutpaceError(
            "Your encoder branches on the values of its input, and an ONNX file would keep only "
            "one branch. Use torch.where in place of `if`, and do not call .item()."
        ) from None
    except RuntimeError as error:
        raise OutpaceError(
            f"PyTorch cannot write this policy in ONNX's opset {signature.opset}: "
            f"{str(error).splitlines()[0]} Replace that operation in your encoder."
        ) from None
    return bytes(written.getvalue())


def _declare(onnx: Any, model: Any, signature: Signature) -> None:
    """Declare what tracing cannot: unused inputs, shapes, and Unity's constants."""
    graph, helper = model.graph, onnx.helper
    for declared, side in ((graph.input, signature.inputs), (graph.output, signature.outputs)):
        del declared[:]
        for name, dtype, shape, _ in side:
            kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
            declared.append(helper.make_tensor_value_info(name, kind, ["batch", *shape]))
    for name, values in signature.constants.items():
        tensor = onnx.numpy_helper.from_array(np.array(values, np.float32), name)
        graph.initializer.append(tensor)
        graph.output.append(helper.make_tensor_value_info(name, tensor.data_type, tensor.dims))
    onnx.checker.check_model(model)
