import pytest
import torch

from linf_plugins.ops.first_use import no_fallback


@pytest.fixture(scope="module", params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def each_device(request):
    """New tensors go to each device in turn. A wrong kernel fails the test, and is not replaced by the reference."""
    with torch.device(request.param), no_fallback():
        yield


@pytest.fixture(scope="module", autouse=True)
def two_threads():
    """The kernels share their work out among threads, and that must be tested too."""
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)
