import jax
import pytest


@pytest.fixture(autouse=True, scope="package")
def quick_compilation():
    """These tests compile many tiny fits, and spend far longer on that than on running them."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
