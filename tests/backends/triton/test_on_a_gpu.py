"""What the conformance suite does not ask of the Triton backend."""

import os
import subprocess
import sys

import pytest
import torch

import bnb_core
import bnb_core.functional as F
from backends.conformance.test_products import four_bit
from bnb_core import optim
from bnb_core.backends import Backend, backend_on, using
from bnb_core.ops.matmul4 import matmul4
from closeness import assert_near
from optim.runs import assert_same, contents, parameters, set_gradients
from triton_plugin import triton_backend

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _served():
    with using(triton_backend(torch.device("cuda", 0)), "cuda"):
        yield


@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (1008, 4544)])
def test_a_real_layer_gives_the_same_sums_every_time(n, k):
    weight, dense = four_bit("cuda", n, k, quant_type="nf4")
    for m in 1, 9, 17, 33, 65, 129:
        x = torch.randn(m, k, device="cuda", dtype=torch.bfloat16)
        first = matmul4(x, weight)
        assert_near(first, x.double() @ dense.T)
        assert all(torch.equal(matmul4(x, weight), first) for _ in range(10))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("transposed", [False, True], ids=["forward", "transposed"])
@pytest.mark.parametrize(("n", "k"), [(200, 576), (67, 96)])
def test_the_plans_of_a_large_weight(n, k, transposed, dtype):
    with using(backend_on(torch.device("cuda", 0)).variants(set())["as a large weight"], "cuda"):
        weight, dense = four_bit("cuda", n, k, quant_type="nf4")
        dense = dense if transposed else dense.T
        bias = torch.randn(dense.shape[1], device="cuda", dtype=dtype) / 4
        for m in 1, 13, 17, 63, 100:
            x = torch.randn(m, len(dense), device="cuda", dtype=dtype)
            assert_near(matmul4(x, weight, bias, transposed), x.double() @ dense + bias)


def test_a_large_weight_is_decoded_in_strips(monkeypatch):
    monkeypatch.setattr("bnb_triton.matmul4._STRIP", 64 * 96)
    weight, dense = four_bit("cuda", 200, 96)
    x, bias = torch.randn(300, 96, device="cuda").half(), torch.randn(200, device="cuda").half()
    assert_near(matmul4(x, weight, bias), x.double() @ dense.T + bias)


def test_many_experts():
    weight, dense = four_bit("cuda", 130, 48, 128)
    experts = torch.randint(130, (700,), device="cuda").sort().values
    starts = torch.bincount(experts, minlength=130).cumsum(0)[:-1].int()
    x = torch.randn(700, 128, device="cuda", dtype=torch.bfloat16)
    assert_near(matmul4(x, weight, None, False, starts), torch.einsum("mnk,mk->mn", dense[experts], x.double()))


@pytest.mark.parametrize("kind", ["nf4", "fp4", "blockwise"])
def test_every_magnitude_of_float32_gives_the_references_bits(kind):
    x = (torch.rand(277, 64).sub(0.5).double() * 2.0 ** torch.arange(-148, 129.0).double()[:, None]).float().cuda()

    def round_trip():
        codes, state = getattr(F, f"quantize_{kind}")(x, blocksize=64)
        return codes, state.absmax, getattr(F, f"dequantize_{kind}")(codes, state).view(torch.int32)

    found = round_trip()
    with using(Backend(), "cuda"):
        torch.testing.assert_close(found, round_trip(), rtol=0, atol=0)


def test_a_graph_replays_a_training_step():
    runs = []
    for is_captured in False, True:
        params = parameters("cuda", torch.bfloat16)
        optimizer, graph = optim.AdamW8bit(params), torch.cuda.CUDAGraph()
        set_gradients(params, 0)
        optimizer.step()
        if is_captured:
            with torch.cuda.graph(graph):
                optimizer.step()
        for _ in range(3):
            graph.replay() if is_captured else optimizer.step()
        runs.append(contents(optimizer))
    assert_same(*runs)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_step_without_a_kernel_refuses_a_capture():
    params = parameters("cuda")
    set_gradients(params, 0)
    (optimizer := optim.RMSprop8bit(params)).step()
    with pytest.raises(RuntimeError, match="cannot be captured"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        optimizer.step()
    optimizer.step()


def test_a_graph_replays_layers_that_it_runs_for_the_first_time():
    model = torch.nn.Sequential(bnb_core.nn.LinearNF4(256, 256), bnb_core.nn.Linear8bitLt(256, 64, True, False, 3.0))
    model.to(torch.bfloat16).cuda().eval()
    x, graph = torch.zeros(3, 256, device="cuda", dtype=torch.bfloat16), torch.cuda.CUDAGraph()
    with torch.no_grad():
        with torch.cuda.graph(graph):
            y = model(x)
        x.normal_(std=5)
        graph.replay()
        assert torch.equal(y, model(x))
    assert "backend triton, plugin triton, kernel few_tokens" in str(bnb_core.explain(model, 3, dtype=torch.bfloat16))


OUTSIDE = """
import torch, bnb_core
from bnb_core.backends import using
from triton_plugin import triton_backend
with using(triton_backend(torch.device("cuda", 0)), "cuda"):
    print(bnb_core.nn.EmbeddingNF4(8, 64).cuda()(torch.tensor([8], device="cuda")))
"""


def test_an_index_outside_the_table_fails():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, "-c", OUTSIDE], env=environment, capture_output=True, text=True)
    assert result.returncode
    assert "outside [0, num_embeddings)" in result.stdout + result.stderr


def test_an_optimized_model_generates_and_trains():
    transformers, peft = pytest.importorskip("transformers", minversion="5.17"), pytest.importorskip("peft")
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=200, **sizes))
    model = bnb_core.quantize(model.to("cuda", torch.float16).eval(), progress=False)
    tokens = torch.randint(3, 200, (2, 40), device="cuda")

    def first_logits():
        options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        return model.generate(tokens, **options).logits[0]

    expected = first_logits()
    bnb_core.optimize(model, compiler=None)
    assert_near(first_logits(), expected, 5e-3)

    from bnb_core.hf import get_peft_model

    model = bnb_core.optimize(get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear")).train())
    optimizer, losses = optim.AdamW8bit([p for p in model.parameters() if p.requires_grad], lr=1e-2), []
    for _ in range(10):
        losses.append(model(tokens, labels=tokens).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < 0.9 * losses[0]
