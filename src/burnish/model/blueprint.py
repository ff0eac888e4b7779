"""What is known of a model without its weights: its config, tokenizer, adapter, limits and stop tokens."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import transformers

from burnish.config.fields import as_list
from burnish.config.schema import Config
from burnish.errors import InputError, summarize
from burnish.model.adapters import read_adapter_settings
from burnish.observe.terminal import note

Heads = Literal["language", "score", "both"]

_NO_LIMIT = 2**31 - 1
PRETRAINING_LENGTH = 1024


@dataclass(frozen=True)
class Adapter:
    path: str
    settings: dict[str, Any]


@dataclass(frozen=True)
class Blueprint:
    path: str  # of the base model, if there is an adapter
    adapter: Adapter | None
    from_scratch: bool
    heads: Heads
    config: Any
    tokenizer: Any
    eos_ids: frozenset[int]
    max_length: int
    trust_remote_code: bool

    @property
    def text_config(self) -> Any:
        return self.config.get_text_config()

    @property
    def vocabulary(self) -> int:
        return self.text_config.vocab_size


@contextmanager
def quiet() -> Iterator[None]:
    """Without Transformers' bars and warnings. We check for ourselves what it warns of."""
    logging = transformers.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


@contextmanager
def loading(path: str) -> Iterator[None]:
    """Turns the libraries' errors into ours."""
    try:
        with quiet():
            yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # the hub's, the tokenizers' and safetensors' errors have no common base
        if "trust_remote_code" in str(error):
            raise InputError(
                f"The model '{path}' has code of its own. Set trust_remote_code=true to run it."
            ) from error
        if "gated repo" in str(error):
            raise InputError(
                f"The model '{path}' is gated. Accept its terms on the hub, and run: hf auth login"
            ) from error
        place = "the folder" if Path(path).exists() else "the hub (there is no such folder)"
        raise InputError(f"Cannot load the model '{path}' from {place}. {summarize(error)}") from error


def find_file(path: str, name: str) -> str | None:
    """A file of a model folder or a hub model."""
    if Path(path).exists():
        return str(Path(path, name)) if Path(path, name).is_file() else None
    with suppress(OSError, ValueError):
        return transformers.utils.cached_file(path, name)
    return None


def model_folder(path: str) -> str:
    """A run folder or a checkpoint stands for the model inside it."""
    folder = Path(path)
    if (folder / "model").is_dir() and not (folder / "config.json").exists():
        return str(folder / "model")
    if (folder / "config.yaml").exists() and not (folder / "config.json").exists():
        raise InputError(f"The run {path} has not finished. Name one of its checkpoints, or resume it.")
    is_config = folder.suffix == ".json" and folder.is_file()
    if not folder.is_dir() and not is_config and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", path):
        raise InputError(f"model: '{path}' is neither a folder nor a hub id.")
    return path


def read_blueprint(config: Config) -> Blueprint:
    named, trust = model_folder(config.model), config.trust_remote_code
    with loading(named):
        file = None if Path(named, "config.json").is_file() else find_file(named, "adapter_config.json")
        adapter = Adapter(named, read_adapter_settings(file)) if file else None
        path = str(adapter.settings["base_model_name_or_path"]) if adapter else named
    with loading(path):
        model_config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=trust)
    if model_config.is_encoder_decoder:
        raise InputError(f"The model '{path}' is an encoder-decoder. Use a decoder-only language model.")
    text_config = model_config.get_text_config()
    own_tokenizer = named if not adapter or find_file(named, "tokenizer_config.json") else path
    tokenizer = read_tokenizer(model_folder(config.tokenizer) if config.tokenizer else own_tokenizer, trust)
    from_scratch = _starts_from_scratch(config, path)
    if from_scratch:
        _fit_to_tokenizer(text_config, tokenizer)
    elif config.tokenizer and len(tokenizer) > text_config.vocab_size:
        raise InputError(f"tokenizer: it has {len(tokenizer)} tokens, and the model only {text_config.vocab_size}.")
    heads: Heads = "language" if config.method != "reward" else "both" if config.lm_coef else "score"
    if heads != "language":
        model_config.num_labels = 1
    eos_ids = _eos_ids(path, text_config, tokenizer, config.rollout.eos_ids)
    max_length = _max_length(text_config, config.max_length)
    if config.method == "pretrain" and not config.max_length:
        max_length = min(max_length, PRETRAINING_LENGTH)
    return Blueprint(path, adapter, from_scratch, heads, model_config, tokenizer, eos_ids, max_length, trust)


def read_tokenizer(path: str, trust: bool) -> Any:
    missing = InputError(f"The model '{path}' has no tokenizer files. Name a folder or hub id with tokenizer=...")
    names = ("*token*", "vocab*", "*.model")
    if Path(path).exists() and not any(file for name in names for file in Path(path).glob(name)):
        raise missing
    with loading(path):
        tokenizer = transformers.AutoTokenizer.from_pretrained(path, trust_remote_code=trust)
    if not tokenizer("a b", add_special_tokens=False)["input_ids"]:
        raise missing
    return tokenizer


def _starts_from_scratch(config: Config, path: str) -> bool:
    weightless = Path(path).exists() and not any(
        f for kind in ("*.safetensors", "*.bin") for f in Path(path).glob(kind)
    )
    if config.method == "pretrain" and weightless and not config.from_scratch:
        note(f"{path} has no weights, so the model starts from random ones.")
    from_scratch = config.from_scratch or (config.method == "pretrain" and weightless)
    if from_scratch and config.lora:
        raise InputError("lora adapts trained weights, and this model starts from random ones. Remove lora.")
    return from_scratch


def _fit_to_tokenizer(text_config: Any, tokenizer: Any) -> None:
    if text_config.vocab_size < len(tokenizer):
        note(f"The model's vocabulary grows from {text_config.vocab_size} to the tokenizer's {len(tokenizer)} tokens.")
        text_config.vocab_size = len(tokenizer)
    text_config.bos_token_id, text_config.eos_token_id = tokenizer.bos_token_id, tokenizer.eos_token_id
    # The pad token's embedding gets no gradient, which a token that is also BOS or EOS needs.
    is_real = tokenizer.pad_token_id in (tokenizer.bos_token_id, tokenizer.eos_token_id)
    text_config.pad_token_id = None if is_real else tokenizer.pad_token_id


def _eos_ids(path: str, text_config: Any, tokenizer: Any, extra: list[int]) -> frozenset[int]:
    if outside := [token for token in extra if token >= text_config.vocab_size]:
        raise InputError(f"rollout.eos_ids: {outside[0]} is not among the model's {text_config.vocab_size} tokens.")
    ids = [*as_list(getattr(text_config, "eos_token_id", None)), tokenizer.eos_token_id, *extra]
    if find_file(path, "generation_config.json"):  # the stop tokens are all that we take from it
        with loading(path):
            ids += as_list(transformers.GenerationConfig.from_pretrained(path).eos_token_id)
    return frozenset(token for token in ids if token is not None and token < text_config.vocab_size)


def _max_length(text_config: Any, wanted: int | None) -> int:
    limit = getattr(text_config, "max_position_embeddings", None) or _NO_LIMIT
    if wanted is None or wanted <= limit:
        return wanted or limit
    if getattr(text_config, "rope_parameters", None):
        note(
            f"max_length {wanted} is beyond the {limit} positions that the model declares; its quality may drop there."
        )
        return wanted
    note(f"The model has only {limit} positions, so max_length is {limit}, not {wanted}.")
    return limit
