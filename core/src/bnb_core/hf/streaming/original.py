"""Opens an unquantized checkpoint, and leaves the weights of its blocks on the disk."""

import contextlib
import copy
import functools
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.hooks import remove_hook_from_module
from accelerate.utils import has_offloaded_params
from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from torch import Tensor, nn

from ...models.replay import intercepted, moving_to, substituted
from ..loading import from_pretrained

# The files that go with a model's weights: its settings, tokenizer, chat template and licence.
COMPANIONS = "*.json", "*.txt", "*.model", "*.spm", "*.jinja", "*.tiktoken", "*.codes", "LICENSE*", "NOTICE*"
# The folder of a tokenizer's named chat templates.
TEMPLATES = "additional_chat_templates"
_SCALES = re.compile(r"\.(SCB|absmax|weight_scale\w*)$")


def folder_of(name: str) -> Path:
    """The folder itself, or one with the companions of a model on the hub."""
    folder = Path(name)
    if not folder.is_dir():
        if folder.exists() or folder.is_absolute() or name.startswith(".") or len(folder.parts) > 2:
            raise ValueError(f"{name} is not a folder; pass a model's folder, or its name on the hub")
        try:
            wanted = [*COMPANIONS, "*.py"]
            nested = [f"*/{each}" for each in wanted if each != "*.jinja"]
            folder = Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns=nested))
        except (OSError, ValueError) as error:
            raise ValueError(f"{name} is not a folder, nor a model that the hub gives: {error}") from error
    if (folder / "adapter_config.json").exists():
        raise ValueError(f"{name} holds an adapter; merge it into its model first, with bnb_core.hf.merge")
    if not (folder / "config.json").exists():
        raise ValueError(f"{name} has no config.json; pass a folder that save_pretrained wrote")
    return folder


class Checkpoint:
    """What can be known of a saved model without reading its weights."""

    def __init__(self, name: str, trust_remote_code: bool = False) -> None:
        self.name, self.folder, self.trusted = name, folder_of(name), trust_remote_code
        try:
            self.config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=self.trusted)
        except ValueError as error:
            if "trust_remote_code" not in str(error):
                raise
            raise ValueError(f"{name} needs its own code to run; if you trust it, add --trust-remote-code") from error

    @property
    def is_quantized(self) -> bool:
        return any(getattr(each, "quantization_config", None) for each in (self.config, self.config.get_text_config()))

    def tokenizer(self) -> Any:
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.name, trust_remote_code=self.trusted)
        except ValueError as error:
            raise ValueError(f"Cannot read the tokenizer of {self.name}: {error}") from error
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # transformers makes one up where there is none
            raise ValueError(f"{self.name} has no tokenizer, which text needs; save one into its folder")
        return tokenizer

    def load(self, **options: Any) -> Any:
        """`from_pretrained`, in the class that the model was saved from, and never with made-up weights."""
        # Ours checks a quantized checkpoint's tensors, and needs no meta-package.
        load = (
            functools.partial(from_pretrained, self._loader()) if self.is_quantized else self._loader().from_pretrained
        )
        options["use_kernels"] = False  # transformers would fetch them from the hub, which fails offline
        try:
            model, report = load(
                self.name, dtype="auto", trust_remote_code=self.trusted, output_loading_info=True, **options
            )
        except SafetensorError as error:
            raise OSError(f"Cannot read the weights of {self.name}, or copy some to scratch space: {error}") from error
        if missing := report["missing_keys"]:
            raise ValueError(f"{self.name} lacks {len(missing)} of its model's tensors, such as {min(missing)}")
        if unused := report["unexpected_keys"]:
            if scales := next(filter(_SCALES.search, sorted(unused)), None):
                raise ValueError(
                    f"{self.name} is already quantized, since it has {scales}, but its config does not say so"
                )
            warnings.warn(
                f"{len(unused)} tensors of {self.name}, such as {min(unused)}, are left out: the model that its "
                "config.json describes has no place for them",
                stacklevel=1,
            )
        return model

    def skeleton(self) -> Any:
        """The model on the meta device."""
        loader, config = self._loader(), copy.deepcopy(self.config)
        with torch.device("meta"):
            if issubclass(loader, nn.Module):
                return loader(config)
            return loader.from_config(config, trust_remote_code=self.trusted)

    def _loader(self) -> Any:
        saved = next(iter(self.config.architectures or ()), "")
        for auto, path in getattr(self.config, "auto_map", {}).items() if self.trusted else ():
            if auto.startswith("AutoModel") and path.endswith(f".{saved}"):
                return getattr(transformers, auto)
        auto = "AutoModelForSeq2SeqLM" if self.config.is_encoder_decoder else "AutoModelForCausalLM"
        return getattr(transformers, saved if hasattr(transformers, saved) else auto)


def _places(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, str]]:
    """A `device_map` that leaves the outermost lists of modules on the disk."""
    yield from ((prefix + name, "cpu") for name in module.state_dict() if "." not in name)
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList) and next(child.parameters(), None) is not None:
            yield prefix + name, "disk"
        elif any(isinstance(each, nn.ModuleList) for each in child.modules()):
            yield from _places(child, f"{prefix}{name}.")
        else:
            yield prefix + name, "cpu"


def _keep_in_float32(model: Any, weights: Iterable[Any]) -> None:
    """transformers loads some weights in float32, such as routers, but would round those among offloaded `weights`."""
    dtype = model.config.dtype
    lenient = model._keep_in_fp32_modules if dtype is torch.float16 else None
    strict = model._keep_in_fp32_modules_strict if dtype in (torch.float16, torch.bfloat16) else None
    index: dict[str, Any] = next((each.dataset.index for each in weights), {})
    for key, parameter in model.named_parameters():
        if key in index and any(fnmatchcase(key, f"*{each}*") for each in (*(lenient or ()), *(strict or ()))):
            parameter.data = parameter.data.float()
            if "safetensors_file" in index[key]:  # a copy in scratch space is in float32 already
                index[key]["dtype"] = "float32"


class Original:
    """A `model` whose blocks' parameters are on the meta device, and can be `read` one at a time.

    transformers' own offloading finds them, so it knows every checkpoint's names. Tensors that it has to rearrange,
    such as fused experts, it writes to `scratch`.
    """

    def __init__(self, checkpoint: Checkpoint, scratch: Path) -> None:
        places = dict(_places(checkpoint.skeleton()))
        self._lists = [name for name, place in places.items() if place == "disk"]
        self.model = checkpoint.load(device_map=places, offload_folder=str(scratch))
        offloaded = [(each, each._hf_hook.weights_map) for each in self.model.modules() if has_offloaded_params(each)]
        remove_hook_from_module(self.model, recurse=True)
        for module in self.model.modules():
            vars(module).pop("forward", None)
        vars(self.model).pop("hf_device_map", None)
        _keep_in_float32(self.model, (weights for _, weights in offloaded))
        self._readers = {
            id(parameter): functools.partial(weights.__getitem__, name)
            for module, weights in offloaded
            for name, parameter in module.named_parameters(recurse=False)
        }

    def read(self, tensor: Tensor) -> Tensor:
        """The data of a parameter or a buffer."""
        data: Tensor = self._readers[id(tensor)]() if id(tensor) in self._readers else tensor
        if data.shape != tensor.shape:
            key = next(key for key, each in self.model.named_parameters() if each is tensor)
            raise ValueError(f"{key} has the shape {tuple(data.shape)}, but config.json asks for {tuple(tensor.shape)}")
        return data

    def twin(self) -> Any:
        """A copy of the model that shares its tensors."""
        return copy.deepcopy(self.model, {id(each): each for each in (*self.model.parameters(), *self.model.buffers())})

    @contextlib.contextmanager
    def runnable(self, device: torch.device, *twins: nn.Module) -> Iterator[None]:
        """For a while, the model and its `twins` run on `device`, reading each block whenever it is called."""
        move = moving_to(device)

        def fetch(tensor: Tensor) -> Tensor:
            return self.read(tensor).to(device) if id(tensor) in self._readers else tensor

        def run(block: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            with substituted(block, fetch):
                return forward(*args, **kwargs)

        with contextlib.ExitStack() as stack:
            for model in self.model, *twins:
                stack.enter_context(substituted(model, move))
                stack.enter_context(
                    intercepted([each for name in self._lists for each in model.get_submodule(name).children()], run)
                )
            yield
