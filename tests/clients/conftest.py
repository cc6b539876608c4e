import functools

import pytest

from clients import models, sides
from integration import upstream


@pytest.fixture(scope="session")
def both(tmp_path_factory, pytestconfig):
    """`both(function, *arguments, **variables)` gives our result and upstream's, and runs each job only once."""

    @functools.cache
    def outcome(function, *arguments, **variables):
        folder = tmp_path_factory.mktemp(function.__name__)
        try:
            return sides.compare(function, arguments, variables, folder, upstream.installed(pytestconfig.cache))
        except AssertionError as failure:
            return str(failure)

    def run(function, *arguments, **variables):
        if isinstance(results := outcome(function, *arguments, **variables), str):
            pytest.fail(results, pytrace=False)
        return results

    return run


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """A job's process takes whichever plugins are installed, so the CPU has one case."""
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return request.param


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The folder of a small random Llama."""
    return models.save("llama", tmp_path_factory.mktemp("llama"))
