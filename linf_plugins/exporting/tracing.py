"""Trace any certifiable model into PyTorch's own operations, and from there into an ONNX graph.

A dense distance layer needs memory for inputs × outputs differences per image. The ONNX graph is therefore traced for
one image, and a `Scan` runs it over the batch, so that memory does not grow with the batch.
"""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor, fx, nn

from ..certification.propagation import certifiable_layers
from ..certification.rules import plain_copy
from ..layers.plain import PlainDistance
from ..loading import read_description
from ..models.normalized import normalizes_input, unwrap_model
from ..models.recognition import remember_weights
from ..utils.errors import UsageError
from ..utils.modules import preserve_modes

if TYPE_CHECKING:
    from onnx import ModelProto

OPSET = 18
ONNX_CHUNK_SIZE = 128
MAX_ONNX_BYTES = 2_000_000_000
"""A protocol buffer holds at most 2 GiB."""


def exportable_layers(model: nn.Module) -> list[nn.Module]:
    """Return the layers of a model in evaluation mode, or raise `UsageError` if it cannot be certified."""
    try:
        return certifiable_layers(model)
    except UsageError as error:
        raise UsageError(f"only a certifiable model can be exported; {error}") from error


def _trace(model: nn.Module, chunk_size: int) -> fx.GraphModule:
    model = unwrap_model(model)
    with preserve_modes(model):
        exportable_layers(model.eval())
        plain = plain_copy(model)
    for layer in plain.modules():
        if isinstance(layer, PlainDistance):
            layer.chunk_size = chunk_size
    try:
        return fx.symbolic_trace(plain).eval()
    except fx.proxy.TraceError as error:
        raise UsageError(f"a layer that a plugin has added cannot be traced by torch.fx: {error}") from error


def to_plain_torch(model: nn.Module) -> nn.Module:
    """Return an inference-only copy of a certifiable model that uses only PyTorch's own operations.

    The copy accepts any batch size. Saved with `torch.save` or `torch.export`, it loads without this package. It is far
    slower than our kernels. It keeps the model's description, in `pretrained_cfg`.

    Args:
        model: A model that `certify` accepts. It is not modified.

    Returns:
        A `torch.fx.GraphModule`. For plain, pruned and convolutional ℓ∞-dist nets, its logits equal the model's bit for
        bit.

    Examples:
        >>> model = timm.create_model("linf_dist_tiny", width=32).eval()
        >>> images = torch.rand(3, 1, 28, 28)
        >>> torch.equal(linf_plugins.to_plain_torch(model)(images), model(images))
        True
    """
    plain = _trace(model, PlainDistance.chunk_size)
    description = read_description(model)
    if normalizes_input(model):
        description = replace(description, mean=(0.0,), std=(1.0,))
    # `set_description` would add hooks, which could not be unpickled without this package.
    vars(plain)["pretrained_cfg"] = description.as_pretrained_cfg()
    remember_weights(plain, description)
    return plain


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """Silence the exporter's messages about operators and deprecations, which do not concern the model."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


class _PropagateNaN(nn.Module):
    """Return NaN for an input that contains NaN. A runtime's maximum may ignore it, and give ordinary logits."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: Tensor) -> Tensor:
        return self.module(x).masked_fill(x.isnan().float().sum() > 0, torch.nan)


def _export_for_one_input(model: nn.Module, shape: Sequence[int]) -> "ModelProto":
    plain = _PropagateNaN(_trace(model, ONNX_CHUNK_SIZE)).eval().cpu()
    if sum(tensor.nbytes for tensor in plain.state_dict().values()) > MAX_ONNX_BYTES:
        raise UsageError("the model's weights are larger than the 2 GB that an ONNX file holds")
    with _quiet_exporter():
        program = torch.onnx.export(
            plain,
            (torch.zeros(1, *shape),),
            dynamo=True,
            optimize=False,  # The optimiser might reorder arithmetic, which would change its rounding.
            opset_version=OPSET,
            verbose=False,
            input_names=["one_input"],
            output_names=["its_logits"],
        )
    assert program is not None
    exported = program.model_proto
    graph = exported.graph
    # The metadata holds stack traces, with paths on this machine.
    for part in (exported, graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")  # type: ignore[attr-defined]
    return exported


def trace_to_onnx(model: nn.Module, shape: Sequence[int]) -> "ModelProto":
    """Return an ONNX model with the input `images`, of shape (batch, *shape), and the output `logits`."""
    from onnx import TensorProto, helper

    exported = _export_for_one_input(model, shape)
    single = exported.graph
    body = helper.make_graph(single.node, "network", single.input, single.output)
    logits_shape = [dimension.dim_value for dimension in single.output[0].type.tensor_type.shape.dim[1:]]
    nodes = [
        helper.make_node("Constant", [], ["batch.zero"], value_ints=[0]),
        helper.make_node("Constant", [], ["batch.one"], value_ints=[1]),
        # onnxruntime cannot scan an empty batch, so that is padded to one input, whose logits are cut off again.
        helper.make_node("Shape", ["images"], ["batch.size"], end=1),
        helper.make_node("Equal", ["batch.size", "batch.zero"], ["batch.is_empty"]),
        helper.make_node("Where", ["batch.is_empty", "batch.one", "batch.zero"], ["batch.missing"]),
        helper.make_node("Concat", ["batch.zero", "batch.missing"], ["batch.pads"], axis=0),
        helper.make_node("Pad", ["images", "batch.pads", "", "batch.zero"], ["batch.padded"]),
        helper.make_node("Unsqueeze", ["batch.padded", "batch.one"], ["batch.inputs"]),
        helper.make_node("Scan", ["batch.inputs"], ["batch.outputs"], body=body, num_scan_inputs=1),
        helper.make_node("Squeeze", ["batch.outputs", "batch.one"], ["batch.logits"]),
        helper.make_node("Slice", ["batch.logits", "batch.zero", "batch.size", "batch.zero"], ["logits"]),
    ]
    inputs = [helper.make_tensor_value_info("images", TensorProto.FLOAT, ["batch", *shape])]
    outputs = [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", *logits_shape])]
    exported.graph.CopyFrom(helper.make_graph(nodes, "batched_network", inputs, outputs, single.initializer))
    return exported
