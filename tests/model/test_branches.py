"""An episode that branches is one sequence, whose branches each see only their own tokens."""

import numpy as np
import pytest
import torch

from burnish.data.groups import TokenSequence
from burnish.objectives.terms import Outputs

from support import tiny


@pytest.mark.parametrize("forward", ["auto", "plain"])
def test_branches_give_the_logprobs_and_gradients_of_separate_sequences(llama, forward):
    model, (other, *branches) = tiny.load(llama, forward=forward), tiny.branching_sequences()
    ids, trained = np.concatenate([b.ids for b in branches]), np.concatenate([b.trained for b in branches])
    starts = tuple(np.cumsum([len(branch.ids) for branch in branches[:-1]]).tolist())
    episode = TokenSequence.from_state(TokenSequence(ids, trained, branch_starts=starts).state())

    actual = torch.cat([result.logprobs for result in model.run([episode, other], Outputs())])
    actual.sum().backward()
    gradients = tiny.gradients(model.network)

    stock = tiny.load(llama, forward="plain").network
    expected = torch.cat([tiny.logprobs_by_hand(stock, sequence)[1] for sequence in [*branches, other]])
    expected.sum().backward()
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(gradients, tiny.gradients(stock), rtol=1e-3, atol=1e-4)
