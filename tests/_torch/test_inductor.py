import pytest
import torch

pytestmark = pytest.mark.torch_since("2.8")


@pytest.mark.parametrize(("changing", "expected"), [(None, False), (0, False), (2, True)])
def test_only_a_changing_length_counts_for_attention(changing, expected):
    from bnb_core._torch.inductor import attends_over_any_length

    def attend(x):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x)

    found, x = [], torch.randn(3, 2, 9, 8, requires_grad=True)
    if changing is not None:
        torch._dynamo.mark_dynamic(x, changing)
    torch.compiler.reset()
    torch.compile(
        lambda x: torch.utils.checkpoint.checkpoint(attend, x, use_reentrant=False),
        backend=lambda traced, inputs: found.append(attends_over_any_length(traced)) or traced,
    )(x)
    assert found == [expected]
