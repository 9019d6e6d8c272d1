"""timm's model contract, for networks that are a plain chain of layers and normalise their own input."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from timm.layers import to_2tuple
from timm.models import build_model_with_cfg, checkpoint
from timm.models._features import feature_take_indices
from torch import Tensor, nn

from ..errors import UsageError
from ..layers import Normalize


class Stage(NamedTuple):
    block: nn.Sequential
    channels: int
    reduction: int


class ChainNet(nn.Module):
    """normalize → flatten → blocks → pre_logits → head. Subclasses supply the blocks and the head.

    Keyword arguments of `forward` go to the blocks and the head, and are never stored, so plain `model(x)` is
    always the network that `certify` proves.
    """

    head_depth = 1
    """How much of `depth` the head counts for."""
    flattens_images = True

    def __init__(
        self,
        *,
        depth: int,
        width: int,
        img_size: int | Sequence[int] = 32,
        in_chans: int = 3,
        num_classes: int = 10,
        mean: float | Sequence[float] = 0.5,
        std: float | Sequence[float] = 0.25,
        drop_rate: float = 0.0,
        drop_path_rate: float = 0.0,
        global_pool: str = "",  # there is nothing to pool
    ) -> None:
        super().__init__()
        if drop_rate or drop_path_rate:
            raise UsageError("certifiable models have no dropout: drop_rate and drop_path_rate must be 0")
        self.img_size, self.in_chans, self.num_classes = tuple(to_2tuple(img_size)), in_chans, num_classes
        if min(width, in_chans, *self.img_size) < 1 or num_classes < 0:
            raise UsageError(f"sizes must be positive: {width=}, {in_chans=}, {img_size=}, {num_classes=}")
        if depth < 1:
            raise UsageError(f"depth must be at least 1, but is {depth}")
        self.num_pixels = in_chans * self.img_size[0] * self.img_size[1]
        stages = list(self.stages(depth - self.head_depth, width))
        self.num_features = self.head_hidden_size = stages[-1].channels if stages else self.num_pixels
        self.grad_checkpointing = False
        self.feature_info = [
            {"module": f"blocks.{n}", "num_chs": stage.channels, "reduction": stage.reduction}
            for n, stage in enumerate(stages)
        ]
        self.normalize = Normalize(mean, std, in_chans)
        self.flatten = nn.Flatten() if self.flattens_images else nn.Identity()
        self.blocks = nn.ModuleList(stage.block for stage in stages)
        self.pre_logits: nn.Module = nn.Identity()
        self.head: nn.Module = nn.Identity()
        self.reset_classifier(num_classes)

    def stages(self, count: int, width: int) -> Iterator[Stage]:
        for n in range(count):
            yield Stage(self.new_block(width if n else self.num_pixels, width, first=not n), width, max(self.img_size))

    def new_block(self, inputs: int, outputs: int, first: bool) -> nn.Sequential:
        """A layer that takes the keyword arguments of `forward`, and the layers that follow it."""
        raise NotImplementedError

    def new_head(self, classes: int) -> nn.Module:
        raise NotImplementedError

    def chain(self) -> list[nn.Module]:
        return [self.normalize, self.flatten, *self.blocks, self.pre_logits, self.head]

    def get_classifier(self) -> nn.Module:
        return self.head

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        self.num_classes = num_classes
        head = self.new_head(num_classes) if num_classes else nn.Identity()
        self.head = head.to(self.normalize.mean).train(self.training)

    def no_weight_decay(self) -> set[str]:
        return set()

    def group_matcher(self, coarse: bool = False) -> dict[str, str]:
        return {"stem": r"^normalize", "blocks": r"^blocks\.(\d+)"}

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.grad_checkpointing = enable

    def check_shape(self, x: Tensor) -> None:
        if x.shape[1:] != (shape := (self.in_chans, *self.img_size)):
            raise UsageError(f"expected a batch of images of shape {shape}, but got {tuple(x.shape)}")

    def _run_blocks(self, x: Tensor, count: int, **relaxation: Any) -> list[Tensor]:
        self.check_shape(x)
        outputs = [self.flatten(self.normalize(x))]
        for block in self.blocks[:count]:
            first, *rest = block.children()
            # Only the first layer is recomputed: a second pass would move the running means twice.
            x = (
                checkpoint(first, outputs[-1], **relaxation)
                if self.grad_checkpointing
                else first(outputs[-1], **relaxation)
            )
            for layer in rest:
                x = layer(x)
            outputs.append(x)
        return outputs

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
        outputs = self._run_blocks(x, last + 1 if stop_early else len(self.blocks))
        maps = [output if output.ndim == 4 else output[..., None, None] for output in (outputs[n + 1] for n in taken)]
        return maps if intermediates_only else (outputs[-1], maps)

    def prune_intermediate_layers(
        self, indices: int | list[int] = 1, prune_norm: bool = False, prune_head: bool = True
    ) -> list[int]:
        taken, last = feature_take_indices(len(self.blocks), indices)
        self.blocks = self.blocks[: last + 1]
        if prune_head:
            self.pre_logits, self.head_hidden_size = nn.Identity(), self.num_features
            self.reset_classifier(0)
        return taken

    def forward_features(self, x: Tensor, **relaxation: Any) -> Tensor:
        return self._run_blocks(x, len(self.blocks), **relaxation)[-1]

    def forward_head(self, x: Tensor, pre_logits: bool = False, **relaxation: Any) -> Tensor:
        x = self.pre_logits(x)
        return x if pre_logits else self.head(x)

    def forward(self, x: Tensor, **relaxation: Any) -> Tensor:
        return self.forward_head(self.forward_features(x, **relaxation), **relaxation)


def config(input_size: tuple[int, int, int], **entries: Any) -> dict[str, Any]:
    """A `pretrained_cfg` that leaves images in [0, 1] and uncropped.

    Without `first_conv`, other channels are an error.
    """
    return {
        "input_size": input_size,
        "fixed_input_size": True,
        "num_classes": 10,
        "mean": (0.0,) * input_size[0],
        "std": (1.0,) * input_size[0],
        "crop_pct": 1.0,
        "interpolation": "bilinear",
        "first_conv": None,
        "classifier": "head",
        **entries,
    }


def _check_fit(state_dict: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
    """timm would load 8 × 8 weights for 4 × 16 images, and after a change of head, weights of any depth."""
    trained, wanted = tuple(model.pretrained_cfg["input_size"]), (model.in_chans, *model.img_size)
    if trained != wanted:
        raise UsageError(f"the weights were trained on images of shape {trained}, and cannot serve {wanted}")
    if odd := sorted(key for key in state_dict.keys() ^ model.state_dict().keys() if not key.startswith("head.")):
        raise UsageError(f"the weights are for a different depth or architecture: only one of the two has {odd[0]}")
    return state_dict


def build(architecture: type[ChainNet], variant: str, pretrained: bool, **kwargs: Any) -> Any:
    device, dtype = kwargs.pop("device", None), kwargs.pop("dtype", None)
    with torch.device(device or torch.get_default_device()):
        model = build_model_with_cfg(
            architecture,
            variant,
            pretrained,
            pretrained_filter_fn=_check_fit,
            feature_cfg={"feature_cls": "getter", "out_indices": None},
            **kwargs,
        )
    return model.to(dtype=dtype)
