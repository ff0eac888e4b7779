"""Other tools' checkpoints and data, against plain restatements of their documented formats."""

import json
import random
from pathlib import Path

import pytest
import torch
import transformers
from pytest import approx
from safetensors.torch import save_file
from torch.nn.functional import gelu, silu

from burnish import InputError
from burnish.compat.adoption import adopt
from burnish.compat.cpm_vocabulary import read_vocabulary
from burnish.config.loading import load_config
from burnish.data.groups import TokenSequence
from burnish.objectives.terms import Outputs
from burnish.observe.trace import Trace
from burnish.training.job import Job
from burnish.training.loaded import LoadedJob

from support import tiny
from support.foreign import PIECES, Hostile, binary_dataset, cpm_files, cpm_weights, translate, write_json

IDS = [1, 270, 5, 290, 264, 2]


def cpm_logits(weights, ids, *, scale, activation=silu, masks=(), alpha=0):
    def linear(name, states):
        output = states @ weights[f"{name}.weight"].T / (states.shape[-1] ** 0.5 if scale else 1)
        down, up = (weights.get(f"{name}.lora.lora_{half}") for half in "AB")
        return output if down is None else output + alpha / len(down) * states @ down.T @ up.T

    def norm(name, states):
        return states * (states.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weights[f"{name}.weight"]

    def rotate(heads):
        angles = torch.arange(len(ids))[:, None] * 10000 ** (-torch.arange(4) / 4)
        turned = torch.complex(heads[..., :4], heads[..., 4:]) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([turned.real, turned.imag], -1)

    states = weights["input_embedding.weight"][ids] / (24**0.5 if scale else 1)
    for index, (no_attention, no_ffn) in enumerate(masks or [(False, False)] * 2):
        attention, ffn = f"encoder.layers.{index}.self_att", f"encoder.layers.{index}.ffn"
        if not no_attention:
            normed = norm(f"{attention}.layernorm_before_attention", states)
            q, k, v = (
                linear(f"{attention}.self_attention.project_{n}", normed).view(len(ids), -1, 8).transpose(0, 1)
                for n in "qkv"
            )
            scores = rotate(q) @ rotate(k).repeat_interleave(2, 0).mT / 8**0.5 + torch.full((len(ids),) * 2, -1e9).triu(
                1
            )
            mixed = (scores.softmax(-1) @ v.repeat_interleave(2, 0)).transpose(0, 1).flatten(1)
            states = states + linear(f"{attention}.self_attention.attention_out", mixed)
        if not no_ffn:
            normed = norm(f"{ffn}.layernorm_before_ffn", states)
            inner = activation(linear(f"{ffn}.ffn.w_in.w_0", normed)) * linear(f"{ffn}.ffn.w_in.w_1", normed)
            states = states + linear(f"{ffn}.ffn.w_out", inner)
    return linear("lm_head", norm("encoder.output_layernorm", states))


def imported(*words):
    return adopt(translate("bmtrain", ["finetune", *words], "data=unused")).model


def assert_imported_as(path, logits):
    [result] = tiny.load(path).infer([TokenSequence.from_parts([], IDS)], Outputs(), 99)
    assert result.logprobs.tolist() == approx(logits.log_softmax(-1)[range(5), IDS[1:]].tolist(), abs=1e-4)


@pytest.mark.parametrize("scale", [True, False])
def test_a_cpm_checkpoint_and_its_lora_delta_give_its_own_outputs(scale):
    weights, files = cpm_weights(), cpm_files(**({} if scale else {"scale": False}))
    torch.save(weights, "model.pt")
    assert_imported_as(imported(*files, "--load", "model.pt"), cpm_logits(weights, IDS, scale=scale))
    modules = [f"encoder.layers.{index}.self_att.self_attention.project_k.lora" for index in range(2)]
    delta = {
        f"{name}.lora_{half}": torch.randn(shape) / 4
        for name in modules
        for half, shape in (("A", (2, 24)), ("B", (16, 2)))
    }
    torch.save(delta, "delta.pt")
    torch.save(weights | delta, "both.pt")
    expected = cpm_logits(weights | delta, IDS, scale=scale, alpha=3)
    assert_imported_as(
        imported(*files, "--load", "model.pt", "--load-delta", "delta.pt", "--lora-alpha", "3"), expected
    )
    assert_imported_as(imported(*files, "--load", "both.pt", "--lora-alpha", "3"), expected)


def test_a_cpm_model_with_gelu_and_dropped_blocks():
    masks = [[True, False], [False, True]]
    weights = {name: v for name, v in cpm_weights().items() if ".0.self_att." not in name and ".1.ffn." not in name}
    torch.save(weights, "model.pt")
    path = imported(*cpm_files(activate_fn="gelu", mask_modules=masks), "--load", "model.pt")
    assert_imported_as(path, cpm_logits(weights, IDS, scale=True, activation=gelu, masks=masks))
    with pytest.raises(InputError, match="does not fit"):
        imported(*cpm_files(), "--load", "model.pt")
    with pytest.raises(InputError, match="Did you mean 'dim_ff'"):
        imported(*cpm_files(dim_f=3))


def test_the_vocabulary_takes_the_longest_match_or_else_bytes():
    def by_hand(text):
        if not text:
            return []
        if piece := max((own for own in PIECES[259:] if text.startswith(own)), key=len, default=""):
            return [PIECES.index(piece), *by_hand(text[len(piece) :])]
        return [3 + byte for byte in text[0].encode()] + by_hand(text[1:])

    cpm_files()
    read_vocabulary(Path("vocabs.txt")).save_pretrained("saved")
    tokenizer, draws = transformers.AutoTokenizer.from_pretrained("saved"), random.Random(0)
    for _ in range(300):
        text = "".join(draws.choices([*"abcde \n中文é(*\\]-Z", "abcd", "<0x41>"], k=draws.randrange(12)))
        assert tokenizer(text)["input_ids"] == [1, *by_hand(text)]
        assert tokenizer.decode(by_hand(text), clean_up_tokenization_spaces=False) == text


def test_no_pickled_code_runs_from_weights_or_records():
    torch.save({"weight": Hostile()}, "model.pt")
    with pytest.raises(InputError, match="never loaded"):
        imported(*cpm_files(), "--load", "model.pt")
    with pytest.raises(InputError, match=r"record 2: .* only plain values"):
        adopt(
            translate(
                "bmtrain", ["pretrain", *cpm_files(), "--dataset", binary_dataset("set", [{"output": "a"}, Hostile()])]
            )
        )
    assert not Path("ran").exists()


def data_of(*words):
    job = Job(adopt(translate("bmtrain", ["finetune", *cpm_files(), *words], "device=cpu")))
    texts = [[job.template.decode(ids, special=True) for ids in (s.ids, s.ids[s.trained])] for [s] in job.data]
    return texts, [part.source.weight for part in job.data.parts]


def test_mixtures_weights_transforms_and_joined_dialogues():
    binary_dataset("one", [{"q": {"text": "a"}, "a": "bcd" * n} for n in (1, 2, 3, 99)])
    Path("two").mkdir()
    tiny.write_jsonl(Path("two/data.jsonl"), [{"text": "yes"}, {"text": ""}])
    Path("plain.py").write_text(
        "def transform(data, num_sample, r):\n    return {'output': data['text']} if data['text'] else None\n"
    )
    first = {
        "task_name": "qa",
        "dataset_name": "one",
        "path": "one",
        "transforms": [{"input": "$q.text", "output": "$a"}],
    }
    second = {"task_name": "lm", "dataset_name": "two", "path": "two", "weight": 0.5, "transforms": "plain.py"}
    words = ["--dataset", write_json("mix.json", [first, second]), "--max-length", "12"]
    with pytest.raises(InputError, match="trust_remote_code=true"):
        data_of(*words)
    texts, weights = data_of(*words, "trust_remote_code=true")
    assert (texts[0], texts[-1], len(texts), weights) == (
        ["<s>abcd</s>", "bcd</s>"],
        ["<s>yes</s>", "yes</s>"],
        4,
        [4, 1],
    )
    joined, _ = data_of(*words, "--train-task-id", "0", "--concat-data")
    assert [trained for _, trained in joined] == ["bcd</s>bcdbcd</s>", "bcdbcdbcd</s>"]
    write_json("mix.json", [first | {"incontext_weight": [0, 1]}])
    assert data_of(*words)[0][1] == ["<s>abcdbcd</s><s>abcd</s>", "bcdbcd</s>"]


def for_score(base, architecture, *, paddle=False, **settings):
    """Returns the folder, and the documented forward pass: the head on the last token's final state."""
    network, head = (
        transformers.AutoModel.from_pretrained(base),
        torch.nn.Linear(32, 1, bias=settings.get("score_bias", False)),
    )
    prefix = "llama" if paddle else network.base_model_prefix
    tensors = {
        f"{prefix}.{n}": v.T.contiguous() if paddle and "_proj" in n else v for n, v in network.state_dict().items()
    }
    tensors |= {f"score_head.{n}": v.T.contiguous() if paddle else v for n, v in head.state_dict().items()}
    tensors |= {
        "normalizer.mean": torch.tensor([0.5]),
        "normalizer.var": torch.tensor([4.0]),
        "normalizer.count": torch.tensor([9]),
    }
    (tokenizer := tiny.make_tokenizer(None)).save_pretrained("beaver")
    write_json("beaver/config.json", network.config.to_dict() | {"architectures": [architecture], **settings})
    save_file(tensors, "beaver/model.safetensors") if paddle else torch.save(tensors, "beaver/pytorch_model.bin")
    ids = tokenizer("BEGINNING OF CONVERSATION: USER: Why? ASSISTANT:So.</s>", return_tensors="pt").input_ids
    return head(network(ids).last_hidden_state[0, -1]).item()


@pytest.mark.parametrize(
    ("base", "architecture", "settings", "shown"),
    [
        ("llama", "LlamaModelForScore", {"bias": False, "do_normalize": False}, lambda raw: raw),
        ("llama", "LlamaModelForScore", {"paddle": True}, lambda raw: raw),
        ("llama", "LlamaForScore", {"score_bias": True, "do_normalize": True}, lambda raw: (raw - 0.5) / 2),
        ("gpt2", "GPT2ForScore", {"score_bias": True, "do_normalize": True, "score_type": "cost"}, lambda raw: raw / 2),
    ],
)
def test_a_for_score_checkpoint_gives_its_own_scores(cli, model_of, monkeypatch, base, architecture, settings, shown):
    monkeypatch.setattr("torch.cpu._is_avx512_bf16_supported", lambda: False)
    raw = for_score(model_of(base), architecture, **settings)
    rows = tiny.write_jsonl(Path("rows.jsonl"), [{"prompt": "Why?", "completion": "So."}])
    found = [
        json.loads(cli("score", spec, rows).out)["reward"]
        for spec in ("model:beaver", "{source: 'model:beaver', logit: true}")
    ]
    assert found == approx([shown(raw), raw], abs=1e-5)


def test_a_for_score_checkpoint_is_a_critic_with_its_bias(grpo, llama):
    raw = for_score(llama, "LlamaForScore", score_bias=True)
    job = Job(adopt(load_config(grpo | {"method": "ppo", "reward": "model:beaver"})))
    critic = LoadedJob(job, Trace()).algorithm.critics["value"]
    ids = job.template.encode("<s>BEGINNING OF CONVERSATION: USER: Why? ASSISTANT:So.</s>")
    [result] = critic.forward([[TokenSequence.from_parts(ids, [5])]], Outputs(logprobs=False, values=True))
    assert result.values.item() == approx(raw, abs=1e-5)
