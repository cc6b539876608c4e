import functools

import pytest

from integration import causal_lm


@pytest.fixture(scope="package")
def shared_model():
    """Loads each model once. A test that changes one must copy it first."""
    load = functools.cache(causal_lm.load)
    yield load
    load.cache_clear()
