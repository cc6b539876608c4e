"""Models that read a linear layer's weight themselves compute what their dequantized copies do."""

import copy

import pytest
import torch
import transformers

import bnb_core
import bnb_core.hf
from bnb_core.models import direct_reads
from bnb_core.nn.quantized_module import QuantizedModule
from hf.tiny import needs_loader

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
TOKENS = torch.arange(3, 35).view(2, 16)
T5 = {"d_model": 64, "d_ff": 128, "d_kv": 16, "num_layers": 1, "num_heads": 4, "vocab_size": 64}
WAVES = {"conv_dim": [32] * 7, "num_conv_pos_embeddings": 16, "layerdrop": 0.0, "apply_spec_augment": False}
PATCHES = {"pixel_attention_mask": torch.ones(1, 16), "spatial_shapes": torch.tensor([[4, 4]])}
# Each model's config and inputs, by what it does with a weight.
MODELS = {
    "rescales": ("RwkvModel", {"hidden_size": 64, "num_hidden_layers": 2, "vocab_size": 64, "rescale_every": 1}, {}),
    "joins": ("MobileBertForMaskedLM", {**SIZES, "vocab_size": 64, "embedding_size": 32}, {}),
    "indexes": (
        "LayoutLMv3Model",
        {**SIZES, "vocab_size": 64, "coordinate_size": 8, "shape_size": 16, "visual_embed": False},
        {"bbox": torch.arange(128).view(2, 16, 4)},
    ),
    "multiplies": (
        "WavLMForXVector",
        {**SIZES, **WAVES, "tdnn_dim": [32] * 5},
        {"input_values": torch.arange(8000.0).sin()[None]},
    ),
    "casts": ("Siglip2VisionModel", SIZES, {"pixel_values": torch.arange(12288.0).sin().view(1, 16, 768), **PATCHES}),
    "casts-unless-int8": ("LongT5EncoderModel", T5, {}),
}
# Every column is an outlier, so int8 layers do not round their input.
FORMATS = [pytest.param({}, id="nf4"), pytest.param({"bits": 8, "threshold": 1e-12}, id="int8")]


def build(case):
    name, config, inputs = MODELS[case]
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    return kind(kind.config_class(**config)), (
        {"input_ids": TOKENS} if kind.main_input_name == "input_ids" else {}
    ) | inputs


def assert_same(model, reference, inputs):
    for training in (False, True):
        results = []
        for each in (model, reference):
            torch.manual_seed(0)
            results.append(each.train(training)(**inputs)[0].detach())
        assert (results[0] - results[1]).norm() < 1e-4 * results[1].norm()


@pytest.mark.parametrize("options", FORMATS)
@pytest.mark.parametrize("case", MODELS)
def test_computes_what_its_dequantized_copy_does(case, options):
    model, inputs = build(case)
    bnb_core.quantize(model, progress=False, **options)
    assert any(isinstance(each, QuantizedModule) for each in model.modules())
    assert_same(model, bnb_core.dequantize(copy.deepcopy(model)), inputs)


@needs_loader
@pytest.mark.parametrize("options", FORMATS)
@pytest.mark.parametrize("case", ["rescales", "casts-unless-int8"])
def test_loading_keeps_the_same_layers(tmp_path, case, options):
    model, inputs = build(case)
    model.save_pretrained(tmp_path / "dense")
    bnb_core.quantize(model, progress=False, **options).save_pretrained(tmp_path / "quantized")
    config = bnb_core.hf.QuantizationConfig(**options)
    for loaded in (
        type(model).from_pretrained(tmp_path / "dense", quantization_config=config, device_map="cpu"),
        bnb_core.hf.from_pretrained(type(model), tmp_path / "quantized", device_map="cpu"),
    ):
        assert list(map(type, loaded.modules())) == list(map(type, model.modules()))
        assert_same(loaded, model, inputs)


@pytest.mark.parametrize("options", FORMATS)
@pytest.mark.parametrize("on", ["cpu", "meta"])
def test_a_state_dict_that_has_such_layers_quantized_loads(on, options, monkeypatch):
    """The first release quantized them."""
    with monkeypatch.context() as patch:
        patch.setattr(direct_reads, "_COMPUTED_WITH", {})
        old = bnb_core.quantize(build("rescales")[0], progress=False, **options)
    with torch.device(on):
        new = copy.deepcopy(bnb_core.quantize(build("rescales")[0], progress=False, **options))
    assert isinstance(old.blocks[0].attention.output, QuantizedModule)
    new.load_state_dict(old.state_dict(), assign=on == "meta")
    assert type(new.blocks[0].attention.output) is torch.nn.Linear
    assert_same(new, bnb_core.dequantize(old), {"input_ids": TOKENS})


def test_int8_codes_without_their_scales_are_not_taken_for_weights():
    model = bnb_core.quantize(build("rescales")[0], bits=8, progress=False)
    codes = {"blocks.0.attention.output.weight": torch.ones(64, 64, dtype=torch.int8)}
    with pytest.raises(ValueError, match=r"blocks\.0\.attention\.output\.weight: SCB is missing"):
        model.load_state_dict(codes, strict=False)


def test_a_layer_that_works_in_int8_is_kept_only_from_4_bits():
    for bits, kind in ((4, torch.nn.Linear), (8, bnb_core.nn.Linear8bitLt)):
        model = bnb_core.quantize(build("casts-unless-int8")[0], bits=bits, progress=False)
        assert type(model.encoder.block[0].layer[1].DenseReluDense.wo) is kind


def test_a_subclass_keeps_its_own_layer_and_not_others_of_that_name():
    class JevForDecision(torch.nn.ModuleDict):
        pass

    class Subclass(JevForDecision):
        pass

    inner = torch.nn.ModuleDict({"proj": torch.nn.Linear(64, 64)})
    model = Subclass({"proj": torch.nn.Linear(64, 64), "proj_2": torch.nn.Linear(64, 64), "inner": inner})
    bnb_core.quantize(model, progress=False)
    assert [name for name, each in model.named_modules() if type(each) is torch.nn.Linear] == ["proj"]


def test_transformers_rebuilds_a_buffer_in_floating_point(tmp_path):
    config = transformers.Swinv2Config(embed_dim=32, depths=[1], num_heads=[2], image_size=32, window_size=4)
    model = bnb_core.quantize(transformers.Swinv2Model(config), progress=False)
    model.save_pretrained(tmp_path)
    loaded = transformers.Swinv2Model.from_pretrained(tmp_path, device_map="cpu", dtype=torch.float32)
    torch.testing.assert_close(dict(loaded.named_buffers()), dict(model.named_buffers()))
