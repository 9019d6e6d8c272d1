"""Write a certifiable model as an ONNX file, or as a benchmark in the layout of the VNN-COMP verification contest."""

import itertools
import json
import math
import os
from collections.abc import Sequence
from decimal import Decimal
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

import torch
from torch import Tensor, nn

from ..certification import Interval, prove
from ..certification.bounds import Drift
from ..certification.propagation import propagate_drift
from ..certification.rules import is_reproducible
from ..evaluation import EvalConfig, Evaluation, load_models
from ..layers import Dense, DenseConv, Distance, DistanceConv, Normalize, SparseDistance
from ..layers.domain import Domain
from ..loading import LoadedModel, Model
from ..models.containers import layers_of
from ..runs import check_new_folder, check_outputs, output_file
from ..utils.errors import UsageError, as_usage_error
from ..utils.files import as_csv, write_bytes, write_text
from ..utils.values import ListOf, integer, number, one_of, parse_value
from ..version import __version__
from .circuits import VERIFIERS, MarabouBuilder, RuntimeBuilder, is_circuit
from .tracing import exportable_layers, trace_to_onnx

if TYPE_CHECKING:
    from onnx import ModelProto

TRIAL_INPUTS = 4
DEFAULT_PROPERTIES = 100
TIMEOUT_SECONDS = 300
"""The time limit of each instance in `instances.csv`."""
VERIFIER_GRAPH = "onnx/net.onnx"

parse_input_size = ListOf(integer(1))


class ExportInfo(TypedDict):
    """What `export` returns. All but `properties` are also stored in the ONNX file's metadata.

    Args:
        input_size: The shape of one input.
        eps: The radius that the model was trained for.
        bit_exact: Whether the file's logits equal the model's bit for bit, so that its certificates carry over.
        label_names: The name of each class.
        feature_names: The name of each column, for a model of tabular input.
        domain: The lowest and highest value of an input.
        radius_per_margin: For a Lipschitz net, the certified radius for each unit by which the largest logit leads the
            second largest, before a small allowance for rounding.
        properties: The number of VNN-LIB files that were written.

    Examples:
        >>> info = linf_plugins.export(timm.create_model("linf_pruned", std=0.25), "net.onnx")
        >>> round(info["radius_per_margin"], 3)
        0.125
    """

    input_size: list[int]
    eps: float | None
    bit_exact: bool
    label_names: list[str] | None
    feature_names: list[str] | None
    domain: list[float] | None
    radius_per_margin: float | None
    properties: NotRequired[int]


def _input_size(loaded: LoadedModel) -> list[int]:
    if loaded.description.input_size:
        return list(loaded.description.input_size)
    first = layers_of(loaded.on_pixels)[0]
    if isinstance(first, Distance | Dense | SparseDistance) and not isinstance(first, DistanceConv | DenseConv):
        return [first.in_features]
    if isinstance(first, Normalize) and first.mean.ndim == 1:
        return list(first.mean.shape)
    raise UsageError(f"{loaded.name} does not record the shape of its input; give --input-size, such as 3 32 32")


def _radius_per_margin(network: nn.Module, inputs: Tensor) -> float | None:
    """Return 1 / (2 × the Lipschitz constant that proofs use), or None if the network has no such constant."""
    drift = propagate_drift(layers_of(network), Drift.at(inputs.clone()))
    return 1 / (2 * drift.slope) if drift.offset.isfinite().all() and 0 < drift.slope < math.inf else None


def _check_and_serialize(
    exported: "ModelProto", network: nn.Module, batches: Sequence[Tensor], info: ExportInfo
) -> bytes:
    """Compare onnxruntime's logits with the network's, update `info["bit_exact"]`, and return the file's content."""
    import onnxruntime

    expected = network(torch.cat(list(batches)))
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(exported.SerializeToString(), options, ["CPUExecutionProvider"])
        logits = torch.cat([torch.from_numpy(session.run(None, {"images": batch.numpy()})[0]) for batch in batches])
    except Exception as error:  # Its exceptions share no other base class.
        raise UsageError(f"onnxruntime cannot run this model, so no file was written: {error}") from error
    if logits.shape != expected.shape or not (logits - expected).abs().max() <= 1e-3 * expected.abs().max():
        raise UsageError("onnxruntime's logits differ from the model's, so no file was written")
    info["bit_exact"] &= torch.equal(logits, expected)

    exported.producer_name = "linf-plugins"
    exported.producer_version = __version__
    for key, value in info.items():
        text = str(value) if key in ("eps", "bit_exact") else json.dumps(value)
        exported.metadata_props.add(key=key, value=text)
    return exported.SerializeToString()


def _property(lower: Tensor, upper: Tensor, label: int, classes: int) -> str:
    """Return a VNN-LIB file which asserts that another class ties or wins in the box, so `unsat` means robust."""
    lines = [f"(declare-const X_{n} Real)" for n in range(lower.numel())]
    lines += [f"(declare-const Y_{n} Real)" for n in range(classes)]
    for n, (low, high) in enumerate(zip(lower.flatten().tolist(), upper.flatten().tolist(), strict=True)):
        # Decimal prints a float exactly. A shorter form could lie inside the box for a reader with more precision.
        lines.append(f"(assert (>= X_{n} {Decimal(low):f}))")
        lines.append(f"(assert (<= X_{n} {Decimal(high):f}))")
    rivals = [f"    (and (>= Y_{rival} Y_{label}))" for rival in range(classes) if rival != label]
    return "\n".join([*lines, "(assert (or", *rivals, "))", ""])


def _write_benchmark(folder: Path, graph: bytes, evaluation: Evaluation, eps: float) -> int:
    """Write the graph and one property for each image, and return the number of properties."""
    if evaluation.classes != evaluation.loaded.num_classes or evaluation.is_corrupted_copy:
        raise UsageError("a benchmark needs an ordinary dataset with all the model's classes; use another --data-dir")
    domain = evaluation.proof_domain
    # Prove first, so that images which cannot be read or proved leave no files behind.
    batches = [(*batch, prove(evaluation.model, *batch, eps, domain)) for batch in evaluation.batches()]
    for name in ("onnx", "vnnlib"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    write_bytes(folder / VERIFIER_GRAPH, graph)
    split = evaluation.split
    files = getattr(split.items, "files", None)
    positions = itertools.count() if split.streamed else iter(split.positions().tolist())
    verdicts: list[dict[str, object]] = []
    for images, labels, proof in batches:
        box = Interval.around(images, eps, Domain.of(domain, images))
        for n, label in enumerate(labels.tolist()):
            name = f"vnnlib/image_{len(verdicts)}.vnnlib"
            write_text(folder / name, _property(box.lower[n], box.upper[n], label, evaluation.loaded.num_classes))
            verdict = {"prediction": int(proof.prediction[n]), "certified": bool(proof.certified[n])}
            position = next(positions)
            source = files[position] if files else position
            verdicts.append({"property": name, "source": source, "label": label, **verdict})
    write_text(folder / "verdicts.csv", as_csv(verdicts))
    instances = [f"{VERIFIER_GRAPH},{verdict['property']},{TIMEOUT_SECONDS}\n" for verdict in verdicts]
    write_text(folder / "instances.csv", "".join(instances))
    return len(verdicts)


def export(
    model: Model,
    onnx: str | os.PathLike | None = None,
    *,
    checkpoint: str | os.PathLike | None = None,
    model_kwargs: dict[str, Any] | None = None,
    input_size: Sequence[int] | None = None,
    vnnlib: str | os.PathLike | None = None,
    data: object = None,
    eps: float | None = None,
    limit: int | None = None,
    verifier: str | None = None,
) -> ExportInfo:
    """Write a certifiable model as an ONNX file, as a benchmark for verifiers, or both, as `linf export` does.

    Each graph is run with onnxruntime before it is written, and refused if its logits differ from the model's.

    Args:
        model: As for `evaluate`.
        onnx: The ONNX file, for any batch size. Its input is `images`, not normalised, and its output is `logits`.
        checkpoint: As for `evaluate`.
        model_kwargs: As for `evaluate`.
        input_size: The shape of one input, for a module that does not record it.
        vnnlib: A new folder for a benchmark in VNN-COMP's layout: a graph for a batch of one, a VNN-LIB property for
            each image, and `instances.csv`. `verdicts.csv` lists the results of `certify` for comparison.
        data: The images of the benchmark, as for `evaluate`.
        eps: The radius of the benchmark. By default the model's own.
        limit: The number of images in the benchmark. By default 100.
        verifier: `"alpha-beta-crown"`, the default, or `"marabou"`. They support different operators.

    Returns:
        An `ExportInfo` that describes the `onnx` file, or without one the benchmark's graph.

    Examples:
        >>> linf_plugins.export(timm.create_model("linf_dist_tiny", depth=2, width=8), "net.onnx")["bit_exact"]
        True
    """
    if onnx is None and vnnlib is None:
        raise UsageError("give --onnx FILE, --vnnlib FOLDER or both")
    if vnnlib is None and any(value is not None for value in (data, eps, limit, verifier)):
        raise UsageError("--data-dir, --eps, --limit and --verifier describe a benchmark; give --vnnlib too")
    path = None if onnx is None else parse_value("onnx", onnx, output_file)
    folder = None if vnnlib is None else Path(vnnlib).expanduser()
    builder = VERIFIERS[parse_value("verifier", verifier or "alpha-beta-crown", one_of(*VERIFIERS))]()
    if folder:
        check_new_folder(folder, "--vnnlib")
        if path and path.resolve().is_relative_to(folder.resolve()):
            raise UsageError("the --vnnlib folder gets a graph of its own; put the --onnx file outside it")
    missing = [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]
    if missing:
        raise UsageError(f"exporting needs the onnx extra: pip install {' '.join(missing)}")

    config = EvalConfig(model_kwargs=model_kwargs, device="cpu", limit=DEFAULT_PROPERTIES if limit is None else limit)
    with load_models([model], checkpoint, config) as (loaded,), torch.no_grad():
        check_outputs([path], [*loaded.files, data])
        network = loaded.on_pixels.eval()
        exportable_layers(network)
        description = loaded.description
        radius = description.eps if eps is None else parse_value("eps", eps, number())
        if folder and radius is None:
            raise UsageError(f"{loaded.name} does not record the radius that it was trained for; give --eps")
        shape = parse_value("input_size", input_size, parse_input_size) if input_size else _input_size(loaded)
        inputs = torch.rand(TRIAL_INPUTS, *shape, generator=torch.Generator().manual_seed(0))
        with as_usage_error(f"{loaded.name} does not accept inputs of shape {tuple(shape)}"):
            network(inputs.clone())
        info = ExportInfo(
            input_size=shape,
            eps=description.eps,
            bit_exact=is_reproducible(network),
            label_names=list(description.label_names) if description.label_names else None,
            feature_names=list(description.feature_names) if description.feature_names else None,
            domain=list(description.domain) if description.domain else None,
            radius_per_margin=_radius_per_margin(network, inputs),
        )

        content = b""
        if path:
            exported = RuntimeBuilder().build(network, shape) if is_circuit(network) else trace_to_onnx(network, shape)
            content = _check_and_serialize(exported, network, [inputs], info)
        if folder and radius is not None:
            graph_info = info.copy() if path else info
            graph_info["bit_exact"] &= not isinstance(builder, MarabouBuilder)
            graph = _check_and_serialize(builder.build(network, shape), network, inputs.split(1), graph_info)
            evaluation = Evaluation.bind(loaded.described(input_size=shape), data, config)
            info["properties"] = _write_benchmark(folder, graph, evaluation, radius)
    if path:
        write_bytes(path, content)
    return info
