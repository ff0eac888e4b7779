"""Hugging Face classifiers as rewards."""

import json
import string
from pathlib import Path

import pytest
import torch
import transformers

import burnish
from burnish.config.layout import Parallel
from burnish.config.parts import Runtime
from burnish.config.rewards import RewardPart
from burnish.model.hardware import Hardware
from burnish.rewards.base import Completion
from burnish.rewards.classifiers import ClassifierScorer

from support import tiny

ROWS = [{"prompt": "the film was", "completion": text} for text in (" good", "a very long and dull one", ", i think")]
JOINED = ["the film was good", "the film was a very long and dull one", "the film was, i think"]


def encoder(labels, **settings):
    pieces = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        ",",
        *(p + c for p in ("", "##") for c in string.ascii_lowercase),
    ]
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.BertConfig(vocab_size=len(pieces), max_position_embeddings=48, initializer_range=0.5, **sizes)
    config.update({"id2label": dict(enumerate(labels)), **settings})
    torch.manual_seed(0)
    network = transformers.BertForSequenceClassification(config).eval()
    tokenizer = transformers.BertTokenizer(vocab={piece: index for index, piece in enumerate(pieces)})
    for part in (network, tokenizer):
        part.save_pretrained("encoder")
    return lambda *texts: network(**tokenizer(*texts, return_tensors="pt")).logits[0].detach()


def near(values):
    return pytest.approx([float(value) for value in values], abs=1e-5)


def scores(cli, options="", rows=ROWS, model="encoder"):
    done = cli("score", f"{{source: 'model:{model}', {options}}}", tiny.write_jsonl(Path("rows.jsonl"), rows))
    return [json.loads(line)["reward"] for line in done.out.splitlines()] if done.code == 0 else done.err


@pytest.fixture(autouse=True)
def _float32(monkeypatch):
    monkeypatch.setattr("torch.cpu._is_avx512_bf16_supported", lambda: False)


def test_the_reward_is_the_chosen_labels_probability_whatever_the_padding(cli):
    logits = encoder(["Bad", "Fair", "Good"])
    assert scores(cli, "label: fair") == near([logits(text).softmax(0)[1] for text in JOINED])
    assert scores(cli, "label: 0, logit: true") == near([logits(text)[0] for text in JOINED])
    alone = [logits(row["completion"]).softmax(0)[2] for row in ROWS]
    assert scores(cli, "label: Good, input: completion") == near(alone)
    assert "Bad, Fair, Good" in scores(cli)
    assert "Did you mean 'Good'" in scores(cli, "label: goood")
    assert "no chat template" in scores(cli, "label: 1, input: chat")
    for file in [*Path("encoder").glob("*token*"), *Path("encoder").glob("vocab*")]:
        file.unlink()
    assert "no tokenizer files" in scores(cli, "label: 1")


def test_independent_labels_get_a_sigmoid(cli):
    logits = encoder(["rude", "kind"], problem_type="multi_label_classification")
    assert scores(cli) == near([logits(text).sigmoid()[1] for text in JOINED])


def test_an_encoder_with_one_output_reads_a_pair_and_fails_a_text_that_is_too_long(cli):
    logits = encoder(["score"])
    *found, long = scores(cli, rows=[*ROWS, {"prompt": "x", "completion": "y " * 60}])
    assert found == near([logits(*row.values())[0] for row in ROWS])
    assert long is None


def test_a_decoder_with_labels_reads_its_own_chat_template(cli, llama):
    network = transformers.AutoModelForSequenceClassification.from_pretrained(llama, num_labels=2).eval()
    for part in (network, tokenizer := tiny.make_tokenizer()):
        part.save_pretrained("decoder")
    texts = [f"<s>u:{row['prompt']}</s>a:{row['completion']}</s>" for row in ROWS]
    logits = [network(**tokenizer(text, add_special_tokens=False, return_tensors="pt")).logits[0] for text in texts]
    assert scores(cli, model="decoder") == near([own.softmax(0)[1].detach() for own in logits])


def test_ppo_trains_against_an_encoder_with_another_tokenizer(grpo):
    logits = encoder(["no", "yes"])
    burnish.train(grpo, method="ppo", reward="model:encoder", steps=1, data=[{"prompt": "so "}])
    samples = tiny.read_jsonl(Path("run/samples.jsonl"))
    assert [s["reward"] for s in samples] == near([logits("so " + s["completion"]).softmax(0)[1] for s in samples])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_offloaded_classifier_rests_on_the_host(device):
    logits, runtime = encoder(["Score"]), Runtime(device, "fp32", layout=Parallel(offload=["idle"]))
    scorer = ClassifierScorer("encoder", RewardPart(source="model:encoder"), runtime)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scorer, "_hardware", Hardware(torch.device("meta")))  # stands for any other device
        scorer.load()
    assert [verdict.value for verdict in scorer.score([Completion("", "good", [], {})])] == near(logits("good"))
    assert scorer._network.device.type == "cpu"
