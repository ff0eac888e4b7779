"""Next-token cross-entropy."""

import torch

from burnish.objectives.terms import Term, TokenResults


def cross_entropy(results: list[TokenResults]) -> dict[str, Term]:
    """The mean over the step's targets, and in a mixture each source's own mean."""
    terms = {"loss": Term(-torch.cat([result.logprobs for result in results]).sum(), "token", 1.0)}
    for source in sorted({result.sequence.source for result in results} - {""}):
        logprobs = [result.logprobs.detach() for result in results if result.sequence.source == source]
        terms[f"loss/{source}"] = Term(-torch.cat(logprobs).sum(), f"token/{source}")
    return terms
