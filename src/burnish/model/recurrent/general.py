"""The general tier, which knows nothing of a mixer but that it is causal and keeps its state in Transformers' cache."""

from functools import partial
from typing import Any

import torch

from burnish.model.patches.gradient_checkpointing import checkpointed
from burnish.model.recurrent.mixer import Call, Mixer, States, joined
from burnish.model.recurrent.segments import Segments


def unfolded(mixer: Mixer, call: Call, segments: Segments) -> Any:
    """On one row for each leaf. Only the mixer computes a shared prefix more than once."""
    rows = segments.paths

    def forward(number: int, *_: Any) -> Any:
        return call.split(lambda values: [rows.batch(number, values)])[0].to(mixer.own_forward)

    # A micro-batch is sized by its tree, so the activations of many more tokens are not kept.
    run = partial(checkpointed, forward) if len(rows.sources) > 2 * segments.tokens else forward
    given = (*call.arguments, *call.keywords.values())  # from which a checkpoint learns the device of its autocast
    return joined([run(number, *given) for number in range(len(rows.shapes))], rows.collect)


def from_states(
    mixer: Mixer, call: Call, segments: Segments, starts: States, blank: set[int], kept: list[int]
) -> tuple[Any, States]:
    """Segment by segment, without gradients, from the state before each root. Also the states after `kept` tokens.

    The roots in `blank` start a text.
    """
    rows, outputs = segments.exact_levels, []
    known = {name: dict(enumerate(values)) for name, values in starts.items()}  # by the states' numbers
    for members, part in zip(rows.members, call.split(rows.spread), strict=True):
        sources = segments.sources[members].tolist()
        states = {name: torch.stack([values[source] for source in sources]) for name, values in known.items()}
        steps, at_once = [], mixer.kind.resumes or blank.issuperset(sources)
        for step in [part] if at_once else part.split(lambda values: values.split(1, 1)):
            output, states = mixer.through_cache(step, states)
            steps.append(output)
        outputs.append(joined(steps, lambda parts: torch.cat(list(parts), 1)))
        for name, values in states.items():
            known[name].update(zip((segments.roots + member for member in members), values, strict=True))
    numbers = segments.state_after(kept)
    finals = {name: torch.stack([values[number] for number in numbers]) for name, values in known.items() if numbers}
    return joined(outputs, rows.collect), finals


def stepped(mixer: Mixer, call: Call, pool: States, slots: torch.Tensor) -> Any:
    """Each token continues the state in its slot, through the mixer's own code for decoding."""
    (part,) = call.split(lambda values: [values.transpose(0, 1)])
    output, states = mixer.through_cache(part, {name: values.index_select(0, slots) for name, values in pool.items()})
    for name, values in states.items():
        pool[name].index_copy_(0, slots, values)
    return joined([output], lambda parts: parts[0].transpose(0, 1))
