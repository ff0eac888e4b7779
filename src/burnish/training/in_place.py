"""Jobs on a model or a tokenizer that the caller has loaded. A run keeps its copies of them in `inputs/`."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

from burnish.config.schema import Config
from burnish.errors import BurnishError, InputError
from burnish.model.portable import os_errors
from burnish.model.user_model import UserModel, checked_tokenizer, tokenizer_digest
from burnish.store.checkpoints import list_checkpoints
from burnish.store.files import new_folder, remove_folder
from burnish.store.result import INPUTS, result_in
from burnish.training.inputs import refuse_output_in_model
from burnish.training.run_folder import RunFolder
from burnish.training.start import run_training
from burnish.training.trainer import Outcome

Write = Callable[[Path], Any]
Copy = Callable[[str, Write], str]  # from a folder's name and what fills it, to its path

# For each model that runs have trained: from a run's folder and the digest that it left, to the one that it began with.
_starts: WeakKeyDictionary[Any, dict[tuple[str, str], str]] = WeakKeyDictionary()


@dataclass(frozen=True)
class _Follower:
    given: UserModel

    def on_init_end(self, *_: Any, model: Any, **others: Any) -> None:
        self.given.follow(model)


def user_model(config: Config, model: Any, tokenizer: Any) -> UserModel:
    if config.revision or config.from_scratch:
        raise InputError("revision and from_scratch are for a model's name, and this model is loaded. Remove them.")
    if config.lm_coef:
        raise InputError("lm_coef trains two heads, and a loaded model has one. Pass the model's name.")
    scores, tokenizer = config.method == "reward", tokenizer if tokenizer is not None else config.tokenizer
    return UserModel.checked(model, tokenizer, scores=scores, trust_remote_code=config.trust_remote_code)


def implied_keys(config: Config, given: UserModel) -> dict[str, Any]:
    """What the model's own state asks for, where `config` does not say."""
    switches = ("gradient_checkpointing", "activation_checkpointing")  # Transformers is renaming it
    recomputes = any(vars(module).get(name) for module in given.model.modules() for name in switches)
    keys: dict[str, Any] = {"recompute": True} if recomputes else {}
    keys |= {"lora.dropout": given.adapter.lora_dropout} if given.adapter else {}
    keys = {key: value for key, value in keys.items() if not config.was_given(key)}
    frozen = [name for name, weight in given.model.named_parameters() if not weight.requires_grad]
    return keys | ({"freeze": [*config.freeze, *frozen]} if frozen and not (given.adapter or config.lora) else {})


def train_in_place(config: Config, given: UserModel, callbacks: Sequence[Any]) -> Outcome:
    """The model ends with the weights that the run's name stands for."""
    if not config.save:
        raise InputError("A loaded model gets its trained weights from the run folder, so save cannot be false.")
    if given.adapter and (config.add_tokens or not config.lora):
        raise InputError("A PEFT model's adapter is trained as it is, so lora cannot be None, nor add_tokens be set.")
    folder, saved = _open(config)
    digest, known = given.digest(), _starts.setdefault(given.model, {})
    start = known.get((config.output, digest), digest) if saved else digest
    if saved and folder.record().kept.get("model") != start:
        raise InputError(
            f"{config.output} holds a run that began with another model or tokenizer. Choose another output, start "
            f"again with afresh=True, or resume it without them: burnish.train({config.output!r}, data=...)"
        )
    is_alone = not (config.parallel.needs_group or config.cluster.address)
    before, is_finished = _newest_files(folder), False
    try:
        with _copies_in(folder) as copy, given.set_aside():
            path = _copy_model(given, start, copy)
            config = config.updated({"model": saved.model if saved else path, "tokenizer": None})
            outcome = run_training(config, [*([_Follower(given)] if is_alone else []), *callbacks])
        is_finished = outcome.step is not None
        return outcome
    finally:
        has_trained = _newest_files(folder) not in (before, None)
        if (is_finished or has_trained) and (result := result_in(folder.path)):
            given.take(result)
            known[config.output, given.digest()] = start


def train_with_tokenizer(config: Config, tokenizer: Any, callbacks: Sequence[Any]) -> Outcome:
    tokenizer = checked_tokenizer(tokenizer)
    folder, saved = _open(config)
    digest = tokenizer_digest(tokenizer)
    if saved and folder.record().kept.get("tokenizer") != digest:
        raise InputError(f"{config.output} holds a run with another tokenizer. Choose another output, or afresh=True.")
    with _copies_in(folder) as copy:
        path = copy(digest, tokenizer.save_pretrained)
        return run_training(config.updated({"tokenizer": saved.tokenizer if saved else path}), callbacks)


@contextmanager
def with_copies(config: Config, model: Any, tokenizer: Any) -> Iterator[Config]:
    """For a job that trains nothing: `config` with temporary copies of whichever of the two is not None."""
    with ExitStack() as stack:
        if model is not None or tokenizer is not None:
            _refuse_own_ranks()
            place = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="burnish-")))
        if model is not None:
            given = user_model(config, model, tokenizer)
            stack.enter_context(given.set_aside())
            path = _copy_model(given, "copy", lambda name, write: _copy(place / name, write))
            config = config.updated({"model": path, "tokenizer": None})
        elif tokenizer is not None:
            config = config.updated({"tokenizer": _copy(place / "copy", checked_tokenizer(tokenizer).save_pretrained)})
        yield config


def _open(config: Config) -> tuple[RunFolder, Config | None]:
    """Refuses an unusable output before anything is written to it."""
    _refuse_own_ranks()
    refuse_output_in_model(config)
    folder = RunFolder(config.output)
    return folder, folder.run_to_continue(config)


def _newest_files(folder: RunFolder) -> dict[str, str] | None:
    checkpoints = list_checkpoints(folder.checkpoints)
    return checkpoints[-1].files if checkpoints else None


def _refuse_own_ranks() -> None:
    if "TORCHELASTIC_RUN_ID" in os.environ or dist.is_initialized():
        raise InputError(
            "Under torchrun every process has loaded a model or tokenizer of its own, and they may differ. Pass names, "
            "or start the script with plain python and set parallel, so that Burnish starts the ranks."
        )


def _copy_model(given: UserModel, name: str, copy: Copy) -> str:
    def write_adapter(draft: Path) -> None:
        base_name = hashlib.sha256(name.encode()).hexdigest()[:12]
        given.save_adapter(draft, given.published_base() or copy(base_name, given.save_base))

    return copy(name, write_adapter if given.adapter else given.save_base)


def _copy(path: Path, write: Write) -> str:
    try:
        if not path.is_dir():
            with os_errors(path), new_folder(path) as draft:
                write(draft)
    except OSError as error:
        raise BurnishError(f"Writing a copy of the model to {path.parent} failed: {error}.") from error
    return str(path)


@contextmanager
def _copies_in(folder: RunFolder) -> Iterator[Copy]:
    """A copy goes again if the run fails before it has recorded it."""
    made: list[Path] = []

    def copy(name: str, write: Write) -> str:
        if not (path := folder.path / INPUTS / name).is_dir():
            made.append(path)
        return _copy(path, write)

    try:
        yield copy
    finally:
        for path in made:
            if path.name not in folder.record().kept.values():
                remove_folder(path)
