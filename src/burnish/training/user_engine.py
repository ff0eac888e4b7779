"""`burnish.Engine`: the parts that the built-in methods run on, for a loop of your own."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from burnish.algorithms.models import policy_spec
from burnish.config.loading import flatten, load_config, merge, validate
from burnish.config.sections import Rollout
from burnish.data.conversation import Conversation
from burnish.data.errors import RowError, Unusable
from burnish.data.groups import Group, Ids, TokenSequence
from burnish.data.messages import to_messages
from burnish.data.template import Template
from burnish.engine.model_engine import ModelEngine
from burnish.engine.passes import Loss, Metrics
from burnish.engine.step import optim_step
from burnish.errors import InputError
from burnish.model.hardware import choose_hardware, settle_heap, tf32_products
from burnish.model.info import read_model_info
from burnish.model.memory import MemoryEstimate
from burnish.objectives.terms import Objective, Outputs, TokenResults
from burnish.parallel.mesh import Mesh, arranged, using
from burnish.parallel.torchrun import needs_torchrun_group, torchrun_group
from burnish.rollout.schedule import TRAINING
from burnish.sampling.sampler import Sampler
from burnish.seeds import seed_of
from burnish.store.files import new_folder, remove_files
from burnish.store.result import has_model
from burnish.training.inputs import with_results
from burnish.training.ranks import device_type_for, filled_layout
from burnish.training.resuming import prompted_as

_SAMPLING = (
    *("group_size", "max_new_tokens", "min_new_tokens", "temperature"),
    *("top_p", "top_k", "repetition_penalty", "stop"),
)
_KEYS = (
    *("model", "tokenizer", "from_scratch", "trust_remote_code", "lora", "max_length", "seed"),
    *("revision", "add_tokens", "quantize", "freeze"),
    *("system_prompt", "chat_template", "template_kwargs", "template_date"),
    *("device", "precision", "tf32", "forward", "recompute", "micro_tokens", "parallel"),
    *(f"optim.{key}" for key in ("lr", "betas", "eps", "weight_decay", "no_decay", "clip", "loss_scale")),
    *(f"rollout.{key}" for key in ("cache_tokens", "eos_ids", *_SAMPLING)),
)
_STATE = "optimizer.pt"

PromptLike = str | Sequence[Mapping[str, Any]] | Sequence[int]


class Engine(ExitStack):
    """Under torchrun, every rank makes the same calls with the same arguments, and gets the same results."""

    def __init__(self, **keys: Any) -> None:
        super().__init__()
        for key in flatten(merge(keys)):
            if not any(f"{key}.".startswith(f"{allowed}.") for allowed in _KEYS):
                raise InputError(f"Engine takes no key '{key}', only those on the model, its devices and AdamW.")
        config = load_config({"data": "none", "rl.baseline": "none"}, keys=keys)
        config = self._config = with_results(prompted_as(config, config.model))
        layout, self._mesh = config.parallel, Mesh()
        if needs_torchrun_group():
            self.enter_context(
                torchrun_group(device_type_for(config, int(os.environ["LOCAL_WORLD_SIZE"])), layout.timeout)
            )
        elif layout.needs_group and not dist.is_initialized():
            raise InputError(f"parallel: start the script with torchrun --nproc-per-node={layout.ranks}.")
        if layout.needs_group or "TORCHELASTIC_RUN_ID" in os.environ:
            with arranged(layout := filled_layout(layout)) as self._mesh:
                pass  # the mesh is current only during this engine's calls
        info, hardware = read_model_info(policy_spec(config)), choose_hardware(config.device, config.precision)
        self._template, self.tokenizer = Template(info.tokenizer, config.prompting, info.eos_ids), info.tokenizer
        self._memory = self._mesh.world.gather(MemoryEstimate.of(info, hardware, layout, samples=True))[0]
        self._engine = ModelEngine(replace(info, eos_ids=self._template.stop_ids), hardware, info.max_length, 1, layout)
        self._reference: Reference | None = None
        self._load(None)

    def _load(self, folder: Path | None) -> None:
        with self._running(seeded=0):
            self._engine.load(folder).scaler = None
            self._optimizer = self._engine.optimizer(self._config.optim)
        self._sampler: Sampler | None = None
        self._steps, self._losses = 0, list[float]()  # of each `forward_backward` since the last step
        settle_heap(self._engine.hardware)

    @contextmanager
    def _running(self, seeded: int | str | None = None) -> Iterator[None]:
        """New weights and LoRA's dropout draw as in a run with this seed. The caller's generators are left alone."""
        with using(self._mesh), tf32_products(self._config.tf32), self._engine.hardware.replayed_randomness():
            if seeded is not None:
                torch.manual_seed(seed_of(self._config.seed, seeded))
            yield
        self._engine.trace.take()  # nobody reads it

    def _sized(self, engine: ModelEngine, groups: Sequence[Group]) -> ModelEngine:
        if not all(isinstance(group, Sequence) and group for group in groups):
            raise InputError("Each group should be a list of one or more sequences, as in [[first], [second]].")
        longest = max((len(self._in_vocabulary(sequence.ids)) for group in groups for sequence in group), default=0)
        if longest > engine.longest:
            raise InputError(f"A sequence has {longest} tokens, and max_length is {engine.longest}.")
        engine.micro_tokens = self._config.micro_tokens or self._memory.micro_tokens(longest)
        return engine

    def _in_vocabulary(self, ids: Ids) -> Ids:
        if len(ids) and not 0 <= ids.min() <= ids.max() < self._engine.info.vocabulary:
            raise InputError(f"Token ids should be from 0 to {self._engine.info.vocabulary - 1}.")
        return ids

    def _ids(self, prompt: PromptLike) -> Ids:
        if len(prompt) and not isinstance(prompt[0], str | Mapping):
            return self._in_vocabulary(np.asarray(prompt, np.int32))
        with _as_input_error():
            return self._template.prompt_ids(Conversation(to_messages(prompt)))

    def encode(self, prompt: str | Sequence[Mapping[str, Any]], completion: str, score: float = 0.0) -> TokenSequence:
        """A prompt and its completion as SFT and DPO would train on them."""
        with _as_input_error():
            messages = to_messages(prompt)
            chat = Conversation([*messages, {"role": "assistant", "content": completion}])
            [sequence] = self._template.dialogue(chat, len(messages))
        return replace(sequence, score=score)

    def sample(self, prompts: Sequence[PromptLike], *, seed: int | None = None, **settings: Any) -> list[Group]:
        """A group for each text, chat or list of token ids. `seed` is by default the number of the coming step."""
        if isinstance(prompts, str):
            raise InputError("sample takes a list of prompts. Put this one in a list.")
        if unknown := settings.keys() - set(_SAMPLING):
            raise InputError(f"sample takes no '{min(unknown)}'. It takes seed, {', '.join(_SAMPLING)}.")
        rollout, ids = validate(Rollout, self._config.rollout.model_dump() | settings), list(map(self._ids, prompts))
        if not all(0 < len(prompt) < self._engine.longest for prompt in ids):
            raise InputError(f"A prompt is empty, or fills max_length={self._engine.longest}.")
        with self._running():
            cache_tokens = rollout.cache_tokens or self._memory.cache_tokens()
            self._sampler = self._sampler or Sampler(self._engine.model, self._template, cache_tokens)
            stream = self._config.seed, TRAINING, self._steps + 1 if seed is None else seed
            sequences = [sample.as_sequence() for sample in self._sampler.complete(ids, rollout, stream)]
        return [sequences[start : start + rollout.group_size] for start in range(0, len(sequences), rollout.group_size)]

    def forward(
        self, groups: Sequence[Group], *, temperature: float = 1.0, entropy: bool = False
    ) -> list[TokenResults]:
        """Without gradients, for each sequence in turn."""
        with self._running():
            return self._sized(self._engine, groups).forward(groups, Outputs(entropy=entropy, temperature=temperature))

    def forward_backward(
        self,
        groups: Sequence[Group],
        objective: Objective,
        *,
        temperature: float = 1.0,
        entropy: bool = True,
        whole_groups: bool = True,
        skip: Collection[TokenSequence] = (),
    ) -> Metrics:
        """Adds the gradient of the objective's loss over these groups, and returns its terms and `loss`."""
        loss = Loss(objective, Outputs(entropy=entropy, temperature=temperature), whole_groups, set(skip))
        engine, step = self._sized(self._engine, groups), self._steps + 1
        with self._running(seeded=f"{step}/{len(self._losses)}" if self._losses else step), torch.enable_grad():
            try:
                metrics = engine.forward_backward(groups, loss)
            except BaseException:  # some micro-batches have added their gradients, and others have not
                self._optimizer.clear()
                self._losses.clear()
                raise
        self._losses.append(metrics["loss"])
        return metrics

    def optim_step(self, lr: float | None = None) -> Metrics:
        """AdamW on the gradients so far. A step whose loss or gradient is not finite is skipped, and says so."""
        with self._running():
            update = optim_step({self._optimizer: self._config.optim.lr if lr is None else lr}, sum(self._losses))
        self._steps, self._losses = self._steps + 1, []
        return update.metrics | {"skipped": int(not update.applied)}

    def reference(self) -> "Reference":
        """The starting policy, frozen. It is loaded once, and under LoRA takes no memory."""
        with self._running():
            self._reference = self._reference or Reference(self, self._engine.reference())
        return self._reference

    def save(self, folder: str | PathLike[str]) -> None:
        """A Hugging Face folder, with the optimizer's state beside the weights. It replaces an earlier save there."""
        path, ranks, scaler = Path(folder), self._mesh.world, self._engine.scaler
        with self._running(), ExitStack() as finishing:
            earlier = ranks.once(lambda: _files_of_earlier_save(path))
            draft = ranks.once(lambda: finishing.enter_context(new_folder(path)))
            self._engine.save(draft)
            state = {"optimizer": self._optimizer.state(draft / "optimizer"), "steps": self._steps}
            state["scaler"] = scaler and (scaler.value, scaler.good_steps)
            ranks.wait()
            files = [file.relative_to(draft).as_posix() for file in draft.rglob("*") if file.is_file()]
            ranks.once(lambda: torch.save(state | {"files": [*files, _STATE]}, draft / _STATE))
            ranks.once(lambda: remove_files(path, earlier))
            ranks.once(finishing.close)

    def load(self, folder: str | PathLike[str]) -> None:
        """Takes up the weights and the optimizer's state that `save` wrote. The reference stays the starting policy."""
        if not (file := Path(folder, _STATE)).is_file():
            raise InputError(f"{folder} was not written by Engine.save. To start from it, give it as model.")
        if file.with_name("adapter_config.json").is_file() != bool(self._config.lora):
            raise InputError(
                f"{folder} was saved {'without' if self._config.lora else 'with'} lora. Use the same keys."
            )
        state = torch.load(file, map_location="cpu")
        self._load(file.parent)
        self._reference = None if self._config.lora else self._reference  # an adapter's shares the old network
        with self._running():
            self._optimizer.restore(state["optimizer"], file.with_name("optimizer"))
        self._steps = state["steps"]
        if self._engine.scaler and state["scaler"]:
            self._engine.scaler.value, self._engine.scaler.good_steps = state["scaler"]


@dataclass(frozen=True)
class Reference:
    _owner: Engine
    _engine: ModelEngine

    def forward(
        self, groups: Sequence[Group], *, temperature: float = 1.0, entropy: bool = False
    ) -> list[TokenResults]:
        with self._owner._running():
            engine = self._owner._sized(self._engine, groups)
            return engine.forward(groups, Outputs(entropy=entropy, temperature=temperature))


def _files_of_earlier_save(folder: Path) -> list[str]:
    if (folder / _STATE).is_file():
        return torch.load(folder / _STATE, map_location="cpu", mmap=True).get("files", [])
    if has_model(folder):
        raise InputError(f"{folder} holds a model that Engine.save did not write. Choose another folder.")
    return []


@contextmanager
def _as_input_error() -> Iterator[None]:
    try:
        yield
    except (RowError, Unusable) as error:
        raise InputError(f"The prompt cannot be used: {error}.") from error
