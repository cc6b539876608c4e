"""Layers under torch.compile with fullgraph=True."""

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch._guards import TracingContext
from torch.utils.checkpoint import checkpoint

from compile.blocks import EMBEDDINGS, KINDS, WIDTH, assert_agree, block, output_and_gradients, rows

pytestmark = pytest.mark.torch_since("2.8")

FROZEN = ["nf4", "int8"]


@pytest.fixture
def _one_compilation():
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield


@pytest.mark.usefixtures("_one_compilation")
@pytest.mark.parametrize("kind", KINDS)
def test_inductor_compiles_once_for_all_blocks_and_batch_sizes(device, kind):
    for count in 5, 2, 40, 300:
        module, x = block(kind, device), rows(count, device)
        compiled = torch.compile(module, fullgraph=True, dynamic=True)
        assert_agree(output_and_gradients(compiled, module, x), output_and_gradients(module, module, x))


@pytest.mark.usefixtures("_one_compilation")
@pytest.mark.parametrize("kind", EMBEDDINGS)
def test_inductor_compiles_embeddings(device, kind):
    for count in 5, 2, 40:
        table, indices = EMBEDDINGS[kind](50, WIDTH).to(device), torch.randint(50, (count,), device=device)
        assert torch.equal(torch.compile(table, fullgraph=True, dynamic=True)(indices), table(indices))


@pytest.mark.parametrize("kind", FROZEN)
@pytest.mark.parametrize("checkpointed", [False, True], ids=["plain", "checkpointed"])
def test_autocast(device, kind, checkpointed):
    module, x = block(kind, device, torch.float32), rows(5, device, torch.float32)

    def forward(x):
        with torch.autocast(device, torch.bfloat16):
            return checkpoint(module, x, use_reentrant=False) if checkpointed else module(x)

    compiled = torch.compile(forward, fullgraph=True, backend="aot_eager")
    assert_agree(output_and_gradients(compiled, module, x), output_and_gradients(forward, module, x))


@pytest.mark.parametrize("kind", FROZEN)
def test_autocast_around_the_compiled_call(device, kind):
    module, x = block(kind, device, torch.float32), rows(5, device, torch.float32)
    compiled, eager = (
        torch.autocast(device, torch.bfloat16)(lambda x, call=call: call(x))
        for call in (torch.compile(module, fullgraph=True, backend="aot_eager"), module)
    )
    assert_agree(output_and_gradients(compiled, module, x), output_and_gradients(eager, module, x))


def test_autocast_takes_the_place_of_float32(device):
    layer, x = block("nf4", device, torch.float32).up, rows(5, device, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        y = layer(x)
    assert (y.dtype, layer.bias.dtype) == (torch.float32, torch.float32)
    assert not torch.equal(y, layer(x))
    layer.compute_dtype = torch.bfloat16
    assert torch.equal(y, layer(x))


@pytest.mark.parametrize("kind", FROZEN)
@pytest.mark.parametrize("checkpointed", [False, True], ids=["plain", "checkpointed"])
def test_inductor_saves_no_decoded_weight(device, kind, checkpointed):
    module, x, shapes = block(kind, device), rows(5, device), []

    def note(tensor):
        shapes.append(tuple(tensor.shape) if tensor.is_floating_point() else None)
        return tensor

    forward = (lambda x: checkpoint(module, x, use_reentrant=False)) if checkpointed else module
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        found = output_and_gradients(torch.compile(forward, fullgraph=True), module, x)
    assert_agree(found, output_and_gradients(module, module, x))
    assert shapes
    assert not {(WIDTH, 2 * WIDTH), (2 * WIDTH, WIDTH)} & set(shapes)
    if checkpointed:
        assert (5, 2 * WIDTH) not in shapes


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_only_the_activations_would_be_copied_into_a_cuda_graph(kind, dynamic):
    copied = []

    def note(graph, inputs):
        static = TracingContext.get().fw_metadata.static_input_indices
        copied[:] = [each.dim() for index, each in enumerate(inputs) if torch.is_tensor(each) and index not in static]
        return graph

    backend = aot_autograd(fw_compiler=note)
    with torch.no_grad():
        torch.compile(block(kind, "cpu"), fullgraph=True, dynamic=dynamic, backend=backend)(rows(5, "cpu"))
    assert copied == [2]


@pytest.mark.gpu
@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("kind", FROZEN)
@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
def test_reduce_overhead_replays_without_copying_weights(kind, training):
    from torch._inductor.cudagraph_trees import get_manager

    counters.clear()
    module = block(kind, "cuda")
    module(rows(5, "cuda"))  # settles the compute dtype
    compiled = torch.compile(module, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        x = rows(5, "cuda")
        with torch.set_grad_enabled(training):
            results = [output_and_gradients(f, module, x) if training else [f(x).clone()] for f in (compiled, module)]
        assert_agree(*results)
    assert not counters["inductor"]["cudagraph_skips"]
    (forward,) = get_manager(0).get_roots()
    graphs = [forward, *(node for nodes in forward.children.values() for node in nodes)]
    assert len(graphs) == 1 + training
    for graph in graphs:
        assert [graph.reconstructed_inputs[index].shape for index in graph.non_static_input_idx] == [x.shape]
