"""The settings of a reward."""

from typing import Annotated, Literal

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
)

from burnish.config.fields import Function, Section, Text, as_list


class RewardPart(Section):
    shorthand = "source"

    source: Function
    """A rule, `model:PATH`, a server's URL or `file.py:function`."""
    weight: float = 1.0
    """In the sum that is trained on. At 0 the part is only logged."""
    name: Text | None = None
    """Its mean is logged as `reward/NAME`. Unset: the rule's or function's."""
    timeout: PositiveFloat | None = None
    """Seconds per check, call or request. Unset: 5 for a rule, 300 for a function, 180 for a server."""
    marker: Text | None = None
    """For `number`: reads the first number after this text, such as `A:`."""
    label: Text | None = None
    """A classifier's label, by name or number, whose probability is the reward. Unset: the second of two."""
    logit: bool = False
    """Gives the label's logit instead."""
    input: Literal["chat", "joined", "pair", "completion"] | None = None
    """What a classifier reads. Unset: `chat` with a template, else `pair` for one output, `joined` for several."""
    retries: NonNegativeInt | None = None
    """Further tries while a server is unreachable or busy. Unset: 9."""
    token_env: Text | None = None
    """The environment variable that holds a server's token."""
    protocol: Literal["paddlenlp", "openrlhf", "classify", "code"] | None = None
    """What a server speaks. Unset: by the end of its URL."""
    loose: bool = False
    """For `boxed` and `think_answer`: also accepts text that is equal without spaces, braces and commas."""

    @property
    def is_remote(self) -> bool:
        return isinstance(self.source, str) and self.source.lower().startswith(("http://", "https://"))


RewardParts = Annotated[list[RewardPart], BeforeValidator(as_list), Field(min_length=1)]
