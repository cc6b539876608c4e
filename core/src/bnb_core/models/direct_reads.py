"""The linear layers of torch, transformers and diffusers whose weight a model reads, so that it must stay as it is."""

from collections.abc import Iterator

from torch import nn

# Names that mean the same in every family: in Mamba's mixer, Gemma 3n's AltUp, the indexer of sparse attention, and
# the tables of LayoutLM's relative positions.
_NAMES = frozenset({
    "dt_proj", "correction_coefs", "prediction_coefs", "weights_proj", "rel_pos_bias", "rel_pos_x_bias",
    "rel_pos_y_bias",
})  # fmt: skip

# The rest are by the class of a module that has them. These compute with the weight, or change it.
_COMPUTED_WITH = {
    "_AceStepResidualFSQ": ("project_in", "project_out"),
    "ConditionalDetrMHAttentionMap": ("k_proj",),
    "DabDetrMHAttentionMap": ("k_linear",),
    "DetrMHAttentionMap": ("k_proj",),
    "HunyuanDiTAttentionPool": ("q_proj", "k_proj", "v_proj", "c_proj"),
    "LongcatFlashTopkRouter": ("classifier",),
    "LSHSelfAttention": ("query_key", "value"),
    "MaskFormerDetrMHAttentionMap": ("k_proj",),
    "MiniMaxH3AudioCausalAttention": ("qkv",),
    "MobileBertLMPredictionHead": ("dense", "decoder"),
    "NeoMMEForMaskedLM": ("unembedding_projection",),
    "RwkvBlock": ("attention.output", "feed_forward.value"),
    "TDNNLayer": ("kernel",),
    "WavLMAttention": ("q_proj", "k_proj", "v_proj", "out_proj"),
}
# These cast an input to the weight's dtype, or, as Swin does, a buffer that is rebuilt while the model loads.
_CAST_TO = {
    "AnyFlowDualTimestepTextImageEmbedding": ("delta_embedder",),
    "AnyFlowDualTimestepTextImageEmbeddingCausal": ("delta_embedder",),
    "AudioLDM2ProjectionModel": ("projection", "projection_1"),
    "Blip2ForImageTextRetrieval": ("itm_head", "text_projection", "vision_projection"),
    "Blip2TextModelWithProjection": ("text_projection",),
    "Blip2VisionModelWithProjection": ("vision_projection",),
    "CohereAsrV2AlignmentHead": ("word_timestamp_head",),
    "ColModernVBertForRetrieval": ("embedding_proj_layer",),
    "ColPaliForRetrieval": ("embedding_proj_layer",),
    "ColQwen2ForRetrieval": ("embedding_proj_layer",),
    "Cosmos3EdgeVisionEmbeddings": ("patch_embedding",),
    "ErgoDecoderLayer": ("self_attn.o_proj",),
    "Ernie4_5_VLMoePatchEmbed": ("proj",),
    "EsmFold2AtomEncoder": ("atom_linear",),
    "EsmFold2ConfidenceHead": ("pae_head",),
    "EsmFold2DiffusionConditioning": ("noise_proj", "pair_proj"),
    "EsmFold2DiffusionModule": ("coords_linear",),
    "EsmFold2InputEmbedder": ("token_bonds",),
    "EsmFold2LanguageModelEncoder": ("pair_proj",),
    "EsmFold2Model": ("distogram_head",),
    "EsmFold2MSAEncoder": ("embed",),
    "EsmFold2RelativePositionEncoding": ("embed",),
    "GradiumPhononTTSModel": ("audio_latent_proj", "audio_prompt_proj"),
    "GraniteSpeech5Encoder": ("input_linear",),
    "ImageProjection": ("image_embeds",),
    "JevForDecision": ("proj",),
    "LiquidCodecDecoderModel": ("quantizer_out_proj",),
    "Molmo3PatchPositionEmbedding": ("proj",),
    "MuseGlimmerVisionPatchEmbedder": ("patch_embedding",),
    "MuseSparkVisionPatchEmbedder": ("patch_embedding",),
    "NeoMMEMultiVectorHead": ("proj",),
    "PocketTTSModel": ("audio_latent_proj", "audio_prompt_proj"),
    "Siglip2VisionEmbeddings": ("patch_embedding",),
    "Swin2SRSelfAttention": ("continuous_position_bias_mlp",),
    "Swinv2SelfAttention": ("continuous_position_bias_mlp",),
    "UniSpeechForPreTraining": ("project_q",),
    "Wav2Vec2ConformerForPreTraining": ("project_q",),
    "Wav2Vec2ForPreTraining": ("project_q",),
}
# These cast the input of their `wo` to its weight's dtype, unless that is int8.
_CAST_UNLESS_INT8 = frozenset({
    "Kosmos2_5VisionMlp", "LongT5DenseActDense", "Pix2StructTextDenseGatedActDense", "Pix2StructVisionMlp",
    "SwitchTransformersDenseActDense",
})  # fmt: skip


def read_directly(name: str, module: nn.Module, bits: int) -> Iterator[nn.Module]:
    """The module, or those inside it, that would stop working with weights of that width."""
    if isinstance(module, nn.MultiheadAttention):
        yield module.out_proj
    if name.rpartition(".")[2] in _NAMES:
        yield module
    for kind in (base.__name__ for base in type(module).__mro__):
        paths = _COMPUTED_WITH.get(kind) or _CAST_TO.get(kind) or ()
        if bits == 4 and kind in _CAST_UNLESS_INT8:
            paths = ("wo",)
        if starts := tuple(f"{path}." for path in paths):
            yield from (inner for path, inner in module.named_modules() if f"{path}.".startswith(starts))
