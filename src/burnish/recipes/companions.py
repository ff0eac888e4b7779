"""The models that read the policy's own tokens: critics, and the language head that BSPO asks."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from burnish.config.methods import Lora
from burnish.config.online import Bspo
from burnish.config.schema import Config
from burnish.engine.loading import load_helper, load_model
from burnish.errors import InputError
from burnish.model.adapters import resolve
from burnish.model.forward import Model
from burnish.model.info import ModelInfo, model_folder, read_model_info
from burnish.model.memory import MemoryEstimate, frozen_bytes
from burnish.model.score_card import ScoreCard
from burnish.observe.terminal import note
from burnish.recipes.base import Recipe
from burnish.rewards.base import Scorer
from burnish.rewards.models import ModelScorer


@dataclass(frozen=True)
class Companion:
    """Checked against the policy, and not yet loaded."""

    policy: Recipe[Any]
    config: Config
    info: ModelInfo

    @classmethod
    def plan(cls, policy: Recipe[Any], key: str, path: str, **changes: Any) -> Self:
        own = {
            "model": path,
            "max_length": None,
            **({} if path == policy.config.model else {"tokenizer": None, "from_scratch": False}),
        }
        config = policy.config.model_copy(update={**own, **changes})
        info = read_model_info(config)
        if reason := _mismatch(policy, info):
            raise InputError(f"{key}: {path} reads the policy's token ids, but {reason}. Use a model of its family.")
        return cls(policy, config, info)


class OwnCritic(Companion):
    @classmethod
    def of(cls, policy: Recipe[Any], scorers: list[Scorer], key: str) -> Self:
        """`scorers` give what this critic predicts, and `key` names them."""
        config, start = policy.config, policy.config.critic.model
        models = [scorer for scorer in scorers if isinstance(scorer, ModelScorer)]
        if start == "reward" and not models and key == "reward":
            raise InputError("critic.model is reward, but no reward is a decoder with a score head. Set it to policy.")
        if start == "auto" or (key != "reward" and start != "policy"):
            models = [scorer for scorer in models if not _mismatch(policy, scorer.info)]
            start = "reward" if models else "policy"
            note(f"The critic of {key} starts from {models[0].path if models else 'the policy'}.")
        path = models[0].path if start == "reward" else config.model if start == "policy" else start
        recompute = config.recompute if config.critic.recompute is None else config.critic.recompute
        critic = cls.plan(policy, "critic.model", path, method="reward", recompute=recompute)
        if config.lora and (adapter := critic.info.adapter):  # it keeps that adapter's shape, not the policy's
            critic.config.lora = Lora(dropout=config.lora.dropout)
            resolve(critic.config.lora, adapter.settings)
        return critic

    def memory(self) -> int:
        footprint = MemoryEstimate.estimate(self.info, self.config, self.policy.hardware, reference=False)
        return footprint.weights + footprint.optimizer

    def load(self, resume: Path | None) -> Model:
        return load_model(self.info, self.config, self.policy.hardware, self.policy.longest, resume=resume)


class Support:
    """The behaviour distribution. A ScoreLM that is also the reward is loaded once."""

    def __init__(self, policy: Recipe[Any], settings: Bspo, scorers: list[Scorer]) -> None:
        heads = [scorer for scorer in scorers if isinstance(scorer, ModelScorer) and scorer.card.language_head]
        self._scorer = next((scorer for scorer in heads if settings.model in (None, scorer.path)), None)
        path = self._scorer.path if self._scorer else settings.model
        if path is None:
            raise InputError("bspo needs a language head. Use a reward model trained with lm_coef, or set bspo.model.")
        if (card := ScoreCard.read(model_folder(path))) and not card.language_head:
            raise InputError(f"bspo.model: {path} was trained without its language head. Train it with lm_coef.")
        self._plan = Companion.plan(policy, "bspo", path, lora=None)

    def memory(self) -> int:
        plan = self._plan
        counted = self._scorer and not plan.config.rollout.workers  # with the reward, unless producers run that
        return 0 if counted else frozen_bytes(plan.info, plan.policy.hardware, plan.config.parallel)

    def load(self) -> Model:
        if self._scorer:
            return self._scorer.model
        plan = self._plan
        return load_helper(plan.info, plan.config, plan.policy.hardware, plan.policy.longest)


def _mismatch(policy: Recipe[Any], other: ModelInfo) -> str | None:
    ours, theirs = policy.info.tokenizer.get_vocab(), other.tokenizer.get_vocab()
    if other.vocabulary < policy.info.vocabulary or not ours.items() <= theirs.items():
        return "the vocabularies differ"
    if other.max_length < policy.longest and not getattr(other.text_config, "rope_parameters", None):
        return f"it has only {other.max_length} positions for up to {policy.longest} tokens"
    return None
