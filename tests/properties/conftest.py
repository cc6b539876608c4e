from plugins.conftest import install as install
from plugins.conftest import site as site
