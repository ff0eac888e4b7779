"""LoRA on the stacked weights of experts, against PEFT."""

import peft
import pytest
import torch
from torch.testing import assert_close

import burnish
from burnish.errors import InputError
from burnish.objectives.terms import Outputs

from support import tiny
from support.families import make_family, stock_network

ROWS = [{"prompt": f"{n} and {n}?", "completion": f"{2 * n}"} for n in range(4)]


def adapted_matrices(model):
    wrappers = (layer for layer in model.network.modules() if isinstance(layer, peft.tuners.lora.ParamWrapper))
    return {wrapper.parameter_name for wrapper in wrappers} - {"weight"}


@pytest.mark.parametrize(
    ("family", "targets"),
    [("gpt_oss", ["all-linear", "experts"]), ("nemotron_h", ["all-linear", "experts"]), ("qwen3_moe", ["experts"])],
)
def test_a_trained_adapter_gives_pefts_results_and_gradients_and_merges(tmp_path, family, targets):
    path, sequences = make_family(tmp_path / "base", family), tiny.branching_sequences()
    keys = {"method": "sft", "data": tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS), "steps": 1, "optim.lr": 0.05}
    trained = burnish.train(keys, model=path, lora={"rank": 4, "targets": targets}, output=str(tmp_path / "run")).model
    theirs = peft.PeftModel.from_pretrained(stock_network(path), trained, is_trainable=True).eval()
    expected = torch.cat([tiny.logprobs_by_hand(theirs, sequence)[1] for sequence in sequences])
    expected.mean().backward()
    gradients = tiny.gradients(theirs.get_base_model())
    assert all(grad.any() for name, grad in gradients.items() if "experts" in name)

    ours = tiny.load(str(trained), lora={})
    assert ours.backend and len(adapted_matrices(ours)) == 2
    found = torch.cat([result.logprobs for result in ours.run(sequences, Outputs())])
    found.mean().backward()
    assert_close((found, tiny.gradients(ours.network)), (expected, gradients), atol=2e-5, rtol=1e-4)
    merged = tiny.load(str(trained)).infer(sequences, Outputs(), 10**4)
    assert_close(torch.cat([result.logprobs for result in merged]), expected, atol=2e-5, rtol=1e-4)


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    return make_family(tmp_path_factory.mktemp("model"), "gpt_oss")


@pytest.mark.parametrize(
    ("targets", "matrices"),
    [
        (["q_proj"], set()),
        (["q_proj", "down_proj"], {"down_proj"}),
        (["mlp.experts.gate_up_proj", "mlp.experts.down_proj"], {"gate_up_proj", "down_proj"}),
    ],
)
def test_a_target_may_name_one_of_their_matrices(gpt_oss, targets, matrices):
    assert adapted_matrices(tiny.load(gpt_oss, lora={"targets": targets})) == matrices


def test_the_adapted_copy_of_their_weights_is_not_kept_for_the_backward_pass(gpt_oss):
    model, shapes = tiny.load(gpt_oss, lora={"targets": ["experts"]}), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: shapes.append(tensor.shape) or tensor, lambda t: t):
        model.run(tiny.branching_sequences(), Outputs())
    assert shapes and (4, 32, 96) not in shapes


def test_frozen_experts_get_no_adapter(gpt_oss, tmp_path):
    assert adapted_matrices(tiny.load(gpt_oss, lora={"targets": ["experts"]}, freeze=["down_proj"])) == {"gate_up_proj"}
    with pytest.raises(InputError, match="which is frozen"):  # here PEFT itself takes all-linear to include them
        tiny.load(make_family(tmp_path, "mixtral"), lora={}, freeze=["experts"])


def test_what_cannot_work_is_refused(gpt_oss, llama):
    with pytest.raises(InputError, match=r"lora\.dropout: PEFT has no dropout"):
        tiny.load(gpt_oss, lora={"targets": ["experts"], "dropout": 0.1})
    with pytest.raises(InputError, match="has no layer 'experts'"):
        tiny.load(llama, lora={"targets": ["experts"]})
