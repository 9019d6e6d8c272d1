"""A certifiable model as a graph of torch's own operations."""

from torch import fx, nn

from ..certification.propagation import certifiable_layers
from ..certification.rules import plain_copy
from ..layers.plain import PlainDistance
from ..models.normalized import unwrap_model
from ..utils.errors import UsageError
from ..utils.modules import preserve_modes


def exportable_layers(model: nn.Module) -> list[nn.Module]:
    """Those that a proof would bound, of a model in evaluation mode."""
    try:
        return certifiable_layers(model)
    except UsageError as error:
        raise UsageError(f"only a model that can be proved can be exported; {error}") from error


def traced(model: nn.Module, neurons_at_once: int) -> fx.GraphModule:
    model = unwrap_model(model)
    with preserve_modes(model):
        exportable_layers(model.eval())
        plain = plain_copy(model)
    for layer in plain.modules():
        if isinstance(layer, PlainDistance):
            layer.neurons_at_once = neurons_at_once
    try:
        return fx.symbolic_trace(plain).eval()
    except fx.proxy.TraceError as error:
        raise UsageError(f"a layer that a plugin has added cannot be traced by torch.fx: {error}") from error


def to_plain_torch(model: nn.Module) -> nn.Module:
    """A copy of a certifiable model at inference, made of torch's own operations. It takes any batch size.

    Saved with `torch.save` or `torch.export`, it loads without this package. It is far slower than the kernels.

    Args:
        model: A model that `certify` can prove. It is left as it is.

    Returns:
        A `torch.fx.GraphModule`. For plain and convolutional ℓ∞-dist nets its logits are the model's, bit for bit.

    Example:
        >>> model = timm.create_model("linf_dist_tiny", width=32).eval()
        >>> images = torch.rand(3, 1, 28, 28)
        >>> torch.equal(linf_plugins.to_plain_torch(model)(images), model(images))
        True
    """
    return traced(model, PlainDistance.neurons_at_once)
