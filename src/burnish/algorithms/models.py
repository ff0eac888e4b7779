"""The models that most methods need."""

from dataclasses import replace

from burnish.algorithms.interface import Setup
from burnish.config.schema import Config
from burnish.model.info import ModelInfo, find_file
from burnish.model.spec import Heads, ModelSpec


def policy_spec(config: Config) -> ModelSpec:
    heads: Heads = "language" if config.method != "reward" else "both" if config.lm_coef else "score"
    return ModelSpec(
        config.model_at_revision,
        tokenizer=config.tokenizer,
        heads=heads,
        lora=config.lora,
        quantize=config.quantize,
        freeze=tuple(config.freeze),
        add_tokens=tuple(config.add_tokens),
        freeze_backbone=config.reward_model.freeze_backbone,
        gradient_checkpointing=config.recompute,
        from_scratch=config.from_scratch,
        pretrains=config.method == "pretrain",
        max_length=config.max_length,
        eos_ids=tuple(config.rollout.eos_ids),
        balancing_weight=config.router_aux_loss_coef,
        eager=config.runtime.eager,
        trust_remote_code=config.trust_remote_code,
    )


def reference_spec(setup: Setup) -> ModelSpec:
    """The policy as it started. Under `burnish eval` that is another model, which reads the evaluated one's tokens."""
    config, policy = setup.config, setup.policy.spec
    if setup.training or not config.eval.against:
        return policy.frozen(is_reference=True)
    tokenizer = config.tokenizer or (policy.path if find_file(policy.path, "tokenizer_config.json") else None)
    return replace(policy, path=config.eval.against, key="eval.against", tokenizer=tokenizer)


def token_mismatch(policy: ModelInfo, other: ModelInfo, longest: int) -> str | None:
    """Why `other` cannot read the policy's token ids, if it cannot."""
    ours, theirs = policy.tokenizer.get_vocab(), other.tokenizer.get_vocab()
    if other.vocabulary < policy.vocabulary or not ours.items() <= theirs.items():
        return "the vocabularies differ"
    if other.max_length < longest and not getattr(other.text_config, "rope_parameters", None):
        return f"it has only {other.max_length} positions for up to {longest} tokens"
    return None
