"""Exports under Transformers 4.57, which llama.cpp's converter pins. CONTRIBUTING.md says how to run these."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import transformers
from torch.testing import assert_close

from burnish.config.loading import load_config
from burnish.data.template import Template
from burnish.model.saving import save_model

from support import tiny
from support.model_folders import gemma_3

OLD = os.environ.get("TRANSFORMERS4")
needs_old = pytest.mark.skipif(not OLD, reason="TRANSFORMERS4 names no folder with Transformers 4.57")

SIZES = tiny.ARCHITECTURES["llama"][1]
ROPE = {"rope_type": "default", "rope_theta": 321.0}
SCALED = ROPE | {"factor": 8.0, "original_max_position_embeddings": 64}
LONG = {"short_factor": [1.0, 1.5, 2.0, 2.5], "long_factor": [2.0] * 4, "original_max_position_embeddings": 64}
BY_LAYER = {
    "full_attention": ROPE | {"rope_type": "linear", "factor": 8.0},
    "sliding_attention": ROPE | {"rope_theta": 45.0},
}
WINDOWS = {"head_dim": 16, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
MODELS = {
    **{name: (kind, sizes | {"rope_parameters": ROPE}) for name, (kind, sizes) in tiny.ARCHITECTURES.items()},
    **{name: tiny.ARCHITECTURES[name] for name in ("gpt2", "alibi", "recurrent")},
    "llama 3": (
        "llama",
        SIZES | {"rope_parameters": SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    ),
    "yarn": ("qwen2", SIZES | {"rope_parameters": SCALED | {"rope_type": "yarn"}}),
    "gemma 3": ("gemma3_text", SIZES | WINDOWS | {"rope_parameters": BY_LAYER}),
    "phi 3": ("phi3", SIZES | {"rope_parameters": ROPE}),
    "long phi 3": (
        "phi3",
        SIZES | {"original_max_position_embeddings": 64, "rope_parameters": ROPE | {"rope_type": "longrope"} | LONG},
    ),
    "neox": ("gpt_neox", SIZES | {"rope_parameters": ROPE | {"partial_rotary_factor": 0.5}}),
    "qwen 3 experts": ("qwen3_moe", SIZES | EXPERTS | {"num_experts": 4, "rope_parameters": ROPE}),
    "glm": ("glm4_moe", SIZES | EXPERTS | {"n_routed_experts": 4, "rope_parameters": ROPE}),
    "gpt-oss": (
        "gpt_oss",
        SIZES
        | WINDOWS
        | {"num_local_experts": 4, "rope_parameters": SCALED | {"rope_type": "yarn", "truncate": False}},
    ),
    "smollm 3": ("smollm3", SIZES | {"rope_parameters": ROPE}),
    "lfm 2": ("lfm2", SIZES | {"layer_types": ["conv", "full_attention"], "rope_parameters": ROPE}),
}
# What a folder computes. It runs under both versions.
READER = """
import json, sys
if __name__ == "__main__":
    sys.modules["kernels"] = None  # this environment's needs a newer hub client than Transformers 4 takes
import torch, transformers

def read(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    options = {"attn_implementation": "eager", "output_loading_info": True}  # the old default drops a soft cap
    network, report = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    assert not report["missing_keys"] and not report["unexpected_keys"], report
    inputs = tokenizer("ab a <x>b ab, 12", return_tensors="pt")
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "ab"}], tokenize=False)
    return {
        "text": [inputs.input_ids.tolist(), tokenizer.decode(inputs.input_ids[0], skip_special_tokens=True), chat],
        "ends": [tokenizer.bos_token_id, tokenizer.eos_token_id, network.generation_config.eos_token_id],
        "answer": network.generate(**inputs, max_new_tokens=2, do_sample=False).tolist(),
        "logits": network(torch.arange(3, 33)[None]).logits[0, :, :8].tolist(),
    }

def attempt(folder):
    try:
        return read(folder)
    except Exception as error:
        return {"error": repr(error)}

if __name__ == "__main__":
    assert transformers.__version__.startswith("4.57.")
    with open(sys.argv[1], "w") as file:
        json.dump({folder: attempt(folder) for folder in sys.argv[2:]}, file)
"""


def tokenizer_of(kind, **options):
    """Of a family's own class, which Transformers 4 rebuilds in parts from the saved settings."""
    pieces = ["<pad>", "<s>", "</s>", "<unk>", "▁", "Ġ", "a", "b", ",", "1", "2", "ab"]
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = getattr(transformers, kind)(vocab=vocabulary, merges=[("a", "b")], **special, **options)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<x>"]})
    tokenizer.chat_template = tiny.TEMPLATE
    return tokenizer


TOKENIZERS = {
    "Llama's tokenizer": ("llama", "LlamaTokenizer", {"add_bos_token": True, "add_prefix_space": True}),
    "Llama's without a BOS": ("llama", "LlamaTokenizer", {"add_bos_token": False}),
    "Gemma's tokenizer": ("capped", "GemmaTokenizer", {"add_bos_token": True}),
    "Qwen's tokenizer": ("qwen2", "Qwen2Tokenizer", {}),
    "GPT-2's tokenizer": ("gpt2", "GPT2Tokenizer", {}),
}
CASES = [*MODELS, *TOKENIZERS, "gemma 3 with images", "a template with defaults"]


def save_case(name, home):
    """Returns the folder that Transformers wrote, and Burnish's export of it."""
    start, target = home / name / "start", home / name / "export"
    if name in MODELS:
        with patch.dict(tiny.ARCHITECTURES, case=json.loads(json.dumps(MODELS[name]))):
            tiny.make_model(start, "case")
    elif name == "gemma 3 with images":
        gemma_3(start)
    elif name == "a template with defaults":
        keys = {"model": "any", "data": "none", "system_prompt": "Hi.", "template_kwargs": {"enable_thinking": True}}
        Template(tokenizer := tiny.make_tokenizer(), load_config(keys), frozenset([tiny.EOS]))
        tiny.make_model(start, tokenizer=tokenizer)
    else:
        architecture, kind, options = TOKENIZERS[name]
        tiny.make_model(start, architecture, tokenizer=tokenizer_of(kind, **options))
    save_model(tiny.load(str(start), forward="plain"), target)
    return start, target


def read_here(folder):
    scope = {"__name__": "reader"}
    exec(READER, scope)
    return scope["read"](folder)


def assert_same(found, expected):
    assert found | {"logits": None} == expected | {"logits": None}
    assert_close(torch.tensor(found["logits"]), torch.tensor(expected["logits"]), atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def under_old(tmp_path_factory):
    """One process reads them all, since starting it takes longer than reading."""
    home = tmp_path_factory.mktemp("old")
    folders = {name: save_case(name, home) for name in CASES}
    exports = [str(target) for _, target in folders.values()]
    command = [sys.executable, "-c", READER, str(home / "found.json"), *exports]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": OLD}, check=True)
    found = json.loads((home / "found.json").read_text())
    return {name: (start, target, found[str(target)]) for name, (start, target) in folders.items()}


@needs_old
@pytest.mark.parametrize("name", CASES)
def test_an_export_computes_the_same_under_both_versions(under_old, name):
    start, target, found = under_old[name]
    assert "error" not in found, found["error"]
    assert_same(found, expected := read_here(start))
    assert_same(read_here(target), expected)


@pytest.mark.parametrize("name", ["llama 3", "gemma 3", "long phi 3", "qwen 3 experts", "Llama's tokenizer"])
def test_the_keys_for_the_older_version_change_nothing_in_the_newer(tmp_path, name):
    start, target = save_case(name, tmp_path)
    assert_same(read_here(target), read_here(start))
    assert name in TOKENIZERS or json.loads(Path(target, "config.json").read_text())["rope_theta"] == 321
