import pytest

from linf_plugins.ops.first_use import no_fallback


@pytest.fixture(scope="module", autouse=True)
def on_the_real_kernels():
    """A wrong kernel must fail these tests, and not be replaced by the reference."""
    with no_fallback():
        yield
