import functools

import pytest

from integration import causal_lm


@pytest.fixture(scope="package")
def shared_model():
    """Loads each model once. A test that changes one must copy it first."""
    load = functools.cache(causal_lm.load)
    yield load
    load.cache_clear()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Whole jobs are slow, so a CPU runs each once. The CPU plugin serves those that run in a process of their own."""
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return request.param
