"""A student's divergence from its teacher over the whole vocabulary, a tile of both models' logits at a time."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from burnish.data.groups import TokenSequence
from burnish.model.fusion import fused
from burnish.model.output_layer import KEPT_LOGITS, OutputLayer, backward_by_tile, picked_logits, raw_logits, tiles


@dataclass(frozen=True, eq=False)
class TeacherStates:
    """All that gives the teacher's distribution at a step's trained tokens."""

    layer: OutputLayer  # its rows for the tokens that both models have, and that this rank holds of the student
    states: Mapping[TokenSequence, Tensor]  # the final hidden state before each trained token
    beta: float

    def of(self, sequences: Sequence[TokenSequence]) -> Tensor:
        """A sequence of zeros only keeps a rank in step with the others, and the teacher has not read it."""
        weight = self.layer.linear.weight
        parts = [self.states[s] if s.ids.any() else torch.zeros(s.num_trained, weight.shape[1]) for s in sequences]
        return torch.cat(parts).to(weight.device, self.layer.dtype)

    def divergence(
        self, student: OutputLayer, hidden: Tensor, states: Tensor, targets: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor]:
        """For each row; and without a gradient, the target's log-prob among the tokens that both models have."""
        room = KEPT_LOGITS if torch.is_grad_enabled() or 0 < self.beta < 1 else 0
        pair, weights = _Pair(student, self.layer, temperature, self.beta), (student.linear.weight, student.linear.bias)
        with torch.autocast(hidden.device.type, enabled=False):
            return _Tiled.apply(hidden.to(student.dtype), *weights, states, targets - student.first_token, pair, room)

    def plain_divergence(self, logits: Tensor, states: Tensor, temperature: float) -> Tensor:
        """From all of the student's logits at these states' tokens."""
        teacher = self.layer.finish(raw_logits(self.layer, states, slice(None)), temperature)
        teacher, student = (
            teacher.log_softmax(-1),
            (logits[:, : teacher.shape[1]].float() / temperature).log_softmax(-1),
        )
        if self.beta in (0, 1):
            return _kl(student, teacher) if self.beta else _kl(teacher, student)
        mixture = _mixture(student, teacher, self.beta)
        return self.beta * _kl(teacher, mixture) + (1 - self.beta) * _kl(student, mixture)


@dataclass(frozen=True)
class _Pair:
    student: OutputLayer
    teacher: OutputLayer
    temperature: float
    beta: float

    def logits(self, student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
        return self.student.finish(student, self.temperature), self.teacher.finish(teacher, self.temperature)

    def raw(self, hidden: Tensor, states: Tensor, rows: slice, columns: slice) -> tuple[Tensor, Tensor]:
        return raw_logits(self.student, hidden[rows], columns), raw_logits(self.teacher, states[rows], columns)


def _kl(first: Tensor, second: Tensor) -> Tensor:
    return (first.exp() * (first - second)).sum(-1)


def _mixture(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    return torch.logaddexp(student + math.log(1 - beta), teacher + math.log(beta))


@fused
def _tile_summary(pair: _Pair, student: Tensor, teacher: Tensor, targets: Tensor) -> list[Tensor]:
    """By row: the target's logit or 0, each model's log-sum-exp, and for a KL the expected gap between the logits."""
    student, teacher = pair.logits(student, teacher)
    summary = [picked_logits(student, targets), student.logsumexp(-1), teacher.logsumexp(-1)]
    if 0 < pair.beta < 1:
        return summary
    first, second = (student, teacher) if pair.beta else (teacher, student)
    return [*summary, first.softmax(-1).mul_(first - second).sum(-1)]


@fused
def _tile_mixture_kls(pair: _Pair, student: Tensor, teacher: Tensor, normalizers: Tensor) -> Tensor:
    """The tile's share of the student's and of the teacher's KL to their mixture."""
    student, teacher = pair.logits(student, teacher)
    student, teacher = student - normalizers[:, :1], teacher - normalizers[:, 1:]
    mixture = _mixture(student, teacher, pair.beta)
    return torch.stack([_kl(student, mixture), _kl(teacher, mixture)], 1)


@fused
def _tile_gradient(pair: _Pair, raw: Tensor, teacher: Tensor, by_row: Tensor) -> Tensor:
    """At the student's `raw`. `by_row` has both normalizers, the student's KL, and the divergence's gradient."""
    student_normalizer, teacher_normalizer, student_kl, upstream = by_row.split(1, 1)
    logits, teacher = pair.logits(raw, teacher)
    student, teacher = logits - student_normalizer, teacher - teacher_normalizer
    if pair.beta == 0:
        grad = student.exp_().sub_(teacher.exp_())
    else:
        target = teacher if pair.beta == 1 else _mixture(student, teacher, pair.beta)
        grad = (student - target).sub_(student_kl).mul_(student.exp_())
    return pair.student.through_cap(grad.mul_(upstream), logits, pair.temperature).to(raw.dtype)


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, states: Tensor, targets: Tensor, pair: _Pair, room: int
    ) -> tuple[Tensor, Tensor]:
        ranks, vocabulary, beta = pair.student.ranks, len(pair.teacher.linear.weight), pair.beta
        first = 0 if beta else 1  # of a KL's two distributions: the student's, or the teacher's
        picked, gap = torch.zeros(2, len(hidden), device=hidden.device)
        normalizers, ctx.kept = torch.full((len(hidden), 2), -torch.inf, device=hidden.device), {}
        for rows, columns in tiles(hidden, vocabulary):
            raw = pair.raw(hidden, states, rows, columns)
            pick, student_lse, teacher_lse, *tile_gap = _tile_summary(pair, *raw, targets[rows] - columns.start)
            tile_normalizers = torch.stack([student_lse, teacher_lse], 1)
            picked[rows] += pick
            if tile_gap:
                gap[rows].lerp_(tile_gap[0], torch.sigmoid(tile_normalizers - normalizers[rows])[:, first])
            normalizers[rows] = torch.logaddexp(normalizers[rows], tile_normalizers)
            if (room := room - raw[0].numel()) >= 0:
                ctx.kept[rows.start, columns.start] = raw
        if ranks:
            by_rank = ranks.stack(torch.column_stack([normalizers, picked, gap]))
            normalizers, picked = by_rank[..., :2].logsumexp(0), by_rank[..., 2].sum(0)
            gap = (by_rank[..., 3] * by_rank[..., first].softmax(0)).sum(0)

        if 0 < beta < 1:  # the mixture needs both normalizers, so it takes a second round
            kls = torch.zeros_like(normalizers)
            for rows, columns in tiles(hidden, vocabulary):
                raw = ctx.kept.get((rows.start, columns.start)) or pair.raw(hidden, states, rows, columns)
                kls[rows] += _tile_mixture_kls(pair, *raw, normalizers[rows])
            student_kl, teacher_kl = (ranks.sum(kls) if ranks else kls).unbind(1)
            divergence = (1 - beta) * student_kl + beta * teacher_kl
        else:
            student_kl = divergence = gap - (normalizers[:, first] - normalizers[:, 1 - first])
        ctx.pair, logprobs = pair, picked - normalizers[:, 0]
        ctx.save_for_backward(hidden, weight, bias, states, torch.column_stack([normalizers, student_kl]))
        ctx.mark_non_differentiable(logprobs)
        return divergence, logprobs

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, states, found = ctx.saved_tensors
        pair = ctx.pair
        factor = pair.student.scale / pair.temperature * (1 - pair.beta if pair.beta < 1 else 1)
        by_row = torch.column_stack([found, upstream * factor])

        def gradient(rows: slice, columns: slice) -> Tensor:
            raw = ctx.kept.pop((rows.start, columns.start), None) or pair.raw(hidden, states, rows, columns)
            return _tile_gradient(pair, *raw, by_row[rows])

        vocabulary = len(pair.teacher.linear.weight)
        return *backward_by_tile(ctx, pair.student, hidden, weight, bias, vocabulary, gradient), None, None, None, None
