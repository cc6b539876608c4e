"""Small saved models, and text in their vocabulary."""

import random

import torch
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSeq2SeqLM,
    PreTrainedTokenizerFast,
)

from hf import tiny

WORDS = [*["the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog", "in", "the", "café"], "naïve"]
TEMPLATE = "{% for each in messages %}{{ each.role }} {{ each.content }}</s>{% endfor %}"
_OTHERS = {
    "t5": (AutoModelForSeq2SeqLM, {"d_model": 64, "d_ff": 128, "num_layers": 2, "decoder_start_token_id": 0}),
    "bert": (AutoModelForMaskedLM, {"hidden_size": 96, "intermediate_size": 128, "num_hidden_layers": 2}),
    "gemma4_text": (
        AutoModelForCausalLM,
        {
            "hidden_size": 64,
            "intermediate_size": 64,
            "vocab_size_per_layer_input": 96,
            "num_hidden_layers": 4,
            "num_kv_shared_layers": 2,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
        },
    ),
    # It has linear layers outside its blocks, as every model with a vision tower does.
    "opt": (
        AutoModelForCausalLM,
        {"hidden_size": 96, "ffn_dim": 64, "num_hidden_layers": 2, "word_embed_proj_dim": 64},
    ),
}


def lines(count=130):
    generator = random.Random(0)
    return [" ".join(generator.choices(WORDS, k=9)) for _ in range(count)]


def tokenizer():
    """Every stray character, such as a carriage return, is a token."""
    vocabulary = dict.fromkeys(["<unk>", "<s>", "</s>", "\n", "user", "assistant", *WORDS])
    inner = Tokenizer(models.WordLevel({word: index for index, word in enumerate(vocabulary)}, "<unk>"))
    inner.pre_tokenizer = pre_tokenizers.Split(Regex(r"\w+|[^ ]"), "removed", invert=True)
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=inner, unk_token="<unk>", bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def save(kind, folder):
    if kind in _OTHERS:
        torch.manual_seed(0)
        model = _OTHERS[kind][0].from_config(AutoConfig.for_model(kind, vocab_size=96, **_OTHERS[kind][1]))
    else:
        model = tiny.build(kind)
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder
