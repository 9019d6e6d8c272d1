"""One pyramid for all images, which climbs the training step's own gradient (Chiang et al., arXiv 2312.16339)."""

from torch import Tensor, distributed

from ...attacks import Pyramid
from ...utils.errors import UsageError


class UniversalPyramid:
    def __init__(self) -> None:
        self.levels: list[Tensor] = []
        """Shaped by the first batch."""
        self.gradient: Tensor | None = None
        """Of the loss, with respect to the pixels, summed over the backward passes since the last ascent."""

    def apply(self, pyramid: Pyramid, images: Tensor) -> Tensor:
        """The perturbed images. Their gradient is collected when a loss on them is backpropagated."""
        zeros = pyramid.zeros(images[:1])
        self.levels = [level.to(images) for level in self.levels] or zeros
        if [level.shape for level in self.levels] != [level.shape for level in zeros]:
            raise UsageError(
                f"the universal pyramid was learned for images of another size than {tuple(images.shape[1:])}"
            )
        perturbed, passes = pyramid.apply(images, self.levels)

        def collect(gradient: Tensor) -> None:
            total = (gradient * passes).sum(0, keepdim=True)
            self.gradient = total if self.gradient is None else self.gradient + total

        perturbed.requires_grad_().register_hook(collect)
        return perturbed

    def ascend(self, pyramid: Pyramid, shared: bool) -> None:
        """One sign step. If it is `shared`, all processes take the same."""
        if self.gradient is None:
            return
        if shared:
            distributed.all_reduce(self.gradient)
        self.levels = pyramid.ascend(self.levels, self.gradient.to(self.levels[0]))
        self.gradient = None

    def state(self) -> dict[str, Tensor]:
        pending = {} if self.gradient is None else {"pyramid_gradient": self.gradient}
        return {f"pyramid.{n}": level for n, level in enumerate(self.levels)} | pending

    def load_state(self, state: dict[str, Tensor]) -> None:
        self.levels = [tensor for name, tensor in state.items() if name.startswith("pyramid.")]
        self.gradient = state.get("pyramid_gradient")
