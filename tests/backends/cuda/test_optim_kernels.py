"""What only a GPU shows of an optimizer step."""

import pytest
import torch

from optim.runs import assert_same, contents, flat, make, parameters, set_gradients, train

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("name", ["AdamW8bit", "LAMB32bit"])
def test_a_step_neither_waits_nor_needs_a_temporary(name):
    plain = torch.nn.Parameter(torch.ones(1 << 22, device="cuda"))
    strided = torch.nn.Parameter(torch.ones(2048, 2048, device="cuda").t())
    optimizer = make(name, [plain, strided])
    plain.grad, strided.grad = torch.ones_like(plain), torch.ones_like(strided)
    optimizer.step()
    plain.data = plain.data.clone()  # which makes the table anew
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - before < plain.nbytes / 100


def test_more_than_two_billion_elements():
    count = 2**31 + 2**20 + 1
    if torch.cuda.mem_get_info()[0] < 8 * count:
        pytest.skip("needs 17 GB of GPU memory")
    large = torch.nn.Parameter(torch.zeros(count, dtype=torch.bfloat16, device="cuda"))
    large.grad = torch.zeros_like(large)
    small = torch.nn.Parameter(large.detach()[2**31 :].clone())
    set_gradients([small], 0)
    large.grad[2**31 :] = small.grad
    optimizer = make("AdamW8bit", [large, small])
    optimizer.step()
    optimizer.step()
    assert_same(flat([large[2**31 :]]), flat([small]))
    assert small.any()
    assert not large[: 2**21].any()
    del optimizer, large
    torch.cuda.empty_cache()


@pytest.mark.parametrize("key", ["qmap1", "qmap2"])
def test_a_cta_that_goes_on_to_other_codebooks_rebuilds_its_tables(key, gpu, monkeypatch):
    def run():
        optimizer = make("AdamW8bit", params := parameters("cuda", shapes=[(4096,)] * 60))
        train(optimizer, [0])
        for p in params[::7]:
            optimizer.state[p][key] = torch.linspace(-1 if key == "qmap1" else 0, 1, 256, device="cuda")
        train(optimizer, [1])
        return contents(optimizer)

    one_each = run()
    monkeypatch.setattr(gpu, "multiprocessors", 1)
    assert_same(run(), one_each)
