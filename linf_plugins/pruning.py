"""Prune a trained ℓ∞-dist net to the terms that its predictions and certificates need.

A neuron is the largest of its terms, x − w and w − x. Deleting a term can only lower it, so an upper bound on it still
holds, and a lower bound needs just one term as its witness. Each training input counts twice: as a point, and as the
box of radius ε around it. Pruning has two stages:

1. Keep the terms that give a neuron's lower bound over some point or box.
2. In each round, require that no bound on a margin gets worse, and pass these limits backward through the layers. A
   ceiling applies to all of a neuron's terms. A floor needs one witness, preferably a term that many inputs use. Delete
   the terms that were never a witness. They no longer put limits on earlier layers, so the next round deletes more.

Nothing here is part of a proof. The result is a new network, and is certified like any other.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .certification import Interval
from .certification.propagation import propagate_layers
from .data import eval_batches
from .data.holdout import extend_record
from .evaluation import EvalConfig, load_models, training_split
from .layers import Concat, Dense, Distance, DistanceHead, Ensemble, MeanShift, Pool, SparseDistance, SparseDistanceHead
from .layers.domain import Domain
from .loading import LoadedModel, Model
from .models import ChainNet
from .models.containers import layers_of
from .models.creation import create_model
from .models.description import set_description
from .models.linf_dist import DistanceNet
from .models.pruned import PrunedNet
from .models.recognition import remember_weights
from .ops.operands import cpu_kernels_available
from .ops.sparse import Terms, sparse_distance, sparse_distance_bounds
from .runs import check_new_folder, new_model_folder
from .runs.saved_model import write_model
from .utils.errors import UsageError
from .utils.options import check_radius
from .utils.system import progress_bar, status_console
from .utils.values import boolean, integer, number, parse_value

BATCH_SIZE = 512
DEFAULT_ROUNDS = 2
MAX_ROUNDS = 100


@dataclass
class _Layer:
    """A sparse layer while it is being pruned."""

    terms: Terms
    bias: Tensor
    uses: Tensor
    """How often each term was needed in the latest pass over the data."""

    def bounds(self, box: Interval) -> Interval:
        if box.lower is box.upper:
            return _point(sparse_distance(box.lower, self.terms, self.bias))
        return Interval(*sparse_distance_bounds(*box, self.terms, self.bias))

    def preference(self) -> Tensor:
        """Return the positions of the terms, sorted by neuron and then from the most used to the least."""
        neurons, _ = self.terms.neurons_and_signs()
        by_use = self.uses.argsort(descending=True, stable=True)
        return by_use[neurons[by_use].argsort(stable=True)].int()

    def keep_used(self, uses: Tensor) -> None:
        self.terms = self.terms.select(uses > 0)
        self.uses = uses[uses > 0]


@dataclass
class _Circuit:
    """One net while it is being pruned. `layers` replaces its distance layers, including a distance head."""

    net: ChainNet
    layers: list[_Layer]

    @property
    def is_hybrid(self) -> bool:
        return not isinstance(self.net.head, DistanceHead | SparseDistanceHead)

    def propagate(self, box: Interval) -> list[Interval]:
        """Return the bounds on the input of each layer, and on the output of the last."""
        boxes = [_features(self.net, box)]
        for layer in self.layers:
            boxes.append(layer.bounds(boxes[-1]))
        return boxes

    def logits(self, output: Tensor) -> Tensor:
        """Return the logits for an output of the last layer."""
        return self.net.head(self.net.pre_logits(output)) if self.is_hybrid else -output

    def limits(self, output: Interval, prediction: Tensor) -> tuple[Tensor, Tensor]:
        """Return floors and ceilings on the last layer's outputs, under which no margin's bound gets worse."""
        if self.is_hybrid:
            return output
        # The nearest class wins, so its distance must not rise, and the others must not fall.
        is_predicted = torch.arange(output.lower.shape[1]) == prediction[:, None]
        return output.lower.masked_fill(is_predicted, -torch.inf), output.upper.masked_fill(~is_predicted, torch.inf)


def _point(x: Tensor) -> Interval:
    """Return a box without width. Its corners are one tensor, which halves the work of propagating it."""
    return Interval(x, x)


def _features(net: ChainNet, box: Interval) -> Interval:
    """Return the bounds on the input of a net's first distance layer."""
    layers = nn.Sequential(net.normalize, net.stem, net.flatten)
    return _point(layers(box.lower)) if box.lower is box.upper else propagate_layers(layers_of(layers), box)


def _distance_layers(net: ChainNet) -> list[tuple[Distance | SparseDistance, Tensor]]:
    """Return each distance layer with its bias. Subtracting a running mean is the same as adding a bias."""
    pairs: list[tuple[Distance | SparseDistance, Tensor]] = []
    for layer in layers_of(net):
        if isinstance(layer, DistanceHead | SparseDistance):
            pairs.append((layer, layer.bias.detach()))
        elif isinstance(layer, Distance):
            pairs.append((layer, torch.zeros(layer.out_features)))
        elif isinstance(layer, MeanShift):
            pairs[-1] = (pairs[-1][0], -layer.running_mean)
    return pairs


def _rounded(weight: Tensor, half: bool) -> Tensor:
    if half and not weight.half().isfinite().all():
        raise UsageError("some weights are too large for float16; prune without --half")
    return weight.detach().half().float() if half else weight.detach()


class _WinnerCounter:
    """Count how often each term of a dense net gives its neuron's lower bound."""

    def __init__(self, net: ChainNet, half: bool) -> None:
        self.net = net
        self.layers = []
        for layer, bias in _distance_layers(net):
            wins = torch.zeros(layer.out_features, 2, layer.in_features, dtype=torch.int32)
            self.layers.append((_rounded(layer.weight, half), bias, wins))

    def add(self, box: Interval) -> None:
        from .ops.cpu.linf import largest_term

        box = _features(self.net, box)
        for weight, bias, wins in self.layers:
            least, argmax = largest_term(box.lower, box.upper, weight)
            # The argmax is ±(i + 1) for input i, with the sign of x − w, or 0 if no term is positive.
            rows = 2 * torch.arange(len(weight)) + (argmax < 0)
            positions = rows * weight.shape[1] + (argmax.abs() - 1).clamp_min(0)
            wins.view(-1).index_add_(0, positions.flatten(), (argmax != 0).int().flatten())
            if box.lower is box.upper:
                box = _point(least + bias)
            else:
                box = Interval(least + bias, largest_term(box.upper, box.lower, weight)[0] + bias)

    def winners(self) -> list[_Layer]:
        return [_Layer(Terms.from_matrix(weight, wins > 0), bias, wins[wins > 0]) for weight, bias, wins in self.layers]


def _initial_circuits(nets: Sequence[ChainNet], boxes: Iterable[Interval], half: bool) -> list[_Circuit]:
    """Return each dense net with only its winning terms, and each net that is pruned already as it is."""
    counters = {net: _WinnerCounter(net, half) for net in nets if not isinstance(net, PrunedNet)}
    for box in boxes:
        for counter in counters.values():
            counter.add(box)
    circuits = []
    for net in nets:
        layers = counters[net].winners() if net in counters else []
        for layer in net.modules():
            if isinstance(layer, SparseDistance):
                terms = layer.terms._replace(weight=_rounded(layer.weight, half))
                layers.append(_Layer(terms, layer.bias.detach(), torch.ones(len(terms.weight))))
        circuits.append(_Circuit(net, layers))
    return circuits


def _prune_round(
    circuits: Sequence[_Circuit], combine: Callable[[list[Tensor]], Tensor], boxes: Iterable[Interval]
) -> None:
    """Delete the terms that no box needs as a witness. Each batch of points comes before the boxes around it."""
    from .ops.cpu.sparse import choose_witnesses

    orders = [[layer.preference() for layer in circuit.layers] for circuit in circuits]
    uses = [[torch.zeros(len(layer.uses), dtype=torch.int64) for layer in circuit.layers] for circuit in circuits]
    for box in boxes:
        bounds = [circuit.propagate(box) for circuit in circuits]
        if box.lower is box.upper:
            logits = [circuit.logits(each[-1].lower) for circuit, each in zip(circuits, bounds, strict=True)]
            prediction = combine(logits).argmax(1)
        for member, circuit in enumerate(circuits):
            floors, ceilings = circuit.limits(bounds[member][-1], prediction)
            for n, layer in reversed(list(enumerate(circuit.layers))):
                limits = (floors - layer.bias, ceilings - layer.bias)
                chosen, floors, ceilings = choose_witnesses(
                    bounds[member][n], limits, layer.terms, orders[member][n], is_first_layer=n == 0
                )
                uses[member][n] += chosen
    for circuit, counts in zip(circuits, uses, strict=True):
        for layer, count in zip(circuit.layers, counts, strict=True):
            layer.keep_used(count)


def _remove_unread_neurons(layers: Sequence[_Layer]) -> None:
    """Remove the hidden neurons that no term reads, and renumber the others. Each layer keeps at least one."""
    for n in reversed(range(1, len(layers))):
        reader = layers[n]
        layer = layers[n - 1]
        is_read = torch.zeros(len(layer.bias), dtype=torch.bool)
        is_read[reader.terms.indices.long()] = True
        is_read[0] |= not is_read.any()
        new_indices = is_read.cumsum(0) - 1
        reader.terms = reader.terms._replace(indices=new_indices[reader.terms.indices.long()])
        terms = layer.terms.select(is_read[layer.terms.neurons_and_signs()[0]])
        layer.terms = terms._replace(counts=terms.counts[is_read])
        layer.bias = layer.bias[is_read]


def _stem_args(net: ChainNet) -> dict[str, Any]:
    layers = layers_of(net.stem)
    return {
        "stem": "pooled" if any(isinstance(layer, Concat) for layer in layers) else "pixels",
        "downsample": next((layer.stride for layer in layers if isinstance(layer, Pool)), 1),
    }


def _model_args(circuit: _Circuit) -> dict[str, Any]:
    """Return the arguments of `linf_pruned` for this circuit, apart from its classes and the size of its images."""
    net = circuit.net
    blocks = circuit.layers if circuit.is_hybrid else circuit.layers[:-1]
    args: dict[str, Any] = {
        "depth": len(circuit.layers),
        "width": [len(layer.bias) for layer in blocks],
        "terms": [len(layer.terms.indices) for layer in circuit.layers],
    }
    if circuit.is_hybrid:
        args["head_width"] = net.head_hidden_size
    if len(net.input_shape) == 1:
        args["in_features"] = net.input_shape[0]
    return args | _stem_args(net)


def _create_model(source: nn.Module, circuits: Sequence[_Circuit], half: bool) -> nn.Module:
    """Return a timm model that computes the circuits, and combines them as `source` does."""
    first = circuits[0].net
    shared: dict[str, Any] = {"num_classes": first.num_classes}
    if len(first.input_shape) == 3:
        shared |= {"in_chans": first.in_chans, "img_size": list(first.img_size)}
    with torch.random.fork_rng([]):  # New layers draw random weights.
        if isinstance(source, Ensemble):
            members = [{"architecture": "linf_pruned", **_model_args(circuit)} for circuit in circuits]
            model = create_model("linf_ensemble", members=members, median=source.median, **shared)
        else:
            model = create_model("linf_pruned", **_model_args(circuits[0]), **shared)
    for net, circuit in zip(_nets_of(model), circuits, strict=True):
        for name in ("normalize", "pre_logits", "head") if circuit.is_hybrid else ("normalize",):
            net.get_submodule(name).load_state_dict(circuit.net.get_submodule(name).state_dict())
        for dense in net.modules():
            if isinstance(dense, Dense):
                dense.weight.copy_(_rounded(dense.weight, half))
        for (target, _), layer in zip(_distance_layers(net), circuit.layers, strict=True):
            target.load_state_dict({**layer.terms._asdict(), "bias": layer.bias})
    return model.eval()


def _nets_of(model: nn.Module) -> list[Any]:
    return list(model.members) if isinstance(model, Ensemble) else [model]


def _is_prunable(net: nn.Module) -> bool:
    """Return True if `linf_pruned` can express the net. A user may have replaced layers, so each one is checked."""
    if not isinstance(net, DistanceNet | PrunedNet) or any(getattr(layer, "keep", 1) < 1 for layer in net.modules()):
        return False
    with torch.device("meta"):
        stem = PrunedNet(depth=1, width=1, img_size=net.img_size, **_stem_args(net)).stem
    blocks = {tuple(map(type, layers_of(block))) for block in net.blocks}
    head = tuple(map(type, layers_of(nn.Sequential(net.pre_logits, net.head))))
    return (
        str(stem) == str(net.stem)
        and blocks <= {(Distance, MeanShift), (Distance,), (SparseDistance,)}
        and head in ((DistanceHead,), (SparseDistanceHead,), (Dense, nn.Tanh, Dense))
        and {isinstance(layer, SparseDistance) for layer, _ in _distance_layers(net)} == {isinstance(net, PrunedNet)}
    )


def _check_prunable(loaded: LoadedModel) -> None:
    refusal = f"cannot prune {loaded.name}"
    if not all(map(_is_prunable, _nets_of(loaded.on_pixels))):
        raise UsageError(
            f"{refusal}: only the fully connected linf_dist and linf_dist_hybrid models, with their own layers, and "
            "ensembles of them can be pruned; SortNets and nets with batch normalisation cannot"
        )
    if loaded.why_not_certifiable:
        raise UsageError(f"{refusal}: {loaded.why_not_certifiable}")
    if not all(tensor.isfinite().all() for tensor in loaded.model.state_dict().values()):
        raise UsageError(f"{refusal}: some of its weights are infinite or NaN")


def prune(
    model: Model,
    data: object = None,
    output: str | os.PathLike | None = None,
    *,
    eps: float | None = None,
    rounds: int = DEFAULT_ROUNDS,
    half: bool = False,
    checkpoint: str | os.PathLike | None = None,
) -> nn.Module:
    """Prune a trained net to the terms that it needs on its training data, as `linf prune` does.

    The pruned net keeps the prediction for every input that it is pruned on, and its interval certificate at `eps`. On
    other inputs it may differ slightly, so evaluate it. Pruning on data counts as training on it, and the result
    records that.

    Args:
        model: A plain or hybrid ℓ∞-dist net, or an ensemble of them, in any form that `evaluate` accepts.
        data: The training data, in any form that `train` accepts. By default a run's own data, or the bundled sample
            for a Fashion-MNIST model. If the data has no validation or test split, a holdout is left out: the model's
            own, or else a tenth.
        output: A new folder to save the result in.
        eps: The radius whose certificates to keep. By default the one that the model was trained for.
        rounds: The number of passes over the data that delete terms. More give a smaller, slightly less accurate net.
        half: Round the weights to float16 first, which makes the saved file a third smaller.
        checkpoint: As for `evaluate`.

    Returns:
        A `linf_pruned` model, or a `linf_ensemble` of them, on the CPU and in evaluation mode.

    Examples:
        >>> data = torch.rand(40, 1, 4, 4), torch.arange(40) % 2
        >>> model = timm.create_model("linf_dist_tiny", img_size=4, in_chans=1, width=32, num_classes=2)
        >>> small = linf_plugins.prune(model, data, eps=0.1)
        >>> sum(map(torch.numel, small.parameters())) < sum(map(torch.numel, model.parameters()))
        True
    """
    rounds = parse_value("rounds", rounds, integer(1, MAX_ROUNDS))
    half = parse_value("half", half, boolean)
    folder = Path(output).expanduser() if output else None
    if folder:
        check_new_folder(folder)
    if not cpu_kernels_available():
        raise UsageError("pruning needs Numba, which cannot be loaded here")

    with load_models([model], checkpoint, EvalConfig(device="cpu")) as (loaded,), torch.no_grad():
        _check_prunable(loaded)
        description = loaded.description
        radius = description.eps if eps is None else parse_value("eps", eps, number())
        if radius is None:
            raise UsageError(f"{loaded.name} does not record the radius that it was trained for; give --eps")
        check_radius("eps", radius, description.domain)
        split = training_split(loaded, data)

        with progress_bar(status_console()) as progress:
            task = progress.add_task("Pruning", total=None if split.streamed else len(split) * (1 + rounds))

            def boxes() -> Iterator[Interval]:
                for inputs, _ in eval_batches(split, description.data_config, BATCH_SIZE):
                    domain = Domain.of(description.domain, inputs)
                    yield _point(inputs)
                    yield Interval(*domain.ball(inputs, torch.tensor(radius)))
                    progress.advance(task, len(inputs))

            circuits = _initial_circuits(_nets_of(loaded.model), boxes(), half)
            combine = loaded.model.combine if isinstance(loaded.model, Ensemble) else lambda logits: logits[0]
            for _ in range(rounds):
                _prune_round(circuits, combine, boxes())
        for circuit in circuits:
            _remove_unread_neurons(circuit.layers)
        pruned = _create_model(loaded.model, circuits, half)

    description = replace(description, eps=radius, training_data=extend_record(description.training_data, split))
    set_description(pruned, description)
    remember_weights(pruned, description)
    if folder:
        with new_model_folder(folder):
            write_model(folder, pruned, description)
    return pruned
