"""Any Hugging Face sequence classifier as a reward, with its own tokenizer."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
import transformers
from jinja2 import TemplateError

from burnish.config.parts import Runtime
from burnish.config.rewards import RewardPart
from burnish.data.layouts import conversation_of
from burnish.errors import InputError, suggest, summarize
from burnish.model.adapters import swapped
from burnish.model.hardware import choose_hardware
from burnish.model.hub import located
from burnish.model.info import find_file, loading, model_folder, read_tokenizer
from burnish.model.score_card import ScoreCard
from burnish.observe.terminal import logger
from burnish.rewards.base import Completion, Scorer, Verdict

_BATCH_TOKENS = 4096
_AUTO = transformers.AutoModelForSequenceClassification


def is_classifier(path: str, part: RewardPart, runtime: Runtime) -> bool:
    """As opposed to a decoder with one score, which runs on the tree unless the user says how to feed it."""
    path, trust = model_folder(path), runtime.trust_remote_code
    if ScoreCard.read(path) or not find_file(path, "config.json"):
        return False
    with loading(path):
        config = transformers.AutoConfig.from_pretrained(**located(path), trust_remote_code=trust)
        if not any(name.endswith("ForSequenceClassification") for name in config.architectures or ()):
            return False
        return config.num_labels > 1 or part.input is not None or not hasattr(_skeleton(config, trust), "score")


def _skeleton(config: Any, trust: bool) -> Any:
    with torch.device("meta"):
        return _AUTO.from_config(config, trust_remote_code=trust)


class ClassifierScorer(Scorer):
    def __init__(self, path: str, part: RewardPart, runtime: Runtime) -> None:
        self._path, self._trust = model_folder(path), runtime.trust_remote_code
        with loading(self._path):
            config = self._config = transformers.AutoConfig.from_pretrained(
                **located(self._path), trust_remote_code=self._trust
            )
        tokenizer = read_tokenizer(self._path, self._trust)
        self._tokenizer, self._label, self._logit = tokenizer, self._choose_label(part), part.logit
        self._hardware = choose_hardware(runtime.device, runtime.precision)
        if runtime.quantize:
            logger.info(f"quantize is for decoders, so the classifier {path} keeps its weights as they are.")
        self._rests_on_host = "idle" in runtime.layout.offload
        without_template = "joined" if config.num_labels > 1 else "pair"
        self._input = part.input or ("chat" if tokenizer.chat_template else without_template)
        if self._input == "chat" and not tokenizer.chat_template:
            raise InputError(f"reward.input: {path} has no chat template. Choose joined, pair or completion.")
        limits = (getattr(config.get_text_config(), "max_position_embeddings", None), tokenizer.model_max_length)
        self._limit = min(limit for limit in limits if limit)

    def _choose_label(self, part: RewardPart) -> int:
        labels = {str(name): int(index) for index, name in self._config.id2label.items()}
        if len(labels) == 1 and (part.label or part.logit):
            raise InputError(
                f"reward.label, reward.logit: {self._path} has one output, which is the score. Remove them."
            )
        if part.label is None:
            if len(labels) > 2:
                raise InputError(f"reward.label is missing: {self._path} has the labels {', '.join(labels)}.")
            if len(labels) == 2:
                second = self._config.id2label[1]
                logger.info(f"The reward is that of the label {second}; reward.label chooses another.")
            return len(labels) - 1
        known = {str(i): i for i in labels.values()} | {name.lower(): i for name, i in labels.items()} | labels
        if (index := known.get(part.label, known.get(part.label.lower()))) is None:
            raise InputError(f"reward.label: {self._path} has no label '{part.label}'. {suggest(part.label, labels)}")
        return index

    @cached_property
    def _network(self) -> Any:
        with loading(self._path):
            options = {"dtype": self._hardware.dtype, "trust_remote_code": self._trust, "output_loading_info": True}
            network, report = _AUTO.from_pretrained(**located(self._path), **options)
        if report["missing_keys"]:
            raise InputError(f"The classifier {self._path} lacks weights, such as {min(report['missing_keys'])}.")
        return network.to("cpu" if self._rests_on_host else self._hardware.device).eval()

    def memory(self) -> int:
        with loading(self._path):
            return _skeleton(self._config, self._trust).num_parameters() * self._hardware.dtype.itemsize

    def load(self) -> None:
        _ = self._network

    def score(self, completions: Sequence[Completion]) -> list[Verdict]:
        verdicts: dict[int, Verdict] = {}
        encoded: dict[int, Any] = {}
        for index, completion in enumerate(completions):
            try:
                encoded[index] = self._encode(completion)
            except (TemplateError, TypeError, ValueError) as error:
                verdicts[index] = Verdict(error=summarize(error))
        waiting = sorted(encoded, key=lambda index: -len(encoded[index]["input_ids"]))
        # A decoder finds its last token by comparing with the pad token, so it gets no padding.
        pads = self._tokenizer.pad_token is not None and not hasattr(self._network, "score")
        resting = [*self._network.parameters(), *self._network.buffers()] if self._rests_on_host else []
        with swapped({tensor: tensor.data.to(self._hardware.device) for tensor in resting}):
            while waiting:
                size = max(1, _BATCH_TOKENS // len(encoded[waiting[0]]["input_ids"])) if pads else 1
                batch, waiting = waiting[:size], waiting[size:]
                verdicts |= zip(batch, map(Verdict, self._values([encoded[index] for index in batch])), strict=True)
        return [verdicts[index] for index in range(len(completions))]

    def _encode(self, completion: Completion) -> Any:
        texts, prompt = [completion.text], completion.prompt_text
        if self._input == "chat" and completion.verbatim:
            texts = [completion.verbatim]
        elif self._input == "chat":
            turns = conversation_of(completion.prompt, completion.columns).messages if completion.prompt else []
            turns = [*turns, *completion.turns]
            texts = [self._tokenizer.apply_chat_template(turns, tokenize=False)]
        elif self._input == "pair" and prompt:
            texts = [prompt, completion.text]
        elif self._input == "joined":
            texts = [prompt + " " * (completion.text[:1].isalnum() and bool(prompt[-1:].strip())) + completion.text]
        encoded = self._tokenizer(*texts, add_special_tokens=self._input != "chat", verbose=False)
        if not 0 < (length := len(encoded["input_ids"])) <= self._limit:  # a cut text would get another's score
            raise ValueError(f"the text has {length} tokens, and the classifier takes 1 to {self._limit}")
        return encoded

    @torch.inference_mode()
    def _values(self, batch: list[Any]) -> list[float]:
        inputs = self._tokenizer.pad(batch, padding=len(batch) > 1, padding_side="right", return_tensors="pt")
        logits = self._network(**inputs.to(self._hardware.device)).logits.float()
        if logits.shape[1] > 1 and not self._logit and self._config.problem_type != "regression":
            independent = self._config.problem_type == "multi_label_classification"
            logits = logits.sigmoid() if independent else logits.softmax(-1)
        return logits[:, self._label].tolist()
