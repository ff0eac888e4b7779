"""Where PPO's auxiliary models come from: its critics, and the language head that BSPO asks."""

from dataclasses import replace

from burnish.algorithms.interface import Setup
from burnish.algorithms.models import token_mismatch
from burnish.config.methods import Lora
from burnish.errors import InputError
from burnish.model.info import adapter_file, model_folder
from burnish.model.score_card import ScoreCard
from burnish.model.spec import ModelSpec
from burnish.observe.terminal import logger
from burnish.rewards.models import ModelScorer


def critic_spec(setup: Setup, *, of_cost: bool) -> ModelSpec:
    config, start, key = setup.config, setup.config.critic.model, "safety.cost" if of_cost else "reward"
    scorers = _score_models(setup, of_cost=of_cost)
    if start == "reward" and not scorers and not of_cost:
        raise InputError("critic.model is reward, but no reward is a decoder with a score head. Set it to policy.")
    if start == "auto" or (of_cost and start != "policy"):
        scorers = [scorer for scorer in scorers if not token_mismatch(setup.policy, scorer.info, setup.longest)]
        start = "reward" if scorers else "policy"
        logger.info(f"The critic of {key} starts from {scorers[0].path if scorers else 'the policy'}.")
    path = scorers[0].path if start == "reward" else setup.policy.spec.path if start == "policy" else start
    spec = replace(_like_the_policy(setup, path, "critic.model"), heads="score")
    if spec.lora and adapter_file(model_folder(path)):  # it keeps that adapter's shape, not the policy's
        spec = replace(spec, lora=Lora(dropout=spec.lora.dropout))
    return spec if config.critic.recompute is None else replace(spec, gradient_checkpointing=config.critic.recompute)


def support_spec(setup: Setup, named: str | None) -> ModelSpec:
    """The behaviour distribution: the `named` model, or else a ScoreLM among the rewards."""
    score_lms = (scorer.path for scorer in _score_models(setup, of_cost=False) if scorer.card.language_head)
    if (path := named or next(score_lms, None)) is None:
        raise InputError("bspo needs a language head. Use a reward model trained with lm_coef, or set bspo.model.")
    if (card := ScoreCard.read(model_folder(path))) and not card.language_head:
        raise InputError(f"bspo.model: {path} was trained without its language head. Train it with lm_coef.")
    return _like_the_policy(setup, path, "bspo").frozen()


def _score_models(setup: Setup, *, of_cost: bool) -> list[ModelScorer]:
    assert setup.reward
    return [scorer for scorer in setup.reward.trained_on(cost=of_cost) if isinstance(scorer, ModelScorer)]


def _like_the_policy(setup: Setup, path: str, key: str) -> ModelSpec:
    spec = replace(setup.policy.spec, key=key, max_length=None, freeze=())
    return spec if path == spec.path else replace(spec, path=path, tokenizer=None, from_scratch=False)
