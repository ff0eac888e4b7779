"""Token results, made by hand or by a model."""

from functools import partial

import torch

from burnish.data.groups import TokenSequence
from burnish.model.segment_attention import SegmentAttention
from burnish.objectives.terms import Outputs, TokenResults

from support import tiny


def result(logprobs=(-1.0,), scores=(), ids=None, source="", **attached):
    sequence = TokenSequence.from_parts([], ids or [1] + [5] * len(logprobs))
    sequence.source, sequence.attached = source, {name: torch.tensor(value) for name, value in attached.items()}
    return TokenResults(sequence, torch.tensor(logprobs), torch.tensor([]), torch.tensor(scores))


def ranked(results, scores=(1, 0)):
    for index, (one, score) in enumerate(zip(results, scores, strict=True)):
        one.sequence.score, one.sequence.ids[-1] = score, 100 + index
    return results


PORTABLE = partial(SegmentAttention, flash=False)


def results_and_gradients(model, sequences):
    results = model.run(sequences, Outputs(entropy=True, temperature=0.7))
    values = torch.cat([part for result in results for part in (result.logprobs, result.entropy)])
    (values * torch.linspace(-1, 1, len(values), device=values.device)).mean().backward()
    return values.detach(), tiny.gradients(model.network)
