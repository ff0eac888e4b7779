"""Transformers' callbacks in Burnish's loop."""

from pathlib import Path

import pytest
import torch
import transformers
from transformers import EarlyStoppingCallback, TrainerCallback

import burnish
from burnish import InputError
from burnish.training.callbacks import EVENTS

from support import tiny


@pytest.fixture
def sft(offline):
    return offline | {"method": "sft", "eval_data": offline["data"], "eval.limit": 2}


def saved():
    return sorted(int(path.name[5:]) for path in Path("run/checkpoints").glob("step-*"))


def recorder(events):
    def method(name):
        return lambda self, args, state, control, **_: events.append((name, state.global_step, state.epoch))

    return type("Recorder", (TrainerCallback,), {name: method(name) for name in EVENTS})()


def test_the_events_of_steps_and_epochs_are_those_of_transformers_own_trainer(offline):
    ours, theirs = [], []
    burnish.train(offline, method="sft", steps=4, callbacks=[recorder(ours)])
    settings = {"max_steps": 4, "per_device_train_batch_size": 4, "use_cpu": True, "disable_tqdm": True}
    arguments = transformers.TrainingArguments("theirs", logging_steps=1, save_strategy="no", **settings)
    model = transformers.AutoModelForCausalLM.from_pretrained(offline["model"])
    rows = [{"input_ids": [3, 4], "labels": [3, 4]}] * 12
    transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[recorder(theirs)]).train()
    del theirs[-2]  # its summary of the run
    assert [event for event in ours if event[0] != "on_save"] == theirs
    assert ("on_save", 4, 4 / 3) in ours


class Steering(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if args.process_index == args.world_size - 1:
            control.should_save |= state.global_step == 1
            control.should_evaluate |= state.global_step == 2
            control.should_training_stop = state.global_step == 3

    def on_log(self, args, state, control, logs, optimizer, **_):
        if "loss" in logs:
            logs["doubled_lr"] = 2 * optimizer.param_groups[0]["lr"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_callback_on_any_rank_logs_saves_evaluates_and_stops(sft, ranks):
    outcome = burnish.train(sft, steps=9, callbacks=[Steering], parallel={"data": ranks})
    assert [line["doubled_lr"] for line in outcome.metrics] == [2e-3] * 3
    assert [line["step"] for line in outcome.evaluations] == [0, 2, 3]
    assert (saved(), outcome.step) == ([1, 3], 3)
    tiny.assert_identical(outcome.model, Path("run/checkpoints/step-3/model"))


def test_early_stopping_counts_on_across_a_resume_and_a_failing_callback_loses_nothing(sft):
    class Failing:
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 2:
                raise KeyError("mine")

    keys = sft | {"steps": 9, "eval.every": 1, "checkpoint.best": "max:loss"}  # it only falls
    with pytest.raises(KeyError, match="mine"):
        burnish.train(keys, callbacks=[EarlyStoppingCallback(3), Failing()])
    assert saved() == [1, 2]
    for _ in range(2):
        outcome = burnish.train(keys, callbacks=[EarlyStoppingCallback(3)])
        assert (len(outcome.metrics), outcome.step) == (4, 1)


@pytest.mark.parametrize("lora", [None, {}])
def test_a_callbacks_model_generates_as_the_saved_one_and_leaves_training_as_it_was(sft, lora):
    ids, found = torch.tensor([[5, 6, 7]]), []

    class Generating:
        def on_step_end(self, args, state, control, model, **_):
            found.append(
                model.generate(input_ids=ids, max_new_tokens=4, output_logits=True, return_dict_in_generate=True)
            )
            model.train()

    keys = sft | {"lora": lora, "recompute": True}
    outcome = burnish.train(keys, callbacks=Generating())
    tiny.assert_identical(outcome.model, burnish.train(keys, output="without").model)
    model = transformers.AutoModelForCausalLM.from_pretrained(outcome.model)
    torch.testing.assert_close(
        found[-1].logits[-1], model(found[-1].sequences[:, :-1]).logits[:, -1], atol=1e-4, rtol=0
    )


def test_what_a_callback_cannot_have_is_said_or_refused(sft, capsys):
    class Predicting(TrainerCallback):
        def on_prediction_step(self, *_, **keywords):
            pass

        def on_step_end(self, args, state, control, **_):
            control.should_epoch_stop = True

    with pytest.raises(InputError, match="cannot skip the rest of an epoch"):
        burnish.train(sft, callbacks=[Predicting])
    assert "no event on_prediction_step, so Predicting" in capsys.readouterr().err
    with pytest.raises(InputError, match="no method for an event"):
        burnish.train(sft, callbacks=[print])
    with pytest.raises(InputError, match="needs a metric"):
        burnish.train(sft, callbacks=[EarlyStoppingCallback()])
