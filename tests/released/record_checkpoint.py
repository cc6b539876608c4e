"""Records the current version of the `bnb_core` checkpoint format: `python -m released.record_checkpoint`, from tests/.

The files in a version's folder never change afterwards.
"""

from pathlib import Path

from peft import LoraConfig
from safetensors.torch import save_file

import bnb_core
import bnb_core.hf
from bnb_core.hf.description import VERSION
from hf.tiny import build, logits

if __name__ == "__main__":
    folder = Path(__file__).parent / f"checkpoint{VERSION}"
    folder.mkdir()
    # Its experts are transposed and have biases.
    model = build("gpt_oss", hidden_size=64, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    bnb_core.quantize(model, skip="self_attn")
    bnb_core.quantize(model, skip="o_proj", quant_type="fp4", blocksize=32, compress_statistics=False)
    bnb_core.quantize(model, bits=8, threshold=0)
    model.save_pretrained(folder / "model")
    results = {"model": logits(model)}
    model = bnb_core.hf.get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    model.save_pretrained(folder / "adapter")
    (folder / "adapter" / "README.md").unlink()
    save_file(results | {"adapter": logits(model)}, folder / "logits.safetensors")
