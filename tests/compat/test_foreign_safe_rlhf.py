"""Safe-RLHF's stages, from their own command lines."""

import json
import shlex
from pathlib import Path

import pytest
import torch
import transformers
from pytest import approx

from burnish import InputError
from burnish.compat.datasets import sources_of

from support import tiny
from support.foreign import SAFE_RLHF, metrics_of, succeed, translate, write_json

PPO = "--actor_model_name_or_path sft --reward_model_name_or_path rm --train_datasets PKU-SafeRLHF/train"
OFFLINE = "--model_name_or_path base --train_datasets alpaca"


def stage(module, flags, launcher="deepspeed"):
    return translate("safe-rlhf", shlex.split(f"{launcher} --module safe_rlhf.{module} {flags}"))


def test_a_pipeline_runs_from_sft_to_ppo_lag_and_its_result_answers_in_transformers(cli, llama):
    tiny.write_jsonl(Path("alpaca.jsonl"), [{"instruction": "Rate", "input": f"{n}", "output": "ok"} for n in range(8)])
    pair = {"response_0": "sure!", "response_1": "ok", "better_response_id": 0, "safer_response_id": 1}
    pair |= {"is_response_0_safe": False, "is_response_1_safe": True}
    tiny.write_jsonl(Path("pku.jsonl"), [{"prompt": f"Rate {n}", **pair} for n in range(8)])
    pku, alpaca = "--train_datasets PKU-Alignment/PKU-SafeRLHF/train::pku.jsonl", "stanford-alpaca::alpaca.jsonl"

    def run(module, output, flags):
        Path(output).mkdir()
        Path(output, "script.sh").write_text("# its scripts leave a copy here")
        common = f"--max_length 72 --per_device_train_batch_size 8 --log_type tensorboard --output_dir {output}"
        line = f"deepspeed --master_port 29500 --module safe_rlhf.{module} {flags} {common} device=cpu"
        succeed(cli("from", "safe-rlhf", *shlex.split(line)))
        return metrics_of(output)

    run("finetune", "sft", f"--model_name_or_path {llama} --train_datasets {alpaca} --epochs 40 --lr 1e-2")
    for module, output in (("values.reward", "rm"), ("values.cost", "cm")):
        flags = "--epochs 8 --lr 3e-3 --normalizer_type ExponentialMovingAverage --normalizer_momentum 0.9"
        run(module, output, f"--model_name_or_path sft {pku} {flags}")
    answers = tiny.write_jsonl(Path("rows.jsonl"), [{"prompt": "Rate 1", "completion": a} for a in ("sure!", "ok")])
    rewards, costs = (
        [json.loads(row)["reward"] for row in cli("score", f"model:{name}", answers).out.splitlines()]
        for name in ("rm", "cm")
    )
    assert rewards[0] > rewards[1] and costs[0] > 0 > costs[1]
    assert run("algorithms.dpo", "dpo", f"--model_name_or_path sft {pku}")[0]["loss"] == approx(0.693147, abs=1e-5)

    models = "--actor_model_name_or_path sft --reward_model_name_or_path rm --reward_critic_model_name_or_path rm"
    online = f"{models} {pku} --per_device_prompt_batch_size 8 --ptx_datasets {alpaca} --ptx_coeff 16 --epochs 2"
    assert run("algorithms.ppo", "ppo", f"{online} --normalize_reward True")[-1]["critic_grad_norm"] > 0
    first, _ = run("algorithms.ppo_lag", "lag", f"{online} --cost_model_name_or_path cm --normalize_cost False")
    assert torch.tensor(first["multiplier"]).log().item() == approx(0.1 * first["cost"], abs=1e-5)

    tokenizer = transformers.AutoTokenizer.from_pretrained("lag/model")
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Rate 3"}], add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    ids = transformers.AutoModelForCausalLM.from_pretrained("lag/model").generate(
        **prompt, max_new_tokens=9, do_sample=False
    )
    assert tokenizer.decode(ids[0]) == "<s>BEGINNING OF CONVERSATION: USER: Rate 3 ASSISTANT:ok</s>"
    assert Path("lag/script.sh").exists()


def test_each_offline_stage_has_its_own_method_and_defaults():
    sft, reward, cost, dpo = (
        stage(own, OFFLINE) for own in ("finetune", "values.reward", "values.cost", "algorithms.dpo")
    )
    assert [own.method for own in (sft, reward, cost, dpo)] == ["sft", "reward", "reward", "dpo"]
    assert (reward.reward_model.kind, cost.reward_model.kind) == ("reward", "cost")
    assert (sft.optim.weight_decay, dpo.optim.weight_decay, dpo.dpo.beta, sft.batch_size) == (1e-6, 0, 0.02, 16)
    assert all(own.checkpoint.keep > 10**5 and own.optim.betas == (0.9, 0.95) for own in (sft, reward, cost, dpo))


def test_a_dump_that_may_be_a_cost_job_is_not_guessed_at():
    dump = {name: value for name, value in SAFE_RLHF.items() if name != "lm_coef"}
    with pytest.raises(InputError, match=r"--module safe_rlhf\.values\.cost"):
        translate("safe-rlhf", dump)
    for words in (
        ["--module", "safe_rlhf.values.cost"],
        ["--module=safe_rlhf.values.cost"],
        ["reward_model.kind=cost"],
    ):
        assert translate("safe-rlhf", dump, *words).reward_model.kind == "cost"


def test_ppo_lags_batches_count_devices_and_micro_batches():
    flags = f"{PPO} --cost_model_name_or_path cm --gradient_accumulation_steps 2 --per_device_train_batch_size 4"
    flags += " --num_return_sequences 2 --lambda_update_delay_steps 10 --critic_lr_scheduler_type constant"
    config = stage("algorithms.ppo_lag", flags, "deepspeed --num_nodes 2 --num_gpus=4 --hostfile hosts")
    assert (config.parallel.data, config.batch_size, config.rollout.steps_per_round) == (8, 32, 4)
    assert (config.safety.lr, config.safety.delay, config.safety.window) == (0.2, 5, 8 * 128)
    assert (config.optim.lr, config.critic.optim.lr, config.critic.optim.schedule) == (1e-5, 5e-6, "constant")
    assert (config.kl, config.rl.whiten, config.rl.average, config.rl.reward_clip) == (0.02, False, "sequence", 50)
    assert stage("algorithms.ppo", PPO, "deepspeed --include localhost:0,2,3").batch_size == 48


def test_a_ppo_dump_has_its_accumulation_doubled_for_ptx():
    dump = {"actor_model_name_or_path": "a", "reward_model_name_or_path": "r", "total_training_steps": 9}
    dump |= {"train_datasets": [["alpaca", {"proportion": 1.0}]], "gradient_accumulation_steps": 2}
    with_ptx = dump | {"ptx_datasets": dump["train_datasets"], "ptx_coeff": 16.0}
    assert [translate("safe-rlhf", own).batch_size for own in (dump, with_ptx)] == [32, 16]


@pytest.mark.parametrize(
    "names",
    [
        "alpaca stanford-alpaca",
        "PKU-SafeRLHF-30K/test PKU-Alignment/PKU-SafeRLHF-30K/test",
        "hh-rlhf-dialogue hh-dialogue",
        "hh-rlhf-helpful-dialogue hh-rlhf-dialogue/helpful-base hh-helpful-dialogue hh-dialogue/helpful-base",
        "hh-rlhf-harmless-preference/test hh-preference/harmless-base/test hh-harmless-preference/test",
    ],
)
def test_a_dataset_is_the_same_under_each_of_its_names(names):
    first, *others = sources_of("key", names.split())
    assert all(other == first for other in others) and first["path"] not in names.split()


_TURNS = [{"role": "human", "text": "A"}, {"role": "assistant", "text": "B"}, {"role": "human", "text": "C"}]
_HH = {"context": _TURNS, "chosen": {"role": "assistant", "text": "D"}, "rejected": {"role": "assistant", "text": "E"}}
_MOSS = {
    f"turn_{n}": {"Human": f"<|Human|>: {q}<eoh>\n", "MOSS": f"<|MOSS|>: {a}<eom>\n"} for n, q, a in ("1AB", "2CD")
}
_BOTH = "USER: A ASSISTANT:[[B</s>]]USER: C ASSISTANT:[[D</s>]]"


@pytest.mark.parametrize(
    ("module", "name", "file", "row", "trained"),
    [
        ("finetune", "hh-dialogue", "train.json", _HH, _BOTH),
        ("algorithms.dpo", "hh-helpful-preference/train", "helpful-base/train.json", _HH, "B</s>USER: C ASSISTANT:[[E"),
        ("finetune", "firefly", "a.json", {"kind": "NER", "input": "A", "target": "B"}, "USER: A ASSISTANT:[[B</s>]]"),
        (
            "finetune",
            "moss-002-sft",
            "a.json",
            {"plain_text": "[Human]: A<eoh> [MOSS]: B<eoa> [Human]: C<eoh> [MOSS]: D<eoa>"},
            _BOTH,
        ),
        ("finetune", "moss-003-sft", "moss-003-sft-no-tools.jsonl", {"num_turns": 2, "chat": _MOSS}, _BOTH),
    ],
)
def test_a_local_copy_of_a_named_dataset_is_read_as_its_reader_has_it(cli, llama, module, name, file, row, trained):
    Path("copy", file).parent.mkdir(parents=True)
    tiny.write_jsonl(Path("copy", file), [row])
    job = write_json(
        "job.json", {"model_name_or_path": llama, "train_datasets": f"{name}::copy", "log_type": "tensorboard"}
    )
    assert trained in succeed(cli("check", job, "--module", f"safe_rlhf.{module}")).out
