import pytest

from backends.cuda.products import ROUTES, routed


@pytest.fixture(params=ROUTES)
def route(gpu, request):
    return routed(gpu, request.param)
