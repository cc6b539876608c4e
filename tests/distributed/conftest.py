import functools

import pytest

from distributed.ranks import Ranks


@pytest.fixture(scope="session")
def groups(tmp_path_factory):
    """Gives the ranks of a size, a device and a backend."""
    made = []

    @functools.cache
    def group(size, device, backend):
        made.append(Ranks(size, device, backend, tmp_path_factory))
        return made[-1]

    yield group
    for ranks in made:
        ranks.stop()


@pytest.fixture(
    params=[
        pytest.param((2, "cpu", "gloo"), id="cpu"),
        pytest.param((2, "cuda", "gloo"), id="shared_gpu", marks=pytest.mark.gpu),
        pytest.param((1, "cuda", "nccl"), id="nccl", marks=pytest.mark.gpu),
    ]
)
def ranks(request, groups):
    if request.param[1] == "cuda":
        request.getfixturevalue("gpu")
    return groups(*request.param)


@pytest.fixture
def two_ranks(groups):
    return groups(2, "cpu", "gloo")


@pytest.fixture
def four_ranks(groups):
    return groups(4, "cpu", "gloo")
