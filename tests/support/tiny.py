"""Tiny random models and a byte tokenizer, made on the spot."""

import json

import numpy as np
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from burnish.algorithms.models import policy_spec
from burnish.config.loading import load_config
from burnish.data.groups import TokenSequence
from burnish.model.hardware import Hardware
from burnish.model.info import read_model_info
from burnish.model.loading import load_model

PAD, BOS, EOS = 0, 1, 2
VOCABULARY = 260
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% if enable_thinking %}<think>{% endif %}{% endif %}"
)
_SIZES = {
    **{"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512},
}
ARCHITECTURES = {
    "llama": ("llama", _SIZES),
    "qwen2": ("qwen2", {**_SIZES, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", {**_SIZES, "head_dim": 16}),
    "gpt2": ("gpt2", {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 512}),
    "window": ("mistral", {**_SIZES, "sliding_window": 5}),
    "capped": (
        "gemma2",
        {**_SIZES, "head_dim": 16, "sliding_window": 7, "query_pre_attn_scalar": 2}
        | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0},
    ),
    "scaled": ("granite", {**_SIZES, "logits_scaling": 3.0, "attention_multiplier": 0.6}),
    "cohere": ("cohere", {**_SIZES, "logit_scale": 0.5}),
    "biased": ("phi", _SIZES),
    "experts": ("mixtral", {**_SIZES, "num_local_experts": 3}),
    "alibi": ("bloom", {"hidden_size": 32, "n_layer": 2, "n_head": 4}),
    "recurrent": ("mamba", {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4}),
}
FAST = ["llama", "qwen2", "qwen3", "gpt2", "window", "capped", "scaled", "cohere", "biased", "experts"]


def make_tokenizer(template=TEMPLATE, *, adds_bos=True, pad="<pad>"):
    """One token per byte, and one merge: "ab"."""
    pieces = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [("a", "b")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    if adds_bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    special = {"bos_token": "<s>" if adds_bos else None, "eos_token": "</s>", "pad_token": pad}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **special)


def make_model(folder, architecture="llama", *, tokenizer=None, seed=0, **changes):
    kind, sizes = ARCHITECTURES[architecture]
    common = {"vocab_size": VOCABULARY, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": PAD}
    config = transformers.AutoConfig.for_model(kind, **{**common, "initializer_range": 0.15, **sizes, **changes})
    torch.manual_seed(seed)
    network = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in network.named_parameters():
        if name.endswith(("bias", "norm.weight")):  # zeros and ones would hide a mistake
            weight.data += 0.1 * torch.randn_like(weight)
    network.save_pretrained(folder)
    (tokenizer or make_tokenizer()).save_pretrained(folder)
    return str(folder)


def load(path, device="cpu", dtype=torch.float32, longest=256, **keys):
    config = load_config({"model": path, "data": "unused", **keys})
    return load_model(read_model_info(policy_spec(config)), Hardware(torch.device(device), dtype), longest)


def branching_sequences(seed=0, scale=1):
    """A shared header, two prompts, answers with common starts, a twin, a prefix of another, and a stranger."""
    rng = np.random.default_rng(seed)

    def draw(count):
        return rng.integers(3, VOCABULARY, count * scale).tolist()

    header, start = draw(6), draw(3)
    first, second, answer = header + draw(5), header + draw(9), start + draw(8)
    pairs = [(first, answer), (first, start + draw(4)), (second, draw(12)), (first, answer), (first, start)]
    sequences = [TokenSequence.from_parts(*pair) for pair in [*pairs, (second, draw(1)), (draw(2), draw(7))]]
    sequences[2].trained[-6:-3] = False  # a gap, as between a chat's replies
    return sequences


def gradients(network):
    found = {name: w.grad.clone() for name, w in network.named_parameters() if w.grad is not None}
    network.zero_grad()
    return found


def weights(folder):
    return {name: value for file in folder.glob("*.safetensors") for name, value in load_file(file).items()}


def assert_identical(first, second):
    assert weights(first)
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def untimed(metrics):
    return [{name: value for name, value in line.items() if name != "seconds"} for line in metrics]


def checksum(completion_ids, **_):
    """A reward that varies within every group."""
    return [sum(ids) % 97 / 97 for ids in completion_ids]


def share_from(least):
    """A toy task: the share of an answer's token ids that are at least this."""
    return lambda completion_ids, **_: [float(np.mean(np.array(ids) >= least)) for ids in completion_ids]


def mean_of(metrics, name):
    return float(np.mean([line[name] for line in metrics]))


def logprobs_by_hand(network, sequence, temperature=1.0):
    """Every log-prob at each trained token, and the tokens' own, from a stock forward."""
    ids = torch.tensor(sequence.ids).long()
    rows = (network(ids[None]).logits[0, :-1] / temperature).log_softmax(-1)[sequence.trained[1:]]
    return rows, rows.gather(1, ids[sequence.trained][:, None])[:, 0]
