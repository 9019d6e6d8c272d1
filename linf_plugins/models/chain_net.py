"""Base classes that implement timm's model interface for a chain of layers that normalises its own input."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypedDict, Unpack

from timm.layers import to_2tuple
from timm.models._features import feature_take_indices
from torch import Tensor, fx, nn

from ..layers import Concat, Normalize, Pool, Sequential
from ..layers.sequential import run_layers
from ..layers.shapes import MAX_DEPTH, check_size, check_weights
from ..layers.tracing import exact_if_traced, refuse_torchscript
from ..utils.errors import UsageError
from ..utils.values import integer, one_of, parse_value
from .description import carry_description_in_state_dict

POOLED_COPIES: list[tuple[str, int | tuple[int, int]]] = [
    ("max", (3, 1)),
    ("min", (3, 1)),
    ("max", (1, 3)),
    ("min", (1, 3)),
    ("max", 3),
    ("min", 3),
    ("mean", 2),
    ("mean", 3),
]
"""The mode and window of each copy in the `pooled` stem. All have stride 2."""


def _pooled_size(pool: Pool, img_size: tuple[int, ...]) -> tuple[int, ...]:
    output_size = pool.output_size(img_size)
    if min(output_size) < 1:
        raise UsageError(f"the stem pools windows of {pool.kernel_size}, which do not fit in an image of {img_size}")
    return output_size


def _create_stem(input_shape: tuple[int, ...], stem: str, downsample: int, flatten: bool) -> tuple[nn.Module, int]:
    """Return the stem and the number of values that it outputs for one input. See `ChainNet` for the arguments."""
    stem = parse_value("stem", stem, one_of("pixels", "pooled"))
    downsample = check_size("downsample", downsample)
    if stem == "pixels" and downsample == 1:
        return nn.Identity(), math.prod(input_shape)
    if len(input_shape) != 3 or not flatten:
        raise UsageError("stem and downsample apply only to fully connected nets whose inputs are images")

    channels = input_shape[0]
    img_size: tuple[int, ...] = input_shape[1:]
    layers = Sequential()
    if downsample > 1:
        if any(side % downsample for side in img_size):  # the net would never see the last rows or columns
            raise UsageError(f"downsample must divide the image's sides, {img_size}, but is {downsample}")
        average = Pool("mean", downsample, stride=downsample)
        img_size = _pooled_size(average, img_size)
        layers.append(average)
    values_per_channel = math.prod(img_size)
    if stem == "pooled":
        pools = [Pool(mode, window, stride=2) for mode, window in POOLED_COPIES]
        values_per_channel += sum(math.prod(_pooled_size(pool, img_size)) for pool in pools)
        layers.append(Concat(nn.Flatten(), *(Sequential(pool, nn.Flatten()) for pool in pools)))
    return layers, channels * values_per_channel


@fx.wrap
def _check_input_shape(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    if x.shape[1:] != shape:
        raise UsageError(f"expected a batch of inputs of shape {shape}, but got {tuple(x.shape)}")
    return x


def _clear_deferred(deferred: list[str], *_: object) -> None:
    deferred.clear()


class Stage(NamedTuple):
    """A block, with the entries that timm's `feature_info` needs for its output."""

    block: nn.Module
    channels: int
    reduction: int


class ChainArgs(TypedDict, total=False):
    """The keyword arguments that a subclass passes on to `ChainNet`."""

    depth: int
    width: int
    img_size: int | Sequence[int]
    in_chans: int
    in_features: int | None
    num_classes: int
    mean: float | Sequence[float] | None
    std: float | Sequence[float] | None
    stem: str
    downsample: int


class ChainNet(nn.Module):
    """A network that runs normalize → stem → flatten → blocks → pre_logits → head.

    A subclass implements `new_block` and `new_head`. `forward` runs the layers that `chain` returns, and `certify`
    bounds the same list. The relaxation (`p` and `temperature`) is an argument of `forward` and is never stored, so
    plain `model(x)` is always the network that is certified.

    Args:
        depth: Number of blocks, plus one for the head.
        width: Number of outputs of each block.
        img_size: Side of an image, or its height and width.
        in_chans: Number of image channels.
        in_features: If given, the input is tabular, with shape (batch, in_features).
        num_classes: Number of logits, or 0 for no head.
        mean: Subtracted from the input: one number, or one for each channel or feature. The default is 0.5 for images
            and 0 for tabular input.
        std: Divides the centred input. The default is 0.25 for images and 1 for tabular input.
        stem: `"pooled"` gives the first layer max-, min- and average-pooled copies of the image as well as its pixels.
        downsample: First average the image over square blocks with this side, which must divide the image's sides.
            Certificates are about the original pixels.

    Examples:
        >>> model = timm.create_model("linf_dist_tiny", in_features=30, width=64, num_classes=2)
        >>> isinstance(model, ChainNet), model(torch.randn(5, 30)).shape
        (True, torch.Size([5, 2]))
    """

    relaxable = True
    normalizes_input = True
    head_depth = 1
    """The number of layers that the head contributes to `depth`."""
    flattens_images = True
    __prepare_scriptable__ = refuse_torchscript

    def __init__(
        self,
        *,
        depth: int,
        width: int,
        img_size: int | Sequence[int] = 32,
        in_chans: int = 3,
        in_features: int | None = None,
        num_classes: int = 10,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        stem: str = "pixels",
        downsample: int = 1,
        drop_rate: float = 0.0,
        drop_path_rate: float = 0.0,
        global_pool: str = "",  # there is nothing to pool
    ) -> None:
        super().__init__()
        if drop_rate or drop_path_rate:
            raise UsageError("certifiable models have no dropout: drop_rate and drop_path_rate must be 0")
        self._set_input_shape(in_chans, img_size, in_features)
        stem_layers, self.num_pixels = _create_stem(self.input_shape, stem, downsample, self.flattens_images)
        depth = parse_value("depth", depth, integer(1, MAX_DEPTH))
        width = check_size("width", width)
        count = depth - self.head_depth
        check_weights(self.count_weights(count, width), f"{depth=} and {width=}, for inputs of {self.input_shape},")
        stages = list(self.stages(count, width))
        self.num_features = self.head_hidden_size = stages[-1].channels if stages else self.num_pixels
        self.grad_checkpointing = False
        self.feature_info: list[dict[str, Any]] = [
            {"module": f"blocks.{n}", "num_chs": stage.channels, "reduction": stage.reduction}
            for n, stage in enumerate(stages)
        ]

        is_tabular = in_features is not None
        if mean is None:
            mean = 0.0 if is_tabular else 0.5
        if std is None:
            std = 1.0 if is_tabular else 0.25
        self.normalize = Normalize(mean, std, self.input_shape[0], is_tabular)
        self.stem = stem_layers
        self.flatten = nn.Flatten() if self.flattens_images else nn.Identity()
        self.blocks = nn.ModuleList(stage.block for stage in stages)
        self.pre_logits: nn.Module = nn.Identity()
        self.head: nn.Module = nn.Identity()
        self.reset_classifier(num_classes)

        self.deferred_statistics: list[str] = []
        self.normalize.register_load_state_dict_post_hook(partial(_clear_deferred, self.deferred_statistics))
        carry_description_in_state_dict(self)

    def defer_normalization(self, names: Sequence[str]) -> None:
        """Record that the model is untrained, so that `fit_normalization` may set its "mean" or "std" from data.

        Loading weights or accumulating a gradient clears the record.
        """
        self.deferred_statistics[:] = names
        self._watch_gradients()

    def _watch_gradients(self) -> None:
        for parameter in self.parameters():
            if self.deferred_statistics and parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(partial(_clear_deferred, self.deferred_statistics))

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        self._watch_gradients()  # copies of tensors lose their hooks

    def _set_input_shape(self, in_chans: int, img_size: int | Sequence[int], in_features: int | None) -> None:
        self.input_shape: tuple[int, ...]
        if in_features is None:
            self.in_chans = check_size("in_chans", in_chans)
            self.img_size = tuple(check_size("img_size", side) for side in to_2tuple(img_size))
            if len(self.img_size) != 2:
                raise UsageError(f"img_size must be one side, or the height and the width, but is {img_size}")
            self.input_shape = (self.in_chans, *self.img_size)
        elif self.flattens_images:
            self.input_shape = (check_size("in_features", in_features),)
            self.in_chans = 1
            self.img_size = (1, 1)
        else:
            raise UsageError("in_features is for the fully connected families; this one accepts only images")

    def count_weights(self, count: int, width: int) -> int:
        """Estimate the number of weights in `count` blocks, so that an oversized model is refused before allocation."""
        return self.num_pixels * width + (count - 1) * width**2 if count else 0

    def stages(self, count: int, width: int) -> Iterator[Stage]:
        """Yield the `count` blocks in order."""
        for n in range(count):
            yield Stage(self.new_block(width if n else self.num_pixels, width, first=not n), width, max(self.img_size))

    def new_block(self, inputs: int, outputs: int, first: bool) -> nn.Module:
        """Return a hidden block. `first` is True for the block that receives the input."""
        raise NotImplementedError

    def new_head(self, classes: int) -> nn.Module:
        """Return the layer that maps `self.num_features` features to the logits."""
        raise NotImplementedError

    def chain(self) -> list[nn.Module]:
        """Return the layers that `forward` runs, in order."""
        return [self.normalize, self.stem, self.flatten, *self.blocks, self.pre_logits, self.head]

    def get_classifier(self) -> nn.Module:
        return self.head

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        self.num_classes = check_size("num_classes", num_classes, least=0)
        head = self.new_head(self.num_classes) if self.num_classes else nn.Identity()
        self.head = head.to(self.normalize.mean).train(self.training)

    def no_weight_decay(self) -> set[str]:
        return set()

    def group_matcher(self, coarse: bool = False) -> dict[str, str]:
        return {"stem": r"^normalize", "blocks": r"^blocks\.(\d+)"}

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.grad_checkpointing = enable

    def check_shape(self, x: Tensor) -> Tensor:
        """Return `x`, or raise if it is not a batch of inputs for this model."""
        return _check_input_shape(x, self.input_shape)

    def forward_intermediates(
        self,
        x: Tensor,
        indices: int | list[int] | None = None,
        norm: bool = False,
        stop_early: bool = False,
        output_fmt: str = "NCHW",
        intermediates_only: bool = False,
    ) -> list[Tensor] | tuple[Tensor, list[Tensor]]:
        """Return the outputs of the chosen blocks. A fully connected block gives a 1 × 1 feature map."""
        if output_fmt != "NCHW":
            raise UsageError(f"output_fmt must be NCHW, not {output_fmt}")
        taken, last = feature_take_indices(len(self.blocks), indices)
        x = self.flatten(self.stem(self.normalize(self.check_shape(x))))
        outputs = []
        for block in self.blocks[: last + 1] if stop_early else self.blocks:
            x = run_layers([block], x, {}, self.grad_checkpointing)
            outputs.append(x if x.ndim == 4 else x[..., None, None])
        maps = [outputs[n] for n in taken]
        if intermediates_only:
            return maps
        return x if stop_early else self.pre_logits(x), maps

    def prune_intermediate_layers(
        self, indices: int | list[int] = 1, prune_norm: bool = False, prune_head: bool = True
    ) -> list[int]:
        taken, last = feature_take_indices(len(self.blocks), indices)
        self.blocks = self.blocks[: last + 1]
        if prune_head:
            self.pre_logits = nn.Identity()
            self.num_features = self.head_hidden_size = self.feature_info[last]["num_chs"]
            self.reset_classifier(0)
        return taken

    def forward_features(self, x: Tensor, **relaxation: float | Tensor) -> Tensor:
        return run_layers(self.chain()[:-1], self.check_shape(x), relaxation, self.grad_checkpointing)

    def forward_head(self, x: Tensor, pre_logits: bool = False, **relaxation: float | Tensor) -> Tensor:
        return x if pre_logits else run_layers([self.head], x, relaxation)

    def forward(self, x: Tensor, **relaxation: float | Tensor) -> Tensor:
        x, relaxation = exact_if_traced(x, relaxation)
        return self.forward_head(self.forward_features(x, **relaxation), pre_logits=False, **relaxation)


class ConvNet(ChainNet):
    """A `ChainNet` of `depth` layers: 3 × 3 convolutions, a fully connected layer of `head_width`, and the head.

    The first half of the convolutions have `width` channels. The rest have twice as many, at half the resolution.
    A subclass implements `new_convolution` and `new_fc_block`.
    """

    flattens_images = False

    def __init__(self, *, head_width: int, **kwargs: Unpack[ChainArgs]) -> None:
        self.head_width = check_size("head_width", head_width)
        super().__init__(**kwargs)

    def count_weights(self, count: int, width: int) -> int:
        return count * 9 * (2 * width) ** 2 + math.prod(self.img_size) * width // 2 * self.head_width

    def stages(self, count: int, width: int) -> Iterator[Stage]:
        if count < 2:
            raise UsageError(f"depth must be at least 3, but is {count + self.head_depth}")
        num_narrow = (count - 1) // 2
        inputs = self.in_chans
        for n in range(count - 1):
            reduction = 1 if n < num_narrow else 2
            outputs = reduction * width
            yield Stage(self.new_convolution(inputs, outputs, stride=2 if n == num_narrow else 1), outputs, reduction)
            inputs = outputs
        map_size = ((self.img_size[0] + 1) // 2, (self.img_size[1] + 1) // 2)
        yield Stage(self.new_fc_block(inputs, map_size), self.head_width, max(self.img_size))

    def new_convolution(self, inputs: int, outputs: int, stride: int) -> nn.Module:
        """Return a block that works on 3 × 3 patches, padded by one pixel."""
        raise NotImplementedError

    def new_fc_block(self, channels: int, map_size: tuple[int, int]) -> nn.Module:
        """Return the block that maps the last feature map to `head_width` features."""
        raise NotImplementedError
