"""What is known of a model without its weights: its config, tokenizer, adapter, limits and stop tokens."""

import json
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import transformers

from burnish.config.fields import as_list
from burnish.errors import InputError, summarize
from burnish.model.adapters import Adapter, read_adapter, resolved_lora
from burnish.model.hub import at_commit, find_file, located
from burnish.model.quantization import check_installed
from burnish.model.spec import ModelSpec
from burnish.observe.terminal import logger
from burnish.store.result import base_of, has_model, result_in

_NO_LIMIT = 2**31 - 1
PRETRAINING_LENGTH = 1024
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_WEIGHTS = re.compile(r"(model.*\.safetensors|pytorch_model.*\.bin)(\.index\.json)?")
_ANY_WEIGHTS = re.compile(
    r".*\.(safetensors|bin|pth?|ckpt|distcp|pkl|pdparams|gguf|h5|keras|msgpack|onnx|npz|nemo|weights|index\.json)"
    r"(\.(part|partial|incomplete|crdownload|download|tmp))?"  # a download that broke off
)


@dataclass(frozen=True)
class ModelInfo:
    spec: ModelSpec
    path: str  # of the base model, if there is an adapter
    adapter: Adapter | None
    from_scratch: bool
    config: Any
    tokenizer: Any
    eos_ids: frozenset[int]
    max_length: int
    stored_vocabulary: int  # rows of the embedding in the files at `path`
    new_tokens: range = range(0)  # those of the tokenizer that the weights have not learnt
    processor_files: dict[str, str] = field(default_factory=dict)  # by name, to be saved with the model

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
        raise InputError(_explained(error, path)) from error


def _explained(error: Exception, path: str) -> str:
    if "trust_remote_code" in str(error):
        return f"The model '{path}' has code of its own. Set trust_remote_code=true to run it."
    if "gated repo" in str(error):
        return f"The model '{path}' is gated. Accept its terms on the hub, and run: hf auth login"
    if "above report" not in str(error):
        place = "the folder" if Path(path).exists() else "the hub (there is no such folder)"
        return f"Cannot load the model '{path}' from {place}. {summarize(error)}"
    # Transformers names the weights that it could not join or split only in its hidden log, and in the raising frame.
    reports = (frame.f_locals.get("loading_info") for frame, _ in traceback.walk_tb(error.__traceback__))
    names = sorted({name for report in reports for name in getattr(report, "conversion_errors", ())})
    problem = f"the tensors for {names[0] if names else 'a weight'} are incomplete or have other shapes"
    return f"The model '{path}' does not fit its config.json: {problem}."


def model_folder(path: str, key: str = "model") -> str:
    """A run folder or a checkpoint stands for the model inside it."""
    folder = Path(path)
    if result := result_in(folder):
        return str(result)
    if (folder / "model").is_dir() and not has_model(folder):
        return str(folder / "model")
    is_config = folder.suffix == ".json" and folder.is_file()
    if not folder.is_dir() and not is_config and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(@\S+)?", path):
        raise InputError(f"{key}: '{path}' is neither a folder nor a hub id.")
    return path


def adapter_file(folder: str) -> str | None:
    return None if Path(folder, "config.json").is_file() else find_file(folder, "adapter_config.json")


def read_model_info(spec: ModelSpec) -> ModelInfo:
    named, trust = at_commit(model_folder(spec.path)), spec.trust_remote_code
    with loading(named):
        adapter = read_adapter(named, file) if (file := adapter_file(named)) else None
        path = _base_of(adapter) if adapter else named
    with loading(path):
        model_config = transformers.AutoConfig.from_pretrained(**located(path), trust_remote_code=trust)
    if model_config.is_encoder_decoder:
        raise InputError(f"The model '{path}' is an encoder-decoder. Use a decoder-only language model.")
    text_config = model_config.get_text_config()
    model_tokenizer = named if not adapter or find_file(named, "tokenizer_config.json") else path
    tokenizer_path = model_folder(spec.tokenizer) if spec.tokenizer else model_tokenizer
    tokenizer, stored = read_tokenizer(tokenizer_path, trust), text_config.vocab_size
    _add_tokens(tokenizer, spec.add_tokens)
    from_scratch, new_tokens = _starts_from_scratch(spec, path), range(0)
    if from_scratch:
        _fit_to_tokenizer(text_config, tokenizer)
    else:
        new_tokens = _grow_vocabulary(spec, text_config, tokenizer, adapter, model_tokenizer)
    if spec.heads != "language":
        model_config.num_labels = 1
    if spec.lora:
        spec = replace(spec, lora=resolved_lora(spec.lora, adapter.settings if adapter else None))
    spec = _with_quantization(spec, adapter)
    eos_ids = _eos_ids({path, named, tokenizer_path}, text_config, tokenizer, spec.eos_ids)
    max_length = _max_length(text_config, spec.max_length)
    if spec.pretrains and not spec.max_length:
        max_length = min(max_length, PRETRAINING_LENGTH)
    described = (spec, path, adapter, from_scratch, model_config, tokenizer, eos_ids, max_length)
    return ModelInfo(*described, stored, new_tokens, _processor_files(path))


def _base_of(adapter: Adapter) -> str:
    base = base_of(adapter.path, str(adapter.settings["base_model_name_or_path"]))
    revision = adapter.settings.get("revision")
    return at_commit(f"{base}@{revision}") if revision and not Path(base).exists() else base


def _add_tokens(tokenizer: Any, tokens: tuple[str, ...]) -> None:
    """One that it has already stays as it is, special or not."""
    known = tokenizer.get_added_vocab() if tokens else {}
    if lacking := [token for token in tokens if token not in known]:
        tokenizer.add_tokens([transformers.AddedToken(token, normalized=False) for token in lacking])


def _with_quantization(spec: ModelSpec, adapter: Adapter | None) -> ModelSpec:
    """An adapter that was trained on a quantised base means the same wherever it is loaded."""
    if adapter and adapter.base_quantization:
        check_installed(f"The adapter {adapter.path}, which was trained on a quantised base,")
        if spec.lora and not spec.quantize:
            logger.info(f"The adapter was trained with quantize={adapter.base_quantization}, and goes on with it.")
            return replace(spec, quantize=adapter.base_quantization)
    if spec.quantize:
        check_installed()
    return spec


def read_tokenizer(path: str, trust: bool) -> Any:
    missing = InputError(f"The model '{path}' has no tokenizer files. Name a folder or hub id with tokenizer=...")
    names = ("*token*", "vocab*", "*.model")
    if Path(path).exists() and not any(file for name in names for file in Path(path).glob(name)):
        raise missing
    with loading(path):
        tokenizer = transformers.AutoTokenizer.from_pretrained(**located(path), trust_remote_code=trust)
    if not tokenizer("a b", add_special_tokens=False)["input_ids"]:
        raise missing
    return tokenizer


def _starts_from_scratch(spec: ModelSpec, path: str) -> bool:
    folder = Path(path)
    weightless = folder.exists() and not any(_WEIGHTS.fullmatch(file.name) for file in folder.glob("*"))
    if weightless and not spec.from_scratch:
        files = sorted([*folder.glob("*"), *folder.glob("*/*")])
        if other := next((file for file in files if _ANY_WEIGHTS.fullmatch(file.name)), None):
            raise InputError(
                f"The model '{path}' has {other.relative_to(folder)}, but Burnish reads weights only from "
                "model.safetensors, pytorch_model.bin or their shards. Save them with save_pretrained, "
                "or set from_scratch=true to start from random ones."
            )
    if spec.pretrains and weightless and not spec.from_scratch:
        logger.info(f"{path} has no weights, so the model starts from random ones.")
    from_scratch = spec.from_scratch or (spec.pretrains and weightless)
    if from_scratch and spec.lora:
        raise InputError("lora adapts trained weights, and this model starts from random ones. Remove lora.")
    return from_scratch


def _grow_vocabulary(spec: ModelSpec, text_config: Any, tokenizer: Any, adapter: Adapter | None, folder: str) -> range:
    """Gives every token a row in the embedding, and returns the new tokens. `folder` has the model's own tokenizer."""
    adapted = adapter.vocabulary(text_config.vocab_size) if adapter else None
    rows, needed = adapted or text_config.vocab_size, len(tokenizer)
    # Gemma 3's text models have their family's image token, and some tokenizer classes make up an unknown token.
    unused = {getattr(tokenizer, "image_token_id", None), tokenizer.unk_token_id}
    if needed == rows + 1 and rows in unused - {tokenizer.bos_token_id, tokenizer.eos_token_id}:
        needed = rows
    if needed > rows:
        logger.info(f"The model's vocabulary grows from {rows} to the tokenizer's {needed} tokens.")
        if adapter and adapted and spec.lora:
            raise InputError(
                f"The tokenizer has {needed} tokens, and the adapter {adapter.path} has rows for {rows}. "
                "Merge it first with: burnish export --merge"
            )
    text_config.vocab_size = max(rows, needed)
    # Many embeddings have spare rows, which nothing has trained.
    if spec.lora and (spec.tokenizer or spec.add_tokens) and not adapted:
        with suppress(InputError):
            rows = min(rows, len(read_tokenizer(folder, spec.trust_remote_code)))
    return range(rows, needed)


def _processor_files(path: str) -> dict[str, str]:
    texts = {}
    for name in _PROCESSOR_FILES:
        if file := find_file(path, name):
            with loading(path):
                settings = json.loads(Path(file).read_text(encoding="utf-8-sig"))
                settings.pop("chat_template", None)  # it would hide the one that is saved with the tokenizer
            texts[name] = json.dumps(settings, indent=2)
    return texts


def _fit_to_tokenizer(text_config: Any, tokenizer: Any) -> None:
    if (rows := text_config.vocab_size) < len(tokenizer):
        logger.info(f"The model's vocabulary grows from {rows} to the tokenizer's {len(tokenizer)} tokens.")
        text_config.vocab_size = len(tokenizer)
    text_config.bos_token_id, text_config.eos_token_id = tokenizer.bos_token_id, tokenizer.eos_token_id
    # The pad token's embedding gets no gradient, which a token that is also BOS or EOS needs.
    is_real = tokenizer.pad_token_id in (tokenizer.bos_token_id, tokenizer.eos_token_id)
    text_config.pad_token_id = None if is_real else tokenizer.pad_token_id


def _eos_ids(paths: set[str], text_config: Any, tokenizer: Any, extra: tuple[int, ...]) -> frozenset[int]:
    if outside := [token for token in extra if token >= text_config.vocab_size]:
        raise InputError(f"rollout.eos_ids: {outside[0]} is not among the model's {text_config.vocab_size} tokens.")
    ids = [*as_list(getattr(text_config, "eos_token_id", None)), tokenizer.eos_token_id, *extra]
    for path in paths:
        if file := find_file(path, "generation_config.json"):  # the stop tokens are all that we take from it
            with loading(path):
                ids += as_list(transformers.GenerationConfig.from_pretrained(Path(file).parent).eos_token_id)
    return frozenset(token for token in ids if token is not None and token < text_config.vocab_size)


def _max_length(text_config: Any, wanted: int | None) -> int:
    limit = max(0, getattr(text_config, "max_position_embeddings", None) or 0) or _NO_LIMIT  # XLNet's is -1
    if wanted is None or wanted <= limit:
        return wanted or limit
    if getattr(text_config, "rope_parameters", None):
        logger.info(
            f"max_length {wanted} is beyond the {limit} positions that the model declares; its quality may drop there."
        )
        return wanted
    logger.info(f"The model has only {limit} positions, so max_length is {limit}, not {wanted}.")
    return limit
