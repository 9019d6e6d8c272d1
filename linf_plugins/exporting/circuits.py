"""Build ONNX graphs of fully connected nets node by node, from the few operators that each consumer supports.

Every value is a flat vector for each input. `Builder.layer` reduces each layer to a few primitives, and three builders
implement those: for runtimes, for α,β-CROWN and for Marabou.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..layers import (
    Concat,
    Dense,
    Distance,
    DistanceHead,
    Ensemble,
    MeanShift,
    Normalize,
    Pool,
    SparseDistance,
    SparseDistanceHead,
)
from ..layers.branches import members_of
from ..layers.plain import MIN_GROUP_FILL, TermGroup, group_terms
from ..models.containers import layers_of
from ..models.ensemble import EnsembleNet
from ..ops.sparse import Terms
from ..utils.errors import UsageError

if TYPE_CHECKING:
    from onnx import ModelProto, NodeProto, TensorProto

OPSET = 13
"""Verifiers lag behind the ONNX standard, and nothing newer is needed."""
MAX_DENSE_WEIGHTS = 500_000
MAX_GEMM_ENTRIES = 1 << 25

_SPARSE = (SparseDistance, SparseDistanceHead)
_DENSE = (Distance, DistanceHead)
_OTHERS = (Concat, Dense, Ensemble, EnsembleNet, MeanShift, Normalize, Pool, nn.Flatten, nn.ReLU, nn.Tanh)


class Value(NamedTuple):
    """A tensor in the graph."""

    name: str
    shape: tuple[int, ...]
    """The shape of one input's value in the model. In the graph it is flattened."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def _all_layers(model: nn.Module) -> list[nn.Module]:
    layers = layers_of(model)
    return layers + [inner for layer in layers for member in members_of(layer) for inner in _all_layers(member)]


def is_circuit(model: nn.Module) -> bool:
    """Return True if the model is pruned, and `RuntimeBuilder` supports all its layers."""
    kinds = {type(layer) for layer in _all_layers(model)}
    return bool(kinds & set(_SPARSE)) and kinds <= {*_SPARSE, *_OTHERS}


class Builder:
    """Build a graph for a batch of one, which α,β-CROWN reads. Values have the shape (1, features)."""

    batch_size: int | str = 1
    feature_axis = 1
    min_group_fill = MIN_GROUP_FILL

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def build(self, model: nn.Module, shape: Sequence[int]) -> "ModelProto":
        """Return an ONNX model with the input `images` and the output `logits`."""
        from onnx import TensorProto, helper

        self._check(model)
        logits = self.chain(model, Value(self.read_input("images"), tuple(shape)))
        self.write_output(logits)
        self.nodes[-1].output[0] = "logits"
        inputs = [helper.make_tensor_value_info("images", TensorProto.FLOAT, [self.batch_size, *shape])]
        outputs = [helper.make_tensor_value_info("logits", TensorProto.FLOAT, [self.batch_size, logits.size])]
        graph = helper.make_graph(self.nodes, "network", inputs, outputs, self.constants)
        return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", OPSET)])

    def _check(self, model: nn.Module) -> None:
        layers = _all_layers(model)
        for layer in layers:
            if type(layer) not in (*_SPARSE, *_DENSE, *_OTHERS) or getattr(layer, "keep", 1) < 1:
                name = "SortNet layer" if type(layer) in _DENSE else type(layer).__name__
                raise UsageError(f"a graph for verifiers cannot contain a {name}; export the model with --onnx alone")
        weights = sum(layer.weight.numel() for layer in layers if isinstance(layer, Distance))
        if weights > MAX_DENSE_WEIGHTS:
            raise UsageError(f"{weights:,} distance weights are too many for a verifier; run linf prune first")

    # Primitives.

    def node(self, operator: str, *inputs: str | Tensor, **attributes: int | list[int]) -> str:
        """Add a node, and return the name of its output. Tensors among the inputs become constants."""
        from onnx import helper, numpy_helper

        names = []
        for operand in inputs:
            if isinstance(operand, Tensor):
                self.constants.append(numpy_helper.from_array(operand.numpy(force=True), f"c{len(self.constants)}"))
            names.append(operand if isinstance(operand, str) else self.constants[-1].name)
        output = f"v{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [output], **attributes))  # type: ignore[arg-type]
        return output

    def read_input(self, name: str) -> str:
        return self.node("Flatten", name, axis=1)

    def write_output(self, logits: Value) -> None:
        """Make the last node produce the logits, with the shape (batch, classes)."""
        if self.nodes[-1].output[0] != logits.name:
            self.node("Identity", logits.name)

    def activate(self, operator: str, x: Value) -> Value:
        """Return the `Relu` or `Tanh` of a value."""
        return x._replace(name=self.node(operator, x.name))

    def per_feature(self, values: Tensor) -> Tensor:
        """Return a constant in the shape that broadcasts over a value."""
        return values.reshape(1, -1)

    def select(
        self, x: Value, indices: Tensor | None = None, scale: Tensor | None = None, offset: Tensor | None = None
    ) -> Value:
        """Return `x[indices] * scale + offset`."""
        if indices is not None:
            x = Value(self.node("Gather", x.name, indices.flatten(), axis=self.feature_axis), tuple(indices.shape))
        for operator, operand in (("Mul", scale), ("Add", offset)):
            if operand is not None:
                x = x._replace(name=self.node(operator, x.name, self.per_feature(operand.expand(x.shape))))
        return x

    def concat(self, values: Sequence[Value]) -> Value:
        shape = (sum(value.shape[0] for value in values), *values[0].shape[1:])
        if len(values) == 1:
            return values[0]
        return Value(self.node("Concat", *(value.name for value in values), axis=self.feature_axis), shape)

    def pairwise(self, operator: str, first: Value, second: Value) -> Value:
        """Return the `Add`, `Max` or `Min` of two values."""
        return first._replace(name=self.node(operator, first.name, second.name))

    def group_maxima(self, x: Value, groups: Sequence[TermGroup]) -> list[Value]:
        """Return the largest term of each neuron in each group."""
        signed = self.concat([x, self.select(x, scale=-torch.ones(()))])
        return [self.largest_term(signed, group) for group in groups]

    def largest_term(self, signed: Value, group: TermGroup) -> Value:
        terms = self.select(signed, group.indices, offset=group.offsets)
        table = self.node("Reshape", terms.name, torch.tensor([-1, *terms.shape]))
        return Value(self.node("ReduceMax", table, axes=[2], keepdims=0), terms.shape[:1])

    def linear(self, x: Value, weight: Tensor, bias: Tensor) -> Value:
        return Value(self.node("Gemm", x.name, weight.float(), bias.float(), transB=1), (len(weight),))

    # Layers. Each performs the same rounded operations as the model, in the same order.

    def chain(self, model: nn.Module, x: Value) -> Value:
        for layer in layers_of(model):
            x = self.layer(layer, x)
        return x

    def layer(self, layer: nn.Module, x: Value) -> Value:
        if len(x.shape) > 1 and isinstance(layer, Dense | Distance):
            raise UsageError(f"flatten the input of the {type(layer).__name__} layer to export the model this way")
        match layer:
            case nn.Flatten():
                return x._replace(shape=tuple(layer(torch.empty(1, *x.shape)).shape[1:]))
            case nn.ReLU() | nn.Tanh():
                return self.activate("Relu" if isinstance(layer, nn.ReLU) else "Tanh", x)
            case Normalize():
                return self.select(self.select(x, offset=-layer.mean), scale=layer.scale)
            case MeanShift():
                return self.select(x, offset=-layer.running_mean.view(-1, *[1] * (len(x.shape) - 1)))
            case Dense():
                return self.linear(x, *layer.affine(torch.float64))
            case Pool():
                return self.pool(layer, x)
            case SparseDistance():
                return self.distance(x, layer.terms, layer.bias, isinstance(layer, SparseDistanceHead))
            case DistanceHead():
                return self.distance(x, Terms.from_matrix(layer.weight), layer.bias, is_head=True)
            case Distance():
                return self.distance(x, Terms.from_matrix(layer.weight), torch.zeros(()), is_head=False)
        outputs = [self.chain(member, x) for member in members_of(layer)]
        if isinstance(layer, Ensemble):
            return self.median(outputs) if layer.median else self.mean(outputs)
        return self.concat(outputs)

    def distance(self, x: Value, terms: Terms, bias: Tensor, is_head: bool) -> Value:
        groups = group_terms(terms, x.size, self.min_group_fill)
        maxima = self.activate("Relu", self.concat(self.group_maxima(x, groups)))
        order = torch.cat([group.neurons for group in groups]).argsort()
        sign = -1.0 if is_head else 1.0
        scale = sign * terms.counts.any(1)
        return self.select(maxima, order, None if (scale == 1).all() else scale, sign * bias)

    def pool(self, layer: Pool, x: Value) -> Value:
        height, width = layer.kernel_size
        positions = torch.arange(x.size).view(x.shape)
        windows = positions.unfold(1, height, layer.stride).unfold(2, width, layer.stride).flatten(3)
        values = [self.select(x, indices) for indices in windows.unbind(3)]
        if layer.mode == "mean":
            return self.mean(values)
        return reduce(lambda first, second: self.pairwise(layer.mode.title(), first, second), values)

    def mean(self, values: Sequence[Value]) -> Value:
        total = reduce(lambda first, second: self.pairwise("Add", first, second), values)
        return self.select(total, scale=torch.tensor(1 / len(values)))

    def median(self, values: Sequence[Value]) -> Value:
        """Remove the largest value until the middle is reached. Every node that this adds is used."""
        remaining = list(values)
        middle: list[Value] = []
        while len(remaining) > (len(values) + 1) // 2:
            largest = remaining.pop()
            needs_largest = len(remaining) == len(values) // 2
            for n, other in enumerate(remaining):
                remaining[n] = self.pairwise("Min", largest, other)
                if needs_largest or n + 1 < len(remaining):
                    largest = self.pairwise("Max", largest, other)
            middle = [largest] if needs_largest else []
        lower_middle = reduce(lambda first, second: self.pairwise("Max", first, second), remaining)
        return self.mean([lower_middle, *middle]) if middle else lower_middle


class MarabouBuilder(Builder):
    """Build a graph for Marabou from `Gemm` and `Relu`, using max(a, b) = b + relu(a − b).

    Marabou 2.0 also reads `MaxPool`, but then reports counterexamples that violate its own equations, or crashes.

    Only the input and the activations are nodes. Any other value is kept as an affine function of those, and becomes
    one `Gemm` when an activation needs it. The graph computes the model's function up to rounding, not bit for bit.
    """

    min_group_fill = 1.0

    def __init__(self) -> None:
        super().__init__()
        self.sources: list[Value] = []
        # A matrix has a column for the constant term, and then one for each feature of the sources so far.
        self.matrices: dict[str, Tensor] = {}
        self.entries = 0

    def _width(self) -> int:
        return 1 + sum(source.size for source in self.sources)

    def _reserve(self, rows: int) -> None:
        self.entries += rows * self._width()
        if self.entries > MAX_GEMM_ENTRIES:
            raise UsageError("the model is too large for Marabou's dense matrices; use --verifier alpha-beta-crown")

    def _matrix(self, x: Value) -> Tensor:
        if x.name not in self.matrices:  # It is a node that has not been used before.
            start = self._width()
            self.sources.append(x)
            self._reserve(x.size)
            self.matrices[x.name] = F.pad(torch.eye(x.size, dtype=torch.float64), (start, 0))
        matrix = self.matrices[x.name]
        return F.pad(matrix, (0, self._width() - matrix.shape[1]))

    def _affine(self, matrix: Tensor, shape: Sequence[int]) -> Value:
        name = f"affine{len(self.matrices)}"
        self.matrices[name] = matrix
        return Value(name, tuple(shape))

    def _gemm(self, matrix: Tensor) -> str:
        blocks = matrix[:, 1:].split([source.size for source in self.sources], 1)
        used = [n for n, block in enumerate(blocks) if block.any()] or [0]
        inputs = super().concat([self.sources[n] for n in used])
        return super().linear(inputs, torch.cat([blocks[n] for n in used], 1), matrix[:, 0]).name

    def write_output(self, logits: Value) -> None:
        self._gemm(self._matrix(logits))

    def activate(self, operator: str, x: Value) -> Value:
        output = x._replace(name=self.node(operator, self._gemm(self._matrix(x))))
        self._matrix(output)
        return output

    def select(
        self, x: Value, indices: Tensor | None = None, scale: Tensor | None = None, offset: Tensor | None = None
    ) -> Value:
        if indices is None:
            indices = torch.arange(x.size).view(x.shape)
        self._reserve(indices.numel())
        matrix = self._matrix(x)[indices.flatten()]
        if scale is not None:
            matrix *= scale.expand(indices.shape).reshape(-1, 1)
        if offset is not None:
            matrix[:, 0] += offset.expand(indices.shape).flatten()
        return self._affine(matrix, indices.shape)

    def linear(self, x: Value, weight: Tensor, bias: Tensor) -> Value:
        self._reserve(len(weight))
        matrix = weight @ self._matrix(x)
        matrix[:, 0] += bias
        return self._affine(matrix, [len(weight)])

    def concat(self, values: Sequence[Value]) -> Value:
        shape = (sum(value.shape[0] for value in values), *values[0].shape[1:])
        return self._affine(torch.cat([self._matrix(value) for value in values]), shape)

    def pairwise(self, operator: str, first: Value, second: Value) -> Value:
        if operator == "Add":
            return self._affine(self._matrix(first) + self._matrix(second), first.shape)
        excess = self.activate("Relu", self._affine(self._matrix(first) - self._matrix(second), first.shape))
        if operator == "Max":
            return self.pairwise("Add", second, excess)
        return self._affine(self._matrix(first) - self._matrix(excess), first.shape)

    def group_maxima(self, x: Value, groups: Sequence[TermGroup]) -> list[Value]:
        """Halve every neuron's terms in each round, so that the depth is logarithmic."""
        indices = torch.cat([group.indices.flatten() for group in groups])
        offsets = torch.cat([group.offsets.flatten() for group in groups])
        terms = self.select(x, indices % x.size, torch.where(indices < x.size, 1.0, -1.0), offsets)
        owners = torch.cat([group.neurons.repeat_interleave(group.indices.shape[1]) for group in groups])
        while True:
            _, runs, sizes = owners.unique_consecutive(return_inverse=True, return_counts=True)
            ranks = torch.arange(len(owners)) - (sizes.cumsum(0) - sizes)[runs]
            (seconds,) = (ranks % 2 == 1).nonzero(as_tuple=True)
            if not len(seconds):
                return [terms]
            larger = self.pairwise("Max", self.select(terms, seconds), self.select(terms, seconds - 1))
            positions = torch.arange(len(owners))
            positions[seconds - 1] = len(owners) + torch.arange(len(seconds))
            terms = self.select(self.concat([terms, larger]), positions[ranks % 2 == 0])
            owners = owners[ranks % 2 == 0]


class RuntimeBuilder(Builder):
    """Build a graph for any batch size. Values have the shape (features, batch), so a gather copies whole rows."""

    batch_size = "batch"
    feature_axis = 0

    def read_input(self, name: str) -> str:
        self.flat_input = self.node("Flatten", name, axis=1)
        return self.node("Transpose", self.flat_input, perm=[1, 0])

    def write_output(self, logits: Value) -> None:
        # A runtime's maximum may ignore NaN, which would give a damaged input ordinary logits.
        has_nan = self.node("IsNaN", self.node("ReduceL1", self.flat_input, axes=[1]))
        self.node("Where", has_nan, torch.tensor(math.nan), self.node("Transpose", logits.name, perm=[1, 0]))

    def per_feature(self, values: Tensor) -> Tensor:
        first = values.flatten()[0]
        return first if (values == first).all() else values.reshape(-1, 1)

    def largest_term(self, signed: Value, group: TermGroup) -> Value:
        gathered = self.node("Gather", signed.name, group.indices.int(), axis=0)
        terms = self.node("Add", gathered, group.offsets[..., None])
        return Value(self.node("ReduceMax", terms, axes=[1], keepdims=0), (len(group.neurons),))

    def linear(self, x: Value, weight: Tensor, bias: Tensor) -> Value:
        from onnx import TensorProto

        products = self.node("MatMul", weight, self.node("Cast", x.name, to=TensorProto.DOUBLE))
        return Value(self.node("Cast", self.node("Add", products, bias[:, None]), to=TensorProto.FLOAT), (len(weight),))


VERIFIERS = {"alpha-beta-crown": Builder, "marabou": MarabouBuilder}
