"""The tiled divergence from a teacher, beside the formula on whole logits."""

import pytest
import torch

from burnish.model import divergence, output_layer
from burnish.model.divergence import TeacherStates
from burnish.model.output_layer import OutputLayer

from support.distillation import divergence_by_hand


@pytest.mark.parametrize("kept", [0, 300, 10**6])
@pytest.mark.parametrize(("scale", "cap"), [(1.0, None), (0.5, 3.0)])
@pytest.mark.parametrize("beta", [0, 0.3, 1])
def test_values_and_gradients_whatever_the_tiles(monkeypatch, beta, scale, cap, kept):
    monkeypatch.setitem(output_layer.TILES, "cpu", (7, 16))
    monkeypatch.setattr(divergence, "KEPT_LOGITS", kept)
    torch.manual_seed(0)
    student, teacher = torch.nn.Linear(8, 60), torch.nn.Linear(12, 53)  # the student has seven spare rows
    hidden, states = (5 * torch.randn(20, 8)).requires_grad_(), 5 * torch.randn(20, 12)
    targets, upstream, inputs = torch.randint(53, (20,)), torch.randn(20), (hidden, *student.parameters())

    source = TeacherStates(OutputLayer(teacher, torch.float32, 2.0, 9.0), {}, beta)
    found, logprobs = source.divergence(OutputLayer(student, torch.float32, scale, cap), hidden, states, targets, 0.7)

    logits = student(hidden)[:, :53] * scale
    logits = (cap * (logits / cap).tanh() if cap else logits) / 0.7
    expected = divergence_by_hand(logits, 9 * (2 * teacher(states) / 9).tanh() / 0.7, beta)
    close = {"rtol": 1e-4, "atol": 2e-5}
    torch.testing.assert_close(found, expected, **close)
    torch.testing.assert_close(logprobs, logits.log_softmax(-1)[range(20), targets], **close)
    torch.testing.assert_close(*(torch.autograd.grad(side, inputs, upstream) for side in (found, expected)), **close)
