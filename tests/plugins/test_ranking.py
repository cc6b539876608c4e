import pytest

from bnb_core.plugins import rank
from bnb_core.plugins.cuda.support import Support
from bnb_core.plugins.errors import Unusable

EVERY_TOOLKIT = "11.8 12.0 12.1 12.2 12.3 12.4 12.5 12.6 12.8 12.9 13.0 13.1 13.2"


@pytest.mark.parametrize(
    ("torch_cuda", "expected"),
    [
        ("11.8", "11.8"),
        ("12.0", "12.0 12.1 12.2 12.3 12.4 12.5 12.6 12.8 12.9"),
        ("12.1", "12.1 12.0 12.2 12.3 12.4 12.5 12.6 12.8 12.9"),
        ("12.2", "12.2 12.1 12.0 12.3 12.4 12.5 12.6 12.8 12.9"),
        ("12.3", "12.3 12.2 12.1 12.0 12.4 12.5 12.6 12.8 12.9"),
        ("12.4", "12.4 12.3 12.2 12.1 12.0 12.5 12.6 12.8 12.9"),
        ("12.5", "12.5 12.4 12.3 12.2 12.1 12.0 12.6 12.8 12.9"),
        ("12.6", "12.6 12.5 12.4 12.3 12.2 12.1 12.0 12.8 12.9"),
        ("12.8", "12.8 12.6 12.5 12.4 12.3 12.2 12.1 12.0 12.9"),
        ("12.9", "12.9 12.8 12.6 12.5 12.4 12.3 12.2 12.1 12.0"),
        ("13.0", "13.0 13.1 13.2"),
        ("13.1", "13.1 13.0 13.2"),
        ("13.2", "13.2 13.1 13.0"),
        ("13.3", "13.2 13.1 13.0"),
        ("14.0", ""),
    ],
)
def test_order_with_every_toolkit_on_offer(torch_cuda, expected):
    toolkits = EVERY_TOOLKIT.split()
    assert rank(torch_cuda, toolkits) == rank(torch_cuda, reversed(toolkits)) == expected.split()


@pytest.mark.parametrize(
    ("torch_cuda", "toolkits", "expected"),
    [
        pytest.param("12.4", ["12.6", "12.1", "13.0"], ["12.1", "12.6"], id="lower-before-higher"),
        pytest.param("12.11", ["12.9", "12.10", "12.2"], ["12.10", "12.9", "12.2"], id="numbers-not-text"),
        pytest.param("12.6.3", ["12.8", "12.6"], ["12.6", "12.8"], id="patch-level-ignored"),
        pytest.param("12.8", [], [], id="nothing-on-offer"),
    ],
)
def test_order(torch_cuda, toolkits, expected):
    assert rank(torch_cuda, toolkits) == expected


@pytest.mark.parametrize(
    ("archs", "capability", "expected"),
    [
        pytest.param("80 89", 86, "sm_80", id="lower-minor"),
        pytest.param("80 89", 89, "sm_89", id="nearest-minor"),
        pytest.param("100 120 90a", 103, "sm_100", id="any-order"),
        pytest.param("90 90a", 90, "sm_90a", id="specific-first"),
        pytest.param("90a", 91, "compute_90", id="specific-only-on-its-own"),
        pytest.param("80 90a", 120, "compute_90", id="later-gpu-by-ptx"),
        pytest.param("80 87 120", 89, "sm_80", id="jetson-code-not-for-others"),
        pytest.param("80 87 120", 87, "sm_87", id="jetson"),
        pytest.param("80 120", 87, None, id="jetson-needs-its-own"),
        pytest.param("75 120", 70, None, id="older-gpu"),
        pytest.param("75 120", 80, None, id="major-left-out"),
    ],
)
def test_target_for_a_gpu(archs, capability, expected):
    support = Support("12.8", tuple(archs.split()), 525, "12.0")
    if expected:
        assert str(support.target_for(capability)) == expected
    else:
        with pytest.raises(Unusable, match=f"no code for sm_{capability}"):
            support.target_for(capability)
