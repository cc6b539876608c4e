"""The weights to tune for, as outputs by inputs."""

# The linear layers of Llama 3 8B and Mistral 7B.
USUAL = (4096, 4096), (1024, 4096), (14336, 4096), (4096, 14336)


def of_model(name: str, trust_remote_code: bool) -> list[tuple[int, int]]:
    """Those of the layers that `quantize` would replace. It reads only the model's configuration."""
    from ...hf.streaming.original import Checkpoint  # needs transformers
    from ...models.layer_search import dense_weight, find_layers

    model = Checkpoint(name, trust_remote_code).skeleton()
    weights = (dense_weight(model.get_submodule(names[0])) for names in find_layers(model, [], quantize_head=False))
    return list(dict.fromkeys((len(weight), weight.shape[1]) for weight in weights))
