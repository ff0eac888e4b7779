"""PaddleNLP's scripts: which one a config is for, what it becomes, and what is then trained."""

import json
import math
from pathlib import Path

import pytest
import transformers
import yaml
from pytest import approx

from burnish import InputError
from burnish.config.loading import load_config

from support import tiny
from support.foreign import PADDLE_PAIRS, PADDLE_SFT, PADDLE_YAML, PADDLENLP, metrics_of, succeed, translate, write_json
from support.servers import scripted

TODAY = yaml.safe_load(PADDLE_YAML)
ON_CPU = {"device": "cpu", "precision": "fp32"}


def test_todays_yaml_under_its_launcher(cli):
    Path("grpo.yaml").write_text(PADDLE_YAML)
    launcher = ["python", "-u", "-m", "paddle.distributed.launch", "--devices", "0,1,2,3", "rl/run_rl.py"]
    words = [*launcher, "grpo.yaml", "--tensor_parallel_degree", "2", "--global_mini_batch_size", "2"]
    config = load_config(yaml.safe_load(succeed(cli("from", "--print", "paddlenlp", *words)).out))
    assert (config.method, config.parallel.data, config.parallel.tensor) == ("grpo", 2, 2)
    assert (config.batch_size, config.rollout.steps_per_round, config.rollout.group_size) == (2, 4, 4)
    assert (config.optim.lr, config.kl, config.rl.clip, config.rl.clip_high) == (3e-7, 0.002, 0.2, 0.25)
    assert (config.rollout.max_prompt_tokens, config.epochs, config.data[0].unique) == (100, 1, False)


def test_each_generation_of_the_rl_script_has_its_own_batches_and_defaults():
    unsized = {name: value for name, value in TODAY.items() if not name.startswith(("global_", "max_prompt"))}
    by_device = {"per_device_prompt_batch_size": 6, "gradient_accumulation_steps": 4, "label_key": "tgt"}
    configs = [translate("paddlenlp", job) for job in (unsized, unsized | by_device, PADDLENLP)]
    assert [(own.batch_size, own.rollout.steps_per_round) for own in configs] == [(8, 1), (2, 3), (2, 1)]
    assert ([own.rl.kl_clip for own in configs], configs[-1].chat_template) == ([10, 10, 50], "beaver")


def test_dapos_switches_and_ppo_with_the_rule():
    switches = {"dynamic_sampling": True, "max_gen_batches": 3, "enable_overlong_reward_buffer": True}
    rl = translate("paddlenlp", TODAY | switches).rl
    assert (rl.refill, rl.length_penalty, rl.length_buffer) == (2, 1, 256)
    ppo = {"rl_algorithm": "ppo", "use_rm_server": False, "use_rule_reward": True, "critic_learning_rate": "1e-5"}
    config = translate("paddlenlp", TODAY | ppo | {"critic_model_name_or_path": "org/critic"})
    assert (config.reward[0].source, config.reward[0].marker, config.kl) == ("number", "####", 0)
    assert (config.critic.model, config.critic.optim.lr, config.rl.reward_clip) == ("org/critic", 1e-5, 10)


@pytest.mark.parametrize("label", ["7", ["7"]])
def test_a_rendered_src_is_sampled_from_as_it_is_and_its_label_is_sent_as_text(cli, llama, label):
    Path("sums").mkdir()
    tiny.write_jsonl(Path("sums/train.jsonl"), [{"src": "[user] 3 + 4? [bot]", "tgt": label}] * 2)
    Path("job.yaml").write_text(PADDLE_YAML)
    small = {"model": llama, "batch_size": 2, "rollout.max_new_tokens": 3, **ON_CPU}
    assert "\n<s>[user] 3 + 4? [bot][[the sampled completion]]" in succeed(cli("check", "job.yaml", small)).out
    requests = []

    def answer(body):
        requests.append(body)
        return 200, {"error_code": 0, "score": [float(len(text)) for text in body["response"]]}

    with scripted(answer) as url:
        succeed(cli("train", "job.yaml", "--reward_server", url, small))
    assert {pair for body in requests for pair in zip(body["src"], body["tgt"], strict=True)} == {
        ("[user] 3 + 4? [bot]", "7")
    }


def test_a_model_keeps_the_template_that_its_prompts_were_rendered_with(cli, tmp_path):
    chatml = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    tokenizer = tiny.make_tokenizer(
        chatml + "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}", adds_bos=False
    )
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    model, question = tiny.make_model(tmp_path / "chat", tokenizer=tokenizer), [{"role": "user", "content": "3 + 4?"}]
    src = tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False)
    tiny.write_jsonl(Path("sums.jsonl"), [{"src": src, "tgt": "7"}] * 2)
    job = write_json("job.json", TODAY | {"actor_model_name_or_path": model, "train_datasets": "sums.jsonl"})
    small = {"reward": f"{tiny.__file__}:checksum", "rollout.max_new_tokens": 3, **ON_CPU}
    assert f"\n{src}[[the sampled completion]]" in succeed(cli("check", job, small)).out
    succeed(cli("train", job, small))
    saved = transformers.AutoTokenizer.from_pretrained("out/policy")
    assert saved.apply_chat_template(question, add_generation_prompt=True, tokenize=False) == src


def test_sft_takes_the_tokenizers_template_or_none_and_only_its_own_files(cli, llama, tmp_path):
    Path("chats").mkdir()
    for name in ("train.json", "dev.json", "train.jsonl"):
        tiny.write_jsonl(Path("chats", name), [{"src": ["Hi", name], "tgt": ["Hello", "Yes"]}] * 2)
    job, bare = (
        write_json("sft.json", PADDLE_SFT),
        tiny.make_model(tmp_path / "bare", tokenizer=tiny.make_tokenizer(None)),
    )
    assert "<s>u:Hi</s>a:[[Hello</s>]]u:train.json</s>a:[[Yes</s>]]" in succeed(cli("check", job, {"model": llama})).out
    for words in ([{"model": bare}], ["--chat_template", "none", {"model": llama}]):
        assert "<s>Hi[[Hello</s>]]train.json[[Yes</s>]]" in succeed(cli("check", job, *words)).out
    succeed(cli("train", job, "--lora", "1", "--lora_rank", "2", "--do_eval", "1", {"model": llama, **ON_CPU}))
    adapter = json.loads(Path("out/model/adapter_config.json").read_text())
    assert (adapter["r"], adapter["lora_alpha"], len(metrics_of("out"))) == (2, 4, 1)


@pytest.mark.parametrize(("name", "method"), [("dpo_argument.json", "dpo"), ("rm_flashmask.json", "reward")])
def test_files_of_pairs_train_the_method_that_the_name_shows(cli, llama, name, method):
    rows = [{"src": [f"Is {n} big?"], "tgt": [], "response": ["no", "yes"], "sort": [0, 1]} for n in range(8)]
    tiny.write_jsonl(Path("pairs.jsonl"), rows)
    job, small = write_json(name, PADDLE_PAIRS | {"warmup_steps": 0, "learning_rate": 1e-2}), {"model": llama, **ON_CPU}
    report = json.loads(succeed(cli("check", "--json", job, small)).out)
    assert (report["config"]["method"], report["config"]["chat_template"]) == (method, "none")
    succeed(cli("train", job, small))
    assert tiny.read_jsonl(Path("out/eval.jsonl"))[-1]["accuracy"] == 1


def test_dpos_variants_and_adapters():
    def dpo(**keys):
        return translate("paddlenlp", ["run_dpo.py", write_json("job.json", PADDLE_PAIRS | keys)])

    assert (dpo().dpo.variant, dpo().dpo.beta, dpo().batch_tokens) == ("dpo", 0.1, 2 * 64)
    simpo, orpo = dpo(loss_type="simpo", beta=2.5).dpo, dpo(loss_type="orpo", pref_loss_ratio=0.3).dpo
    assert (simpo.beta, simpo.margin, orpo.beta) == (2.5, 0.5, 0.3)
    lora = dpo(lora=True, lora_rank=64, rslora_plus=True).lora
    assert lora.alpha / lora.rank == approx(4 / math.sqrt(64) * 4)  # its scale, times its rate for B


def test_the_earlier_reward_script():
    job = {"model_name_or_path": "m", "train_datasets": "PKU-SafeRLHF-30K/train", "max_grad_norm": 0.0}
    config = translate("paddlenlp", job | {"normalizer_momentum": 0.8, "sharding": "stage2"}, "--devices", "4")
    assert (config.method, config.chat_template, config.batch_size, config.optim.clip) == ("reward", "beaver", 32, 0)
    assert (config.reward_model.normalizer, config.reward_model.momentum) == ("moving_average", 0.8)


@pytest.mark.parametrize(
    ("name", "job", "message"),
    [
        ("job.json", PADDLE_PAIRS, "does not show its script"),
        ("kto_argument.json", PADDLE_PAIRS | {"beta": 0.1}, "run_kto.py does not translate.*method=kto"),
        ("job.json", {"model_name_or_path": "m", "input_dir": "d"}, "run_pretrain.py.*method=pretrain"),
        ("job.json", PADDLE_SFT | {"do_ptq": True}, "run_quantization.py.*burnish export"),
        ("job.json", PADDLE_SFT | {"prefix_tuning": True, "num_prefix_tokens": 9}, "prefix_tuning: .*Set lora"),
        ("job.json", PADDLE_PAIRS | {"loss_type": "hinge"}, "'hinge' is not available"),
        ("job.json", PADDLE_PAIRS | {"loss_type": "sigmoid", "label_smoothing": 0.1}, "not smoothed"),
        ("job.json", PADDLE_PAIRS | {"process_reward": True}, "no single step is scored"),
    ],
)
def test_what_does_not_translate_is_named(name, job, message):
    with pytest.raises(InputError, match=message):
        translate("paddlenlp", [write_json(name, job)])
