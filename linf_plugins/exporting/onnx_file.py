"""A certifiable model as an ONNX file whose memory does not grow with the batch.

The network is exported for one input, and a `Scan` runs it over the batch.
"""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..utils.errors import UsageError
from ..version import __version__
from .plain_torch import traced

_NEURONS_AT_ONCE = 128
_OPSET = 18
_MAX_BYTES = 2_000_000_000
"""A protocol buffer holds 2 GiB."""


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """It reports on operators and deprecations that have nothing to do with the model."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


class _KeepingNaN(nn.Module):
    """A runtime's maximum may pass over NaN, which would give a damaged input ordinary logits."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: Tensor) -> Tensor:
        return self.module(x).masked_fill(x.isnan().float().sum() > 0, torch.nan)


def _for_one_input(model: nn.Module, shape: Sequence[int]) -> Any:
    plain = _KeepingNaN(traced(model, _NEURONS_AT_ONCE)).eval().cpu()
    if sum(tensor.nbytes for tensor in plain.state_dict().values()) > _MAX_BYTES:
        raise UsageError("the model's weights are larger than the 2 GB that an ONNX file holds")
    with _quiet_exporter():  # the optimiser might reorder arithmetic, and so change its rounding
        program: Any = torch.onnx.export(
            plain,
            (torch.zeros(1, *shape),),
            dynamo=True,
            optimize=False,
            opset_version=_OPSET,
            verbose=False,
            input_names=["one_input"],
            output_names=["its_logits"],
        )
    exported = program.model_proto
    graph = exported.graph
    for part in (exported, graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")  # stack traces, with this machine's paths
    return exported


def as_onnx(model: nn.Module, shape: Sequence[int]) -> Any:
    """Its input is `images`, of (batch, *shape), and its output `logits`."""
    from onnx import TensorProto, helper

    exported = _for_one_input(model, shape)
    one = exported.graph
    body = helper.make_graph(one.node, "network", one.input, one.output)
    logits_shape = [dimension.dim_value for dimension in one.output[0].type.tensor_type.shape.dim[1:]]
    nodes = [
        helper.make_node("Constant", [], ["second_axis"], value_ints=[1]),
        helper.make_node("Unsqueeze", ["images", "second_axis"], ["batches_of_one"]),
        helper.make_node("Scan", ["batches_of_one"], ["their_logits"], body=body, num_scan_inputs=1),
        helper.make_node("Squeeze", ["their_logits", "second_axis"], ["logits"]),
    ]
    inputs = [helper.make_tensor_value_info("images", TensorProto.FLOAT, ["batch", *shape])]
    outputs = [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", *logits_shape])]
    exported.graph.CopyFrom(helper.make_graph(nodes, "over_the_batch", inputs, outputs, one.initializer))
    exported.producer_name, exported.producer_version = "linf-plugins", __version__
    return exported


def logits_of(exported: Any, images: Tensor) -> Tensor:
    """As onnxruntime computes them."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(exported.SerializeToString(), options, ["CPUExecutionProvider"])
        return torch.from_numpy(session.run(None, {"images": images.numpy()})[0])
    except Exception as error:  # its exceptions share no other base
        raise UsageError(f"onnxruntime cannot run this model, so no file was written: {error}") from error
