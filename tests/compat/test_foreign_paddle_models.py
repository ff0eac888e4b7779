"""Policies in Paddle's layout, written here by a plain restatement of that layout."""

import json
import pickle
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.numpy import save_file

from burnish.compat.adoption import adopt
from burnish.config.loading import load_config

from support import tiny
from support.foreign import Hostile, metrics_of, succeed, write_json

IDS = torch.tensor([[1, 170, 5, 250, 64, 2]])


def paddle_model(source, file="model_state.pdparams", *, fused=False, bf16=False, **settings):
    """Writes the folder `paddle`, and returns the arrays in it and the logits that they stand for."""
    network = transformers.AutoModelForCausalLM.from_pretrained(source)
    network.load_state_dict({name: own.bfloat16() for name, own in network.state_dict().items()})
    config, arrays = network.config, {}
    for name, module in network.named_modules():
        for kind, weight in module.named_parameters(recurse=False):
            is_linear = isinstance(module, torch.nn.Linear) and weight is not network.model.embed_tokens.weight
            arrays[f"{name}.{kind}"] = weight.detach().t() if is_linear else weight.detach()
    for name in [name for name in arrays if fused and ".q_proj." in name]:
        q, k, v = (arrays.pop(name.replace("q_proj", f"{letter}_proj")).chunk(2, -1) for letter in "qkv")
        arrays[name.replace("q_proj", "qkv_proj")] = torch.cat([q[0], k[0], v[0], q[1], k[1], v[1]], -1)
    for name in [name for name in arrays if fused and ".gate_proj." in name]:
        halves = arrays.pop(name), arrays.pop(name.replace("gate", "up"))
        arrays[name.replace("gate", "gate_up_fused")] = torch.cat(halves, -1)
    prefix = "model." if config.model_type == "qwen3" else f"{config.model_type}."
    arrays = {
        name.replace("model.", prefix, 1): (own.bfloat16().view(torch.uint16) if bf16 else own).contiguous().numpy()
        for name, own in arrays.items()
    }
    tiny.make_tokenizer().save_pretrained("paddle")
    paddles_own = {"tensor_parallel_degree": 1, "quantization_config": {"weight_quantize_algo": None}, "alibi": False}
    write_json("paddle/config.json", config.to_dict() | paddles_own | settings)
    write_arrays(arrays, file)
    return arrays, network(IDS).logits


def write_arrays(arrays, file="model_state.pdparams"):
    if file.endswith(".json"):
        places = {name: f"part-{index % 2}{Path(file).suffixes[0]}" for index, name in enumerate(arrays)}
        write_json(f"paddle/{file}", {"weight_map": places})
        for shard in set(places.values()):
            write_arrays({name: own for name, own in arrays.items() if places[name] == shard}, shard)
    elif file.endswith(".safetensors"):
        save_file(arrays, f"paddle/{file}", {"format": "np"})
    else:
        Path("paddle", file).write_bytes(pickle.dumps(arrays | {"StructuredToParameterName@@": {}}, protocol=4))


@pytest.mark.parametrize(
    ("architecture", "file", "options"),
    [
        ("llama", "model_state.pdparams", {}),
        ("llama", "model.safetensors", {}),
        ("llama", "model_state.pdparams.index.json", {"fused": True, "bf16": True}),
        ("qwen2", "model.safetensors.index.json", {"fused": True, "bf16": True}),
        ("qwen3", "model.safetensors", {}),
        ("window", "model_state.pdparams", {}),
    ],
)
def test_a_policy_gives_its_own_outputs(model_of, architecture, file, options):
    _, logits = paddle_model(model_of(architecture), file, **options)
    path = adopt(load_config({"model": "paddle", "data": "unused"})).model
    torch.testing.assert_close(
        transformers.AutoModelForCausalLM.from_pretrained(path, dtype="float32")(IDS).logits, logits
    )


def test_a_policy_trains_as_actor_and_critic_and_clearing_the_cache_leaves_its_adapter_whole(cli, grpo):
    paddle_model(grpo["model"])
    keys = grpo | {"model": "paddle", "method": "ppo", "critic.model": "paddle", "lora.rank": 2, "steps": 1}
    assert "It fits" in succeed(cli("check", keys)).out
    succeed(cli("train", keys))
    assert metrics_of("run")[0]["critic_grad_norm"] > 0
    succeed(cli("clear-cache"))
    succeed(cli("export", "run", "merged", "--merge"))
    assert json.loads(Path("merged/config.json").read_text()).keys().isdisjoint({"alibi", "quantization_config"})
    succeed(cli("train", keys | {"steps": 2}))


def test_a_reward_model_of_the_pairs_script_scores_the_text_with_no_template(cli, llama, monkeypatch):
    monkeypatch.setattr("torch.cpu._is_avx512_bf16_supported", lambda: False)
    arrays, _ = paddle_model(llama, architectures=["LlamaModelForScore"])
    head = arrays.pop("lm_head.weight")[:, 7:8].copy()
    write_arrays(arrays | {"score_head.weight": head})
    network = transformers.AutoModelForCausalLM.from_pretrained(llama)
    network.load_state_dict({name: own.bfloat16() for name, own in network.state_dict().items()})
    expected = network(tiny.make_tokenizer()("Why?So.</s>", return_tensors="pt").input_ids).logits[0, -1, 7].item()
    rows = tiny.write_jsonl(Path("rows.jsonl"), [{"prompt": "Why?", "completion": "So."}])
    assert json.loads(succeed(cli("score", "model:paddle", rows)).out)["reward"] == pytest.approx(expected, abs=1e-5)


def rename(name):
    return lambda _: Path("paddle/model_state.pdparams").rename(f"paddle/{name}")


@pytest.mark.parametrize(
    ("settings", "damage", "message"),
    [
        ({"intermediate_size": 48}, None, "'{paddle}' does not fit its config.json: model.layers.0.mlp.down_proj"),
        ({}, lambda arrays: write_arrays(dict(list(arrays.items())[:-1])), "lm_head.weight is missing"),
        ({}, lambda arrays: write_arrays(arrays | {"more": Hostile()}), "never loaded"),
        ({}, lambda _: Path("paddle/model_state.pdparams").write_bytes(b""), "Cannot read the weights"),
        ({}, rename("model_state.tp00.pdparams"), "merge_tp_and_pp_params.py"),
        ({}, rename("lora_model_state.pdparams"), "merge_lora_params.py"),
        ({}, lambda _: Path("paddle/tokenizer.json").unlink(), "tokenizer=FOLDER"),
        ({"model_type": "chatglm_v2"}, None, "read only for llama"),
        ({"alibi": True}, None, "sets alibi"),
    ],
)
def test_check_refuses_what_would_not_load(cli, grpo, settings, damage, message):
    arrays, _ = paddle_model(grpo["model"], **settings)
    if damage:
        damage(arrays)
    done = cli("check", grpo | {"model": "paddle"})
    assert done.code == 2 and message.format(paddle=Path("paddle").absolute()) in done.err
    assert not Path("ran").exists()
    if "tokenizer=" in message:
        succeed(cli("check", grpo | {"model": "paddle", "tokenizer": grpo["model"]}))
