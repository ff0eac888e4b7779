"""Which weights are trained, and tokens that a key adds."""

from pathlib import Path

import pytest
import torch
import transformers

import burnish

from support import tiny
from support.interruptions import interrupt


def changed(before, after):
    before, after = tiny.weights(Path(before)), tiny.weights(Path(after))
    return {name for name, value in before.items() if not torch.equal(value, after[name])}


@pytest.mark.parametrize("lora", [None, {"rank": 2}], ids=["whole", "lora"])
def test_frozen_weights_stay_as_they_were(offline, cli, lora):
    base = tiny.make_model("base", num_hidden_layers=11)
    keys = offline | {"model": base, "method": "sft", "freeze": ["embed_tokens", "layers.[0-8]", "k_*"], "lora": lora}
    interrupt(keys | {"steps": 2, "optim.weight_decay": 0.1}, 1)
    burnish.train(keys, steps=2, optim={"weight_decay": 0.1})
    assert cli("export", "--merge", "run", "plain").code == 0
    free = {name for name in tiny.weights(Path(base)) if (".9." in name or ".10." in name) and "k_proj" not in name}
    expected = {name for name in free if "_proj" in name} if lora else free | {"model.norm.weight", "lm_head.weight"}
    assert changed(base, "plain") == expected


def test_either_name_of_a_tied_matrix_freezes_it(offline, model_of):
    outcome = burnish.train(offline, model=model_of("qwen2"), method="sft", freeze="lm_head", steps=1)
    untouched = tiny.weights(outcome.model).keys() - changed(model_of("qwen2"), outcome.model)
    assert untouched == {"model.embed_tokens.weight"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"freeze": "embed_token"}, "Did you mean 'embed_tokens'?"),
        ({"freeze": "layers.2", "lora.rank": 2}, "'layers.2' matches no weight"),
        ({"freeze": "weight"}, "no weight to train"),
        ({"freeze": "layers", "lora.rank": 2}, "no layer to adapt"),
    ],
)
def test_patterns_that_match_nothing_or_everything_are_refused_before_loading(offline, cli, settings, message):
    done = cli("check", offline | settings, "method=sft")
    assert done.code == 2 and message in done.err


@pytest.mark.parametrize(("lora", "rows"), [(None, 260), ({"rank": 2}, 260), ({"rank": 2}, 288)])
def test_added_tokens_are_trained_and_saved(offline, cli, lora, rows):
    base, data = tiny.make_model("base", vocab_size=rows), [{"prompt": "Why <a>?", "completion": "<b> so"}]
    keys = offline | {"model": base, "method": "sft", "data": data, "add_tokens": ["<a>", "<b>", "</s>"], "steps": 1}
    start = tiny.load(base, add_tokens=keys["add_tokens"]).network.get_input_embeddings().weight
    burnish.train(keys, lora=lora)
    assert cli("export", "--merge", "run", "plain").code == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained("plain")
    assert tokenizer("<a><b>")["input_ids"] == [tiny.BOS, 260, 261] and tiny.EOS in tokenizer.all_special_ids
    assert (tiny.weights(Path("plain"))["model.embed_tokens.weight"] != start)[260:262].all()
    assert tiny.load("plain", add_tokens=keys["add_tokens"]).info.vocabulary == max(rows, 262)
