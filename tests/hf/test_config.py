"""`QuantizationConfig` quantizes while transformers loads."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import bnb_core
from bnb_core.hf import QuantizationConfig
from bnb_core.nn import Experts4bit, Linear4bit, Linear8bitLt
from hf.tiny import SIZES, build, logits, needs_loader


def load(folder, kind, config=None, model_class=AutoModelForCausalLM, **options):
    build(kind).save_pretrained(folder)
    return model_class.from_pretrained(folder, quantization_config=config or QuantizationConfig(), **options)


@needs_loader
@pytest.mark.parametrize("kind", SIZES)
def test_equals_quantize_and_saves(device, tmp_path, kind):
    model, report = load(tmp_path / "dense", kind, device_map=device, output_loading_info=True)
    assert not any(report.values())
    expected = bnb_core.quantize(build(kind), device=device, progress=False)
    assert model.state_dict().keys() == expected.state_dict().keys()
    assert torch.equal(logits(model), logits(expected))
    assert model.hf_quantizer.is_compileable
    model.save_pretrained(tmp_path / "quantized")
    assert torch.equal(
        logits(AutoModelForCausalLM.from_pretrained(tmp_path / "quantized", device_map=device)), logits(model)
    )


@needs_loader
def test_a_format_for_each_pattern(tmp_path):
    formats = {"layers.0.mlp": "fp4", "down_proj": "int8", "?_proj": {"compress_statistics": False}}
    config = QuantizationConfig(blocksize=32, skip="o_proj", formats=formats)
    assert QuantizationConfig.from_dict(json.loads(config.to_json_string())) == config
    model = load(tmp_path / "dense", "llama", config)
    model.save_pretrained(tmp_path / "mixed")
    for each in model, AutoModelForCausalLM.from_pretrained(tmp_path / "mixed"):
        first, second = each.model.layers
        states = [layer.quant_state for layer in (first.mlp.down_proj, second.mlp.up_proj, first.self_attn.q_proj)]
        assert [(state.quant_type, state.blocksize, state.nested) for state in states] == [
            ("fp4", 32, True),
            ("nf4", 32, True),
            ("nf4", 32, False),
        ]
        assert (type(second.mlp.down_proj), type(second.self_attn.o_proj)) == (Linear8bitLt, torch.nn.Linear)
        assert torch.equal(logits(each), logits(model))


@needs_loader
@pytest.mark.parametrize(
    ("options", "message", "quantized"),
    [
        pytest.param({"formats": {"down_proj": "int8"}}, "cannot be int8, so they get 4 bits", True, id="one-stack"),
        pytest.param({"bits": 8}, "cannot be int8, so they stay unquantized", False, id="int8"),
        pytest.param({"formats": {"dowm_proj": "fp4"}}, "No layer to quantize matches", True, id="misspelt"),
    ],
)
def test_a_format_that_cannot_apply_warns(tmp_path, options, message, quantized):
    with pytest.warns(UserWarning, match=message):
        model = load(tmp_path, "mixtral", QuantizationConfig(**options))
    assert isinstance(model.model.layers[0].mlp.experts, Experts4bit) == quantized


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 3}, "bits"),
        ({"bits": 8, "quant_type": "fp4"}, "applies only to bits=4"),
        ({"compute_dtype": "half-ish"}, "compute_dtype"),
        ({"formats": {"mlp": "int4"}}, "format of 'mlp'"),
        ({"formats": {"mlp": {"block": 32}}}, "option of a format"),
        ({"formats": {"mlp": {"blocksize": 48}}}, "blocksize"),
    ],
)
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        QuantizationConfig(**options)


@needs_loader
def test_a_new_head_is_trainable(tmp_path):
    model = load(tmp_path, "llama", model_class=AutoModelForSequenceClassification, num_labels=3)
    assert type(model.score) is torch.nn.Linear
    assert model.score.weight.requires_grad
    assert isinstance(model.model.layers[0].mlp.up_proj, Linear4bit)


@needs_loader
def test_a_weight_of_the_wrong_shape_is_named(tmp_path):
    build("llama").save_pretrained(tmp_path)
    tensors, key = load_file(tmp_path / "model.safetensors"), "model.layers.1.mlp.up_proj.weight"
    save_file({**tensors, key: tensors[key].t().contiguous()}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=rf"Cannot quantize {key}. Its shape is \(128, 256\)"):
        AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=QuantizationConfig())


@needs_loader
def test_one_dense_weight_is_held_at_a_time(tmp_path, monkeypatch):
    import weakref

    seen, alive, original = [], [], bnb_core.nn.params4.quantize_4bit

    def counting(weight, *args, **kwargs):
        alive.append(sum(each() is not None for each in seen))
        seen.append(weakref.ref(weight.untyped_storage()))
        return original(weight, *args, **kwargs)

    monkeypatch.setattr(bnb_core.nn.params4, "quantize_4bit", counting)
    load(tmp_path, "mixtral", dtype=torch.bfloat16)  # the cast copies each weight out of its file
    assert alive == [0] * 12


@needs_loader
def test_device_map_counts_quantized_sizes(tmp_path):
    dense = sum(parameter.nbytes for parameter in build("mixtral").parameters())
    options = {"device_map": "auto", "max_memory": {"cpu": int(0.3 * dense)}, "offload_folder": tmp_path / "offload"}
    model = load(tmp_path / "dense", "mixtral", **options)
    model.save_pretrained(tmp_path / "quantized")
    for each in model, AutoModelForCausalLM.from_pretrained(tmp_path / "quantized", **options):
        assert all(isinstance(layer.mlp.experts, Experts4bit) for layer in each.model.layers)
        assert not any(parameter.is_meta for parameter in each.parameters())


def split_map(first, second):
    return dict.fromkeys(
        ("model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head", "model.layers.0"), first
    ) | {"model.layers.1": second}


@needs_loader
def test_weights_on_the_disk_stay_unquantized(tmp_path):
    options = {"device_map": split_map("cpu", "disk"), "offload_folder": tmp_path / "offload"}
    with pytest.warns(UserWarning, match="7 weights on the disk"):
        model = load(tmp_path / "dense", "qwen2", **options)
    assert torch.equal(logits(model), logits(bnb_core.quantize(build("qwen2"), skip="layers.1", progress=False)))
    bnb_core.quantize(build("mixtral"), progress=False).save_pretrained(tmp_path / "quantized")
    with pytest.raises(ValueError, match=r"puts model\.layers\.1\..* on the disk"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "quantized", **options)


@needs_loader
@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "formats"), [("gpt_oss", {}), ("qwen2", {"down_proj": "int8"})])
def test_layers_mapped_to_the_cpu_are_quantized_and_visit_the_gpu(gpu, tmp_path, kind, formats):
    config = QuantizationConfig(formats=formats)
    expected = logits(load(tmp_path / "dense", kind, config, device_map=0))
    model = load(tmp_path / "dense", kind, config, device_map=split_map(0, "cpu"))
    model.save_pretrained(tmp_path / "quantized")
    for each in model, AutoModelForCausalLM.from_pretrained(tmp_path / "quantized", device_map=split_map(0, "cpu")):
        for _ in range(2):
            torch.testing.assert_close(logits(each), expected, atol=2e-2, rtol=0)
        assert not any(parameter.is_cuda for parameter in each.model.layers[1].parameters())


def test_an_old_transformers_gets_advice(tmp_path, monkeypatch):
    build("llama").save_pretrained(tmp_path)
    monkeypatch.setattr(bnb_core.hf.quantizer.transformers, "__version__", min(transformers.__version__, "4.57.6"))
    with pytest.raises(ImportError, match=r"transformers 5\.17 or later.*bnb_core\.quantize"):
        AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=QuantizationConfig())
