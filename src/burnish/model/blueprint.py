"""What is known of a model without its weights: its config, tokenizer, limits and stop tokens."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from burnish.config.schema import Config
from burnish.config.sections import as_list
from burnish.errors import InputError, summarize
from burnish.observe.terminal import note

_NO_LIMIT = 2**31 - 1


@dataclass(frozen=True)
class Blueprint:
    path: str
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
def loading(path: str) -> Iterator[None]:
    """Quiets Transformers, whose warnings we check for ourselves, and turns its errors into ours."""
    logging = transformers.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # the hub's, the tokenizers' and safetensors' errors have no common base
        if "trust_remote_code" in str(error):
            raise InputError(
                f"The model '{path}' has code of its own. Set trust_remote_code=true to run it."
            ) from error
        place = "the folder" if Path(path).exists() else "the hub (there is no such folder)"
        raise InputError(f"Cannot load the model '{path}' from {place}. {summarize(error)}") from error
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def model_folder(path: str) -> str:
    """A run folder or a checkpoint stands for the model inside it."""
    folder = Path(path)
    if (folder / "model").is_dir() and not (folder / "config.json").exists():
        return str(folder / "model")
    if (folder / "config.yaml").exists() and not (folder / "config.json").exists():
        raise InputError(f"The run {path} has not finished. Name one of its checkpoints, or resume it.")
    if not folder.is_dir() and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", path):
        raise InputError(f"model: '{path}' is neither a folder nor a hub id.")
    return path


def read_blueprint(config: Config) -> Blueprint:
    path, trust = model_folder(config.model), config.trust_remote_code
    with loading(path):
        model_config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=trust)
        tokenizer = transformers.AutoTokenizer.from_pretrained(path, trust_remote_code=trust)
        text_config = model_config.get_text_config()
        eos = [*as_list(getattr(text_config, "eos_token_id", None)), tokenizer.eos_token_id]
        with suppress(OSError):  # the stop tokens are all that we take from this file, and it is optional
            eos += as_list(transformers.GenerationConfig.from_pretrained(path).eos_token_id)
    if not tokenizer("a b", add_special_tokens=False)["input_ids"]:
        raise InputError(f"The model '{path}' has no tokenizer files. Save its tokenizer into the same folder.")
    if model_config.is_encoder_decoder:
        raise InputError(f"The model '{path}' is an encoder-decoder. Use a decoder-only language model.")
    if outside := [token for token in config.rollout.eos_ids if token >= text_config.vocab_size]:
        raise InputError(f"rollout.eos_ids: {outside[0]} is not among the model's {text_config.vocab_size} tokens.")
    eos_ids = frozenset(t for t in [*eos, *config.rollout.eos_ids] if t is not None and t < text_config.vocab_size)
    return Blueprint(path, model_config, tokenizer, eos_ids, _max_length(text_config, config.max_length), trust)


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
