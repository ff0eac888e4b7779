"""The settings of a reward."""

from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, field_serializer

from burnish.config.fields import Function, Section, Text, as_list
from burnish.config.functions import IN_MEMORY, function_name
from burnish.urls import public_url


class RewardPart(Section):
    shorthand = "source"

    source: Function
    """A rule, `code`, `model:PATH`, `judge:URL`, a server's URL or `file.py:function`."""
    weight: float = 1.0
    """In the sum that is trained on. At 0 the part is only logged."""
    name: Text | None = None
    """Its mean is logged as `reward/NAME`. Unset: the rule's or function's."""
    correctness: bool = False
    """This part says whether a completion is correct, for `pass@k`. Unset on all: the first rule."""
    timeout: PositiveFloat | None = None
    """Seconds per check, program, call or request. Unset: 5 for a rule, `sandbox.timeout` for `code`, else 300."""
    marker: Text | None = None
    """For `number`: reads the first number after this text, such as `A:`."""
    label: Text | None = None
    """A classifier's label, by name or number, whose probability is the reward. Unset: the second of two."""
    logit: bool = False
    """Gives the label's logit instead."""
    normalize: bool | None = None
    """Whether a reward model's stored normaliser applies. Unset: as it was saved, unless `logit` is set."""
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
    model: Text | None = None
    """A judge's name on its server."""
    rubric: Text | None = None
    """What a judge should grade."""

    @property
    def is_judge(self) -> bool:
        return isinstance(self.source, str) and self.source.startswith("judge:")

    @property
    def is_remote(self) -> bool:
        return isinstance(self.source, str) and self.source.lower().startswith(("http://", "https://"))

    @field_serializer("source")
    def _without_secrets(self, source: Any) -> str:
        """Whatever stores or shows a config goes through here."""
        if callable(source):
            return IN_MEMORY + function_name(source)
        return source if source.startswith(("/", "model:")) else public_url(source)

    def lasting(self) -> Self:
        """What a resumed run must keep. A server may come back at another address, and waiting changes no score."""
        source = f"server:{urlsplit(str(self.source)).path.rstrip('/')}" if self.is_remote else self.source
        source = "judge:" if self.is_judge else source
        free = {"timeout": None, "retries": None, "token_env": None, "correctness": False}
        return self.model_copy(update={"source": source, **free})


RewardParts = Annotated[list[RewardPart], BeforeValidator(as_list), Field(min_length=1)]
