"""The models that most methods need."""

from dataclasses import replace

from burnish.algorithms.interface import Setup
from burnish.config.schema import Config
from burnish.errors import InputError
from burnish.model.info import ModelInfo, find_file
from burnish.model.spec import Heads, ModelSpec
from burnish.observe.terminal import logger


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
    return replace(policy, path=config.eval.against, key="eval.against", tokenizer=tokenizer, quantize=config.quantize)


def token_mismatch(policy: ModelInfo, other: ModelInfo, longest: int) -> str | None:
    """Why `other` cannot read the policy's token ids, if it cannot."""
    ours, theirs = policy.tokenizer.get_vocab(), other.tokenizer.get_vocab()
    if other.spec.key == "teacher":  # whose spare rows may be fewer
        _check_teacher(policy, other, ours, theirs)
    elif other.vocabulary < policy.vocabulary or not ours.items() <= theirs.items():
        return "the vocabularies differ"
    if other.max_length < longest and not getattr(other.text_config, "rope_parameters", None):
        return f"it has only {other.max_length} positions for up to {longest} tokens"
    return None


def _check_teacher(student: ModelInfo, teacher: ModelInfo, ours: dict[str, int], theirs: dict[str, int]) -> None:
    if differing := ours.items() - theirs.items():
        token, index = min(differing, key=lambda item: item[1])
        found = (
            f"{token!r} is {theirs[token]} there and {index} here" if token in theirs else f"it has no token {token!r}"
        )
        raise InputError(
            f"teacher: {teacher.spec.path} has another tokenizer than {student.spec.tokenizer or student.spec.path}: "
            f"{found}. Choose a teacher of the student's family, or train with method=sft on this one's replies."
        )
    if further := len(theirs) - len(ours):
        logger.info(f"The teacher has {further} tokens that the student lacks, which are left out of its distribution.")


def shared_vocabulary(student: ModelInfo, teacher: ModelInfo) -> int:
    """The rows that both output layers have, but for those that only the teacher has a token for."""
    rows = min(student.vocabulary, teacher.vocabulary)
    return rows if len(teacher.tokenizer) == len(student.tokenizer) else min(rows, len(student.tokenizer))
