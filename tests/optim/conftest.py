import warnings

import pytest

from bnb_core.optim import GlobalOptimManager


@pytest.fixture(autouse=True)
def manager():
    GlobalOptimManager.get_instance().initialize()
    warnings.filterwarnings("ignore", "Paged optimizers need")
    yield GlobalOptimManager.get_instance()
    GlobalOptimManager.get_instance().initialize()
