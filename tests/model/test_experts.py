"""Mixtures of experts: the balancing loss against Transformers' own on one padded batch, and the loads."""

import pytest
import torch
from pytest import approx
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import MixtralPreTrainedModel

import burnish
from burnish.engine.passes import Loss, run_pass
from burnish.errors import InputError
from burnish.objectives.terms import Term

from support import tiny
from support.families import make_family, padded, stock_network
from support.marks import OLD_TRANSFORMERS
from support.token_results import results_and_gradients

WEIGHT = 0.7


def likelihood(results):
    return {"nll": Term(-sum(result.logprobs.sum() for result in results), "token", 1.0)}


def nothing(results):
    return {"nothing": Term(torch.zeros(()), "group", 1.0)}


def own_balancing_loss(path, sequences):
    """Its value and its gradients."""
    network = stock_network(path)
    loss = WEIGHT * network(**padded(sequences), output_router_logits=True).aux_loss
    loss.backward()
    return loss.item(), tiny.gradients(network)


def assert_gradients(model, expected):
    found = tiny.gradients(model.network)
    assert max(float(gradient.abs().max()) for gradient in expected.values()) > 1e-3
    assert expected.keys() <= found.keys()
    assert_close(found, {name: expected.get(name, 0 * ours) for name, ours in found.items()}, atol=1e-6, rtol=1e-4)


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return make_family(tmp_path_factory.mktemp("m"), "mixtral", output_router_logits=True, router_aux_loss_coef=WEIGHT)


@pytest.mark.parametrize("keys", [{}, {"recompute": True}, {"forward": "plain"}])
@pytest.mark.parametrize(("micro_tokens", "coupled"), [(10**4, False), (25, False), (25, True)])
def test_the_balancing_loss_is_the_models_own_over_the_step(mixtral, micro_tokens, coupled, keys):
    sequences, model = tiny.branching_sequences(), tiny.load(mixtral, **keys)
    assert bool(model.backend) == ("forward" not in keys)

    def zero(results):  # a coupled group that is run in pieces may give them no gradient at all
        return nothing(results) if coupled else {"nll": Term(0 * likelihood(results)["nll"].total, "token", 1.0)}

    loss = Loss(zero, coupled=coupled, skipped=sequences[-2:])
    metrics = run_pass(model, [sequences[:5], sequences[5:]], loss, micro_tokens).metrics()
    value, gradients = own_balancing_loss(mixtral, sequences)
    assert metrics["loss"] == metrics["balance_loss"] == approx(value, rel=1e-5)
    assert_gradients(model, gradients)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_next", "gpt_oss", "granitemoehybrid"])
def test_the_key_adds_it_to_the_objective(tmp_path, family):
    if OLD_TRANSFORMERS and family == "granitemoehybrid":
        pytest.skip("this Transformers does not declare its routers, so its own balancing loss fails too")
    path, sequences = make_family(tmp_path, family), tiny.branching_sequences()
    network = stock_network(path)
    output = network(**padded(sequences, labels=True), output_router_logits=True)
    expected = output.loss + (WEIGHT - network.config.router_aux_loss_coef) * output.aux_loss
    (2 * expected).backward()
    model = tiny.load(path, router_aux_loss_coef=WEIGHT)
    metrics = run_pass(model, [sequences], Loss(likelihood), 40, scale=2.0).metrics()
    assert metrics["loss"] == approx(expected.item(), rel=1e-5)
    assert_close(tiny.gradients(model.network), tiny.gradients(network), atol=5e-5, rtol=1e-4)


def test_an_evaluation_leaves_it_out_of_every_sets_loss(mixtral, offline):
    rows = [{"prompt": f"Is {n} big?", "completion": "no" + "!" * n} for n in range(4)]
    keys = offline | {"method": "sft", "model": mixtral, "eval_data": {"a": rows[:2], "b": rows[2:4]}}
    found, without = burnish.evaluate(keys), burnish.evaluate(keys, router_aux_loss_coef=0)
    assert found == without and min(found["a/loss"], found["b/loss"]) < found["loss"]


def test_zero_turns_it_off(mixtral):
    model = tiny.load(mixtral, router_aux_loss_coef=0)
    metrics = run_pass(model, [tiny.branching_sequences()], Loss(likelihood), 99).metrics()
    assert "balance_loss" not in metrics and metrics["loss"] == metrics["nll"]


@pytest.mark.parametrize("family", ["deepseek_v3", "gemma4"] + ["granitemoehybrid"] * OLD_TRANSFORMERS)
def test_the_key_is_refused_where_there_is_no_such_loss(tmp_path, family):
    with pytest.raises(InputError, match="has no balancing loss"):
        run_pass(tiny.load(make_family(tmp_path, family), router_aux_loss_coef=0.1), [], Loss(likelihood), 99)


@pytest.mark.parametrize("micro_tokens", [10**4, 25])
@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3"])  # whose groups overrule the likeliest experts
def test_loads_are_those_that_the_experts_were_given(tmp_path, family, micro_tokens):
    if OLD_TRANSFORMERS and family == "deepseek_v3":
        pytest.skip("this Transformers does not declare its routers")
    path, sequences = make_family(tmp_path, family, num_hidden_layers=3), tiny.branching_sequences()
    network, given = stock_network(path), {}
    for experts in (module for name, module in network.named_modules() if name.endswith(".experts")):
        experts.register_forward_pre_hook(lambda module, inputs: given.setdefault(module, []).append(inputs[1]))
    for sequence in sequences:
        network(torch.tensor(sequence.context).long()[None])
    counts = torch.stack([torch.cat(chosen).flatten().bincount(minlength=4) for chosen in given.values()])
    loads = 4 * counts / counts.sum(1, keepdim=True)
    metrics = run_pass(tiny.load(path), [sequences], Loss(likelihood), micro_tokens).metrics()
    assert [metrics[f"expert_load/{expert}"] for expert in range(4)] == approx(loads.mean(0).tolist())
    assert metrics["expert_load_max"] == approx(loads.max().item())


@pytest.mark.parametrize("declared", [True, False])
def test_a_model_that_declares_no_routers_says_that_it_logs_no_loads(mixtral, monkeypatch, caplog, declared):
    if not declared:
        monkeypatch.setattr(MixtralPreTrainedModel, "_can_record_outputs", {})
    with caplog.at_level("INFO", "burnish"):
        metrics = run_pass(tiny.load(mixtral), [tiny.branching_sequences()], Loss(likelihood), 99).metrics()
    assert ("expert_load_max" in metrics) == declared
    assert caplog.text.count("does not declare the routers of MixtralForCausalLM") == (not declared)


class Products(TorchDispatchMode):
    """Notes the types of the grouped products' operands."""

    def __init__(self):
        super().__init__()
        self.types = set()

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if "grouped_mm" in str(operator):
            self.types |= {operand.dtype for operand in arguments[:2]}
        return operator(*arguments, **keywords or {})


@pytest.mark.parametrize("keys", [{}, {"forward": "plain"}, {"lora": {"targets": ["experts"]}}])
def test_under_bf16_experts_compute_in_bf16_and_their_gradients_stay_float32(tmp_path, keys):
    path = make_family(tmp_path, "gpt_oss", num_experts_per_tok=4)  # all of them, so that rounding changes no choice
    sequences, found = tiny.branching_sequences(), []
    for dtype in (torch.bfloat16, torch.float32):
        torch.manual_seed(0)
        model = tiny.load(path, dtype=dtype, **keys)
        with Products() as products:
            found.append(results_and_gradients(model, sequences)[1])
        assert products.types == {dtype}
    for name in (name for name in found[1] if "experts" in name):
        assert found[0][name].dtype == torch.float32
        assert (found[0][name] - found[1][name]).norm() <= 0.1 * found[1][name].norm()
