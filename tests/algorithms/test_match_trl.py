"""KTO's and distillation's losses and gradients beside those of TRL's own trainers, on the same tokens."""

import pytest
import torch
from datasets import Dataset
from pytest import approx

from support import tiny
from support.jobs import backward, loaded

trl = pytest.importorskip("trl")

SETTINGS = {"output_dir": "trl", "use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
SETTINGS |= {"per_device_train_batch_size": 5, "model_init_kwargs": {"dtype": "float32"}}
PROMPTS = [f"Is {n} {'very ' * (n % 3)}big?" for n in range(5)]


def token_row(prompt, completion):
    return {"input_ids": [*prompt, *completion], "completion_mask": [0] * len(prompt) + [1] * len(completion)}


def assert_same_step(run, trainer, loss):
    loss.backward()
    run.policy.model.network.load_state_dict(trainer.model.state_dict())
    metrics = backward(run, micro_tokens=30)
    assert metrics["loss"] == approx(loss.item(), rel=1e-5)
    ours, theirs = tiny.gradients(run.policy.model.network), tiny.gradients(trainer.model)
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-5)
    assert max(float(gradient.abs().max()) for gradient in ours.values()) > 0.01
    return metrics


@pytest.mark.parametrize("loss_type", ["kto", "apo_zero_unpaired"])
def test_kto(offline, llama, loss_type):
    rows = [{"prompt": text, "completion": f" yes{'!' * n}", "label": n % 2 == 0} for n, text in enumerate(PROMPTS)]
    weights = {"beta": 0.2, "desirable_weight": 1.2, "undesirable_weight": 1.5}
    arguments = trl.KTOConfig(**SETTINGS, **weights, loss_type=loss_type)
    trainer = trl.KTOTrainer(model=llama, args=arguments, train_dataset=Dataset.from_list(rows))
    trainer.model.lm_head.weight.data *= 0.5  # at its reference, the baseline and every reward would be 0
    loss = trainer.compute_loss(trainer.model.train(), next(iter(trainer.get_train_dataloader())))

    data = [token_row(r["prompt_ids"], r["completion_ids"]) | {"label": r["label"]} for r in trainer.train_dataset]
    keys = offline | {"method": "kto", "data": data, "batch_size": 5, "shuffle": False}
    metrics = assert_same_step(loaded(keys, kto=weights | {"baseline": loss_type == "kto"}), trainer, loss)
    theirs = {name: values[0] for name, values in trainer._metrics["train"].items()}
    assert [metrics["baseline"], metrics["margin"]] == approx([theirs["kl"], theirs["rewards/margins"]], abs=1e-4)
    assert (metrics["baseline"] > 0.1) == (loss_type == "kto")


@pytest.mark.parametrize(("beta", "temperature"), [(1, 1), (0, 1), (0.3, 0.7)])
def test_distillation(offline, llama, tmp_path, beta, temperature):
    teacher = tiny.make_model(tmp_path / "teacher", "scaled", seed=1, hidden_size=48)
    arguments = trl.DistillationConfig(**SETTINGS, beta=beta, temperature=temperature, max_completion_length=9)
    rows = Dataset.from_list([{"prompt": text} for text in PROMPTS])
    trainer = trl.DistillationTrainer(model=llama, teacher_model=teacher, args=arguments, train_dataset=rows)
    trainer.model.train()
    batch = trainer._generate_and_score_completions(list(rows))
    loss = trainer.compute_loss(trainer.model.train(), batch)

    def unpadded(part):
        return [
            ids[mask.bool()].tolist() for ids, mask in zip(batch[f"{part}_ids"], batch[f"{part}_mask"], strict=True)
        ]

    data = list(map(token_row, unpadded("prompt"), unpadded("completion")))
    keys = offline | {"method": "distill", "teacher": teacher, "data": data, "batch_size": 5}
    assert_same_step(loaded(keys, distill={"beta": beta, "temperature": temperature}), trainer, loss)
