"""timm's model contract, for networks that are a plain chain of layers and normalise their own input."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from timm.layers import to_2tuple
from timm.models._features import feature_take_indices
from torch import Tensor, fx, nn

from ..layers import Normalize
from ..layers.sequential import run_layers
from ..layers.shapes import MAX_DEPTH, check_size, check_weights
from ..layers.tracing import exact_if_traced, refuse_torchscript
from ..utils.errors import UsageError
from ..utils.values import integer, parse_value
from .stem import create_stem


@fx.wrap
def _of_shape(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    if x.shape[1:] != shape:
        raise UsageError(f"expected a batch of inputs of shape {shape}, but got {tuple(x.shape)}")
    return x


class Stage(NamedTuple):
    block: nn.Module
    channels: int
    reduction: int


class ChainNet(nn.Module):
    """normalize → stem → flatten → blocks → pre_logits → head. A subclass supplies `new_block` and `new_head`.

    `forward` runs the layers that `chain` lists, and a proof bounds the same list. Keyword arguments of `forward`,
    `p` and `temperature`, go to the layers and are never stored, so plain `model(x)` is the network that is proved.

    Args:
        depth: The number of blocks, and one for the head.
        width: The outputs of each block.
        img_size: An image's side, or its height and width.
        in_chans: An image's channels.
        in_features: If given, inputs are (batch, in_features) rows, and not images.
        num_classes: The number of logits; 0 for no head.
        mean: Subtracted from the input: one number, or one for each channel or feature. 0.5 for images, 0 for rows.
        std: What the input is then divided by. 0.25 for images, 1 for rows.
        stem: `"pooled"` gives the first layer max-, min- and average-pooled copies of the image as well as its pixels.
        downsample: Average the image over windows with this side first. Certificates are about the original pixels.

    Example:
        >>> model = timm.create_model("linf_dist_tiny", in_features=30, width=64, num_classes=2)
        >>> isinstance(model, ChainNet), model(torch.randn(5, 30)).shape
        (True, torch.Size([5, 2]))
    """

    relaxable = True
    normalizes_input = True
    head_depth = 1
    """How much of `depth` the head counts for."""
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
        stem_layers, self.num_pixels = create_stem(self.input_shape, stem, downsample, self.flattens_images)
        depth, width = parse_value("depth", depth, integer(1, MAX_DEPTH)), check_size("width", width)
        count = depth - self.head_depth
        check_weights(self.count_weights(count, width), f"{depth=} and {width=}, for inputs of {self.input_shape},")
        stages = list(self.stages(count, width))
        self.num_features = self.head_hidden_size = stages[-1].channels if stages else self.num_pixels
        self.grad_checkpointing = False
        self.feature_info: list[dict[str, Any]] = [
            {"module": f"blocks.{n}", "num_chs": stage.channels, "reduction": stage.reduction}
            for n, stage in enumerate(stages)
        ]
        rows = in_features is not None
        usual_mean, usual_std = (0.0, 1.0) if rows else (0.5, 0.25)
        self.normalize = Normalize(
            usual_mean if mean is None else mean, usual_std if std is None else std, self.input_shape[0], rows
        )
        self.stem = stem_layers
        self.flatten = nn.Flatten() if self.flattens_images else nn.Identity()
        self.blocks = nn.ModuleList(stage.block for stage in stages)
        self.pre_logits: nn.Module = nn.Identity()
        self.head: nn.Module = nn.Identity()
        self.reset_classifier(num_classes)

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
            self.in_chans, self.img_size = 1, (1, 1)
        else:
            raise UsageError("in_features is for the fully connected families; this one takes images")

    def count_weights(self, count: int, width: int) -> int:
        """About how many the blocks will have, to refuse a size before anything is allocated."""
        return self.num_pixels * width + (count - 1) * width**2 if count else 0

    def stages(self, count: int, width: int) -> Iterator[Stage]:
        for n in range(count):
            yield Stage(self.new_block(width if n else self.num_pixels, width, first=not n), width, max(self.img_size))

    def new_block(self, inputs: int, outputs: int, first: bool) -> nn.Module:
        raise NotImplementedError

    def new_head(self, classes: int) -> nn.Module:
        raise NotImplementedError

    def chain(self) -> list[nn.Module]:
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
        return _of_shape(x, self.input_shape)

    def forward_intermediates(
        self,
        x: Tensor,
        indices: int | list[int] | None = None,
        norm: bool = False,
        stop_early: bool = False,
        output_fmt: str = "NCHW",
        intermediates_only: bool = False,
    ) -> list[Tensor] | tuple[Tensor, list[Tensor]]:
        """Each block's output. A fully connected block's is a feature map of one pixel."""
        if output_fmt != "NCHW":
            raise UsageError(f"output_fmt must be NCHW, not {output_fmt}")
        taken, last = feature_take_indices(len(self.blocks), indices)
        x, outputs = self.flatten(self.stem(self.normalize(self.check_shape(x)))), []
        for block in self.blocks[: last + 1] if stop_early else self.blocks:
            x = run_layers([block], x, {}, self.grad_checkpointing)
            outputs.append(x if x.ndim == 4 else x[..., None, None])
        maps = [outputs[n] for n in taken]
        return maps if intermediates_only else (x if stop_early else self.pre_logits(x), maps)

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

    def forward_features(self, x: Tensor, **relaxation: Any) -> Tensor:
        return run_layers(self.chain()[:-1], self.check_shape(x), relaxation, self.grad_checkpointing)

    def forward_head(self, x: Tensor, pre_logits: bool = False, **relaxation: Any) -> Tensor:
        return x if pre_logits else run_layers([self.head], x, relaxation)

    def forward(self, x: Tensor, **relaxation: Any) -> Tensor:
        x, relaxation = exact_if_traced(x, relaxation)
        return self.forward_head(self.forward_features(x, **relaxation), **relaxation)
