"""`evaluate` against the definitions of its figures."""

import copy
import math

import pytest
import torch
from torch import nn

import bnb_core
from models.test_calibrated_transformers import batch, build


def pair(dense, **options):
    return bnb_core.quantize(copy.deepcopy(dense), progress=False, **options), dense


def evaluate(*arguments):
    return bnb_core.evaluate(*arguments, progress=False)


@pytest.mark.parametrize("bits", [4, 8])
@torch.no_grad()
def test_the_figures(device, bits):
    (model, dense), ids = pair(build("llama"), bits=bits, device=device), torch.randint(96, (5, 20))
    found = evaluate(model, dense, ids.split(3))
    ours, exact = model(ids.to(device), labels=ids.to(device)), dense(ids, labels=ids)
    q, p = (torch.distributions.Categorical(logits=each.logits.cpu().double()) for each in (ours, exact))
    assert found.perplexity == pytest.approx(math.exp(ours.loss), rel=1e-4)
    assert found.reference_perplexity == pytest.approx(math.exp(exact.loss), rel=1e-4)
    assert found.kl_divergence == pytest.approx(float(torch.distributions.kl_divergence(p, q).mean()), rel=0.05)
    assert found.top_token_agreement == pytest.approx(float((p.mode == q.mode).float().mean()), abs=0.011)
    assert (found.tokens, found.reference_size) == (100, 4 * dense.num_parameters())
    assert found.size == sum(each.nbytes for each in model.state_dict().values())
    assert all(word in str(found) for word in ("Perplexity", "KL divergence", next(iter(found.layer_errors))))


def test_the_worst_layer_comes_first():
    model, dense = pair(build("gpt2"))
    model.transformer.h[1].mlp.c_fc.weight.data[:1000] = 0
    errors = evaluate(model, dense, [batch("gpt2")]).layer_errors
    assert (len(errors), next(iter(errors))) == (12, "transformer.h.1.mlp.c_fc")
    assert list(errors.values()) == sorted(errors.values(), reverse=True)


@pytest.mark.parametrize("labelled", [False, True], ids=["mask", "labels"])
def test_padding_and_batching_change_nothing(labelled):
    models, ids = pair(build("llama")), torch.randint(96, (2, 16))
    mask = torch.arange(16) < torch.tensor([[16], [3]])
    extra = {"labels": ids.where(mask, -100)} if labelled else {}
    padded = evaluate(*models, [{"input_ids": ids, "attention_mask": mask, **extra}])
    apart = evaluate(*models, [{"input_ids": each, **dict.fromkeys(extra, each)} for each in (ids[:1], ids[1:, :3])])
    plain = evaluate(*models, [ids[:1], ids[1:, :3]])
    for found in padded, apart:
        assert found.perplexity == pytest.approx(plain.perplexity, rel=1e-5)
        assert found.kl_divergence == pytest.approx(plain.kl_divergence, rel=0.01)


@torch.no_grad()
def test_an_encoder_and_decoder_predict_their_labels():
    (model, dense), inputs = pair(build("t5")), batch("t5")
    inputs["labels"][0, 5:] = -100
    found = evaluate(model, dense, [inputs])
    assert (found.tokens, found.perplexity) == (145, pytest.approx(math.exp(model(**inputs).loss), rel=1e-4))


def test_a_classifier_has_no_perplexity_and_keeps_its_mode():
    model, dense = pair(nn.Sequential(nn.Linear(64, 64), nn.Dropout(), nn.Linear(64, 5)))
    found = evaluate(model, dense, [torch.randn(50, 64)])
    assert (found.perplexity, found.tokens, model.training) == (None, 50, True)
    assert 0 < found.kl_divergence < 0.01


def test_bad_arguments():
    model, dense = pair(nn.Linear(64, 8))
    with pytest.raises(ValueError, match="load a second copy"):
        evaluate(model, model, [torch.ones(1, 64)])
    with pytest.raises(ValueError, match="pass the model that was quantized"):
        evaluate(nn.Linear(64, 9), dense, [torch.ones(1, 64)])
    with pytest.raises(ValueError, match="batches is empty"):
        evaluate(model, dense, [])


@pytest.mark.parametrize("answer", [1, 3])
@torch.no_grad()
def test_labels_that_leave_out_a_prompt(answer):
    (model, dense), ids = pair(build("llama")), torch.randint(96, (2, 16))
    inputs = {"input_ids": ids, "labels": ids.where(torch.arange(16) >= 16 - answer, -100)}
    found = evaluate(model, dense, [inputs])
    assert found.perplexity == pytest.approx(math.exp(model(**inputs).loss), rel=1e-4)
    assert found.reference_perplexity == pytest.approx(math.exp(dense(**inputs).loss), rel=1e-4)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_mask_leaves_out_padding_that_has_labels(side):
    models, ids = pair(build("llama")), torch.randint(96, (2, 16))
    mask = torch.arange(16) < torch.tensor([[16], [3]])
    mask = mask.flip(1) if side == "left" else mask
    found = evaluate(*models, [{"input_ids": ids, "attention_mask": mask, "labels": ids}])
    plain = evaluate(*models, [ids[:1], ids[1:, mask[1]]])
    assert (found.tokens, found.perplexity) == (19, pytest.approx(plain.perplexity, rel=1e-5))
    assert found.kl_divergence == pytest.approx(plain.kl_divergence, rel=0.01)


def test_padding_is_no_part_of_a_layers_error():
    models, ids = pair(build("llama")), torch.randint(96, (1, 16))
    padded = evaluate(*models, [{"input_ids": ids, "attention_mask": torch.arange(16)[None] < 3}])
    assert padded.layer_errors == pytest.approx(evaluate(*models, [ids[:, :3]]).layer_errors, rel=1e-3)
