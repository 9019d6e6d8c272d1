import pytest
import torch

from linf_plugins.ops.first_use import no_fallback


@pytest.fixture(scope="module", params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def each_device(request):
    """Make each device the default in turn. A wrong kernel fails the test instead of falling back to the reference."""
    with torch.device(request.param), no_fallback():
        yield


@pytest.fixture(scope="module", autouse=True)
def two_threads():
    """Use two threads, so that the kernels' division of work is tested too."""
    previous = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(previous)
