import pytest
import torch

from linf_plugins.ops.first_use import no_fallback


@pytest.fixture(scope="module", params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def each_device(request):
    """New tensors go to each device in turn. A wrong kernel fails the test, and is not replaced by the reference."""
    with torch.device(request.param), no_fallback():
        yield
