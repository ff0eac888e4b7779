"""A model and a tokenizer that the caller has loaded. A job reads copies of them from a folder, as it reads any other.

So the caller's objects are never patched, and references, resuming and other processes need nothing of their own.
"""

import copy
import hashlib
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from safetensors.torch import save_file

from burnish.config.fields import as_list
from burnish.errors import InputError
from burnish.model.info import loading, quiet, read_model_info, read_tokenizer
from burnish.model.loading import assemble
from burnish.model.networks import auto_class
from burnish.model.plain_copy import plain_copy
from burnish.model.spec import ModelSpec
from burnish.observe.terminal import logger, muted

# Settings of a config that change nothing in what a job computes.
_INCIDENTAL = {"dtype", "use_cache", "architectures", "transformers_version", "id2label", "label2id", "pad_token_id"}


def tokenizer_digest(tokenizer: Any) -> str:
    return _digest([sorted(tokenizer.get_vocab().items()), tokenizer.chat_template, tokenizer.special_tokens_map])


def checked_tokenizer(tokenizer: Any) -> Any:
    """A processor stands for its tokenizer."""
    found = getattr(tokenizer, "tokenizer", tokenizer)
    if not isinstance(found, transformers.PreTrainedTokenizerBase):
        raise InputError(f"tokenizer: expected a name, a folder or a tokenizer, not a {type(tokenizer).__name__}.")
    return found


@dataclass(frozen=True)
class UserModel:
    model: Any  # of Transformers, or PEFT's wrapper of one
    tokenizer: Any
    scores: bool  # whether the method needs a score head in place of a language head
    trust_remote_code: bool

    @classmethod
    def checked(cls, model: Any, tokenizer: Any, *, scores: bool, trust_remote_code: bool) -> Self:
        """`tokenizer` may be a name, or None for the one that the model was published with."""
        is_peft = hasattr(model, "get_base_model") and hasattr(model, "peft_config")
        if not is_peft and not isinstance(model, transformers.PreTrainedModel):
            kinds = "a name, a folder, a Transformers model or a PEFT model"
            raise InputError(f"model: expected {kinds}, not a {type(model).__name__}. Unwrap it if it is compiled.")
        if tokenizer is None or isinstance(tokenizer, str | Path):
            if not (name := tokenizer or model.name_or_path):
                raise InputError("The model was not loaded from files, so pass its tokenizer as tokenizer=...")
            tokenizer = read_tokenizer(str(name), trust_remote_code)
        given = cls(model, checked_tokenizer(tokenizer), scores, trust_remote_code)
        given._check_weights()
        if is_peft:
            given._check_adapter()
        given._check_architecture()
        return given

    @property
    def adapter(self) -> Any:
        """PEFT's config, if the model has an adapter."""
        return None if isinstance(self.model, transformers.PreTrainedModel) else self.model.active_peft_config

    def _base(self) -> Any:
        """Without the adapter, on the caller's weights."""
        return plain_copy(self.model).unload() if self.adapter else plain_copy(self.model)

    def _check_weights(self) -> None:
        if getattr(self.model.config, "quantization_config", None):
            raise InputError('model: it is quantised. Pass its name instead, with quantize="nf4" and lora.')
        if any(weight.is_meta or type(weight) is not torch.nn.Parameter for weight in self.model.parameters()):
            raise InputError("model: its weights are offloaded or sharded. Pass its name instead, and set parallel.")

    def _check_adapter(self) -> None:
        names = self.model.active_adapters
        if self.adapter.peft_type != "LORA" or len(names) != 1:
            raise InputError("model: a PEFT model needs exactly one active adapter, and that must be LoRA.")
        if any(getattr(module, "merged", False) for module in self.model.modules()):
            raise InputError("model: its adapter is merged. Call unmerge_adapter() or merge_and_unload() first.")
        weights = dict(self.model.named_parameters())
        trained = {name for name, weight in weights.items() if weight.requires_grad}
        own = {name for name in weights if names[0] in name.split(".")}
        if trained and trained != own:
            raise InputError(
                "model: a PEFT model's whole adapter is trained, and nothing else, but requires_grad says otherwise "
                f"for {min(trained ^ own)}. Choose the weights with target_modules and modules_to_save."
            )
        unused = {getattr(self.tokenizer, "image_token_id", None), self.tokenizer.unk_token_id}
        if set(range(self.model.get_input_embeddings().weight.shape[0], len(self.tokenizer))) - unused:
            raise InputError("The tokenizer has new tokens. Call resize_token_embeddings before get_peft_model.")

    def _check_architecture(self) -> None:
        """Burnish builds the network from its config, so nothing else of the caller's code would run."""
        base = self._base()
        auto = auto_class(base.config, scores=self.scores)
        with torch.device("meta"), loading(base.name_or_path):
            stock = auto.from_config(copy.deepcopy(base.config), trust_remote_code=self.trust_remote_code)
        if type(base).__name__ != type(stock).__name__:
            raise InputError(
                f"model: this method needs a {type(stock).__name__}, not a {type(base).__name__}. "
                f"Load it with {auto.__name__}{' and num_labels=1' * self.scores}, or pass its name."
            )
        if changed := _layers(base) ^ _layers(stock):
            raise InputError(
                f"model: {min(changed)[0]} is not as its config describes it, and Burnish runs stock models. "
                "For LoRA, pass the model that get_peft_model returns."
            )
        if patched := next((name for name, module in self.model.named_modules() if _is_patched(module)), None):
            logger.warning(f"the model runs without the hooks and patches that it has, as on {patched}.")

    def digest(self) -> str:
        """Of all that a job reads. An untrained adapter changes nothing, so its random half does not count."""
        tensors = self.model.state_dict()
        if not any(tensor.any() for name, tensor in tensors.items() if ".lora_B." in name):
            tensors = {name: tensor for name, tensor in tensors.items() if ".lora_A." not in name}
        raw = ((name, tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy()) for name, tensor in tensors.items())
        checksums = {name: zlib.crc32(content.data) for name, content in raw}
        config = {name: value for name, value in self.model.config.to_diff_dict().items() if name not in _INCIDENTAL}
        return _digest([checksums, config, self.adapter and self.adapter.to_dict(), tokenizer_digest(self.tokenizer)])

    def published_base(self) -> str | None:
        """The name that the adapter's base was loaded from, if that still gives the same network."""
        base = self._base()
        with suppress(Exception), quiet():  # whatever keeps it from loading, a copy will do
            stored = type(base).from_pretrained(base.name_or_path, dtype=base.dtype)
            ours, theirs = base.state_dict(), stored.state_dict()
            names = [name for name in ours if not name.startswith("score.")]  # which the adapter holds
            configs = [network.config.to_diff_dict() for network in (base, stored)]
            differing = {key for config in configs for key in config if configs[0].get(key) != configs[1].get(key)}
            if differing <= _INCIDENTAL and all(torch.equal(ours[name].cpu(), theirs[name]) for name in names):
                folder = Path(base.name_or_path)
                return str(folder.absolute()) if folder.exists() else base.name_or_path
        return None

    def save_base(self, folder: Path) -> None:
        """The whole model, if it has no adapter."""
        base = self._base()
        settings = getattr(base, "generation_config", None)
        base.generation_config = settings and transformers.GenerationConfig()  # it loads some that it refuses to save
        with quiet():
            base.save_pretrained(folder)
        if settings:
            settings.to_json_file(folder / "generation_config.json", use_diff=True)
        self.tokenizer.save_pretrained(folder)

    def save_adapter(self, folder: Path, base: str) -> None:
        import peft

        name = self.model.active_adapters[0]
        tensors = peft.get_peft_model_state_dict(self.model, adapter_name=name, save_embedding_layers=False)
        copies = {key: tensor.to("cpu", copy=True).contiguous() for key, tensor in tensors.items()}
        save_file(copies, folder / "adapter_model.safetensors", {"format": "pt"})
        settings = copy.copy(self.adapter)
        settings.base_model_name_or_path = base
        settings.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """On the host, to leave the device to the run. Afterwards every tensor is as it was, whatever `follow` did."""
        tensors = [*self.model.parameters(), *self.model.buffers()]
        originals = [(tensor, tensor.device, tensor.data.cpu()) for tensor in tensors]
        try:
            for tensor, _, value in originals:
                tensor.data = value
            torch.cuda.empty_cache()  # the run plans by the memory that is free
            yield
        finally:
            for tensor, device, value in originals:
                tensor.data = value.to(device)

    def follow(self, trained: Any) -> None:
        """Shares the weights of the network in training, for functions that use the caller's model meanwhile."""
        ours, theirs = ({**dict(m.named_parameters()), **dict(m.named_buffers())} for m in (self.model, trained))
        if ours.keys() == theirs.keys() and all(tensor.is_floating_point() for tensor in trained.parameters()):
            for name, tensor in ours.items():
                tensor.data = theirs[name].data

    def take(self, result: Path) -> None:
        """The trained weights, in the model's own types, with the tokens and the template that they were trained on."""
        heads: Any = "score" if self.scores else "language"
        with muted():
            info = read_model_info(ModelSpec(str(result), heads=heads, trust_remote_code=self.trust_remote_code))
        if self.adapter:
            import peft

            tensors = peft.load_peft_weights(str(result), device="cpu")
            peft.set_peft_model_state_dict(self.model, tensors, self.model.active_adapters[0])
        else:
            network = assemble(info, torch.float32)[0]  # with the adapter merged, if the run made one
            if info.vocabulary != self.model.config.get_text_config().vocab_size:
                with quiet():
                    self.model.resize_token_embeddings(info.vocabulary, mean_resizing=False)
            self.model.load_state_dict(network.state_dict())
        added = sorted(info.tokenizer.added_tokens_decoder.items())
        self.tokenizer.add_tokens([token for number, token in added if number >= len(self.tokenizer)])
        self.tokenizer.chat_template = info.tokenizer.chat_template
        if not self.scores:
            settings = self.model.generation_config
            declared = [token for token in as_list(settings.eos_token_id) if token is not None]
            if missing := sorted(info.eos_ids - set(declared)):
                settings.eos_token_id = declared + missing


def _digest(value: Any) -> str:
    text = json.dumps(value, sort_keys=True, default=lambda item: sorted(item) if isinstance(item, set) else str(item))
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _layers(network: Any) -> set[tuple[str, str]]:
    kinds = {(name, type(module).__name__) for name, module in network.named_modules(remove_duplicate=False)}
    return kinds | {(name, str(weight.shape)) for name, weight in network.named_parameters(remove_duplicate=False)}


def _is_patched(module: Any) -> bool:
    """By anyone but the libraries that loaded it."""
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    is_foreign = any(not str(getattr(hook, "__module__", "")).startswith(("transformers", "peft")) for hook in hooks)
    return is_foreign or ("forward" in vars(module) and not hasattr(module, "_hf_hook"))
