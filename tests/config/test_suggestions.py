"""What an unknown key is answered with."""

import pytest

from burnish.config.loading import known_keys, load_config
from burnish.config.schema import Config
from burnish.config.suggestions import OTHER_NAMES
from burnish.errors import InputError


def refusal(*settings):
    with pytest.raises(InputError) as raised:
        load_config({"model": "m", "data": "d"}, settings)
    return str(raised.value)


@pytest.mark.parametrize(
    ("settings", "ours"),
    [
        ("lora.r=8", "lora.rank"),
        ("lora.lora_alpha=8", "lora.alpha"),
        ("gradient_accumulation_steps=4", "batch_size"),
        ("num_train_epochs=3", "epochs"),
        ("num_train_epoch=3", "epochs"),
        ("--learning-rate=1e-5", "optim.lr"),
        ("beta=0.1", "kl"),
        ("beta=0.1 method=dpo", "dpo.beta"),
        ("beta=0.1 method=kto", "kto.beta"),
        ("beta=0.1 method=distill", "distill.beta"),
        ("loss_type=ipo method=dpo", "dpo.variant"),
        ("temperature=0.7", "rollout.temperature"),
        ("top_p=0.7", "rollout.top_p"),
        ("weight_decay=0.1", "optim.weight_decay"),
        ("peft_config={r:_8}", "lora"),
        ("actor_rollout_ref.actor.optim.lr=1e-6", "optim.lr"),
        ("actor_rollout_ref.rollout.n=8", "rollout.group_size"),
        ("actor_rollout_ref.rollout.top_k=8", "rollout.top_k"),
        ("actor_rollout_ref.model.path=m", "model"),
        ("algorithm.kl_ctrl.kl_coef=0.1", "kl"),
        ("algorithm.gamma=1 method=ppo", "ppo.gamma"),
        ("data.max_response_length=9", "rollout.max_new_tokens"),
        ("trainer.total_epochs=2", "epochs"),
        ("rolout.top_p=0.5", "rollout"),
        ("optim_lr=1", "optim.lr"),
    ],
)
def test_another_name_is_answered_with_ours(settings, ours):
    assert f"Did you mean '{ours}'?" in refusal(*(word.replace(":_", ": ") for word in settings.split()))


def test_a_key_that_is_like_none_gets_no_guess():
    assert refusal("packing=true") == "Unknown key 'packing'. Remove it: no batch is padded."
    assert "lora has rank, alpha" in refusal("lora.use_dora=true")
    for key in ("sync_ref_model", "dataloader_num_workers", "trainer.nnodes", "label_smoothing"):
        assert "No key is like it" in refusal(f"{key}=1")


def test_every_answer_is_a_key_and_no_other_name_is_one():
    known = set(known_keys(Config))
    assert {key for answer in OTHER_NAMES.values() for key in answer.partition(": ")[0].split()} <= known
    assert not known & OTHER_NAMES.keys()
