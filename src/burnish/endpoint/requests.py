"""The requests of OpenAI's API. Each field works, is refused, or gets a notice."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from burnish.config.fields import as_list
from burnish.data.conversation import Message, Tools
from burnish.sampling.samples import SamplingParams

MOST_CHOICES = 128
_COLDEST = 1e-4  # below it the logits could overflow, and the draw is the greedy one anyway
_NOT_CONSTRAINED = "Burnish does not constrain what the model writes"


class Refusal(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.status, self.body = status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Object(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_empty(cls, given: Any) -> Any:
        """Clients send null for what they do not set, and send back messages with empty fields of their own."""
        if not isinstance(given, dict):
            return given
        return {k: v for k, v in given.items() if v is not None and (k in cls.model_fields or v not in ([], {}))}


class _TextPart(_Object):
    type: Literal["text"]
    text: str


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class _Called(_Object):
    name: str
    arguments: str = ""


class _Call(_Object):
    id: str
    type: Literal["function"] = "function"
    function: _Called
    index: int = Field(0, exclude=True)  # its place in the list, which clients keep from a stream


class _Message(_Object):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[_TextPart], BeforeValidator(_as_parts)] = []
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] = Field([], max_length=128)
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.role != "assistant" and (self.tool_calls or self.reasoning_content):
            raise ValueError("only an assistant's message has tool_calls or reasoning_content")
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError("content is missing")
        if self.role != "tool" and self.tool_call_id:
            raise ValueError("only a tool's message has a tool_call_id")
        return self

    def as_message(self) -> Message:
        given = {key: value for key, value in self.model_dump().items() if value}
        return given | {"content": "".join(part.text for part in self.content)}


class _Function(_Object):
    name: str = Field(min_length=1)
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}
    strict: bool = Field(False, exclude=True)


class _Tool(_Object):
    type: Literal["function"]
    function: _Function


class _StreamOptions(_Object):
    include_usage: bool = False


class Sampling(_Object):
    """What both kinds of request have. The last three are vLLM's."""

    model: str = ""  # there is one, and the response names it
    user: str = ""  # a label, which changes no reply in OpenAI's API either
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    seed: int | None = None
    stream: bool = False
    stream_options: _StreamOptions | None = None
    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=256)]], BeforeValidator(as_list), Field(max_length=16)
    ] = []
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_tokens: int | None = Field(None, ge=0)
    repetition_penalty: float | None = Field(None, ge=0.1, le=10)

    @classmethod
    def read(cls, content: bytes) -> Self:
        try:
            body = from_json(content, allow_inf_nan=False)
        except ValueError as error:
            raise Refusal(400, f"The request is not JSON: {error}.") from error
        try:
            request = cls.model_validate(body)
        except ValidationError as errors:
            first = errors.errors()[0]
            param = ".".join(map(str, first["loc"]))[:200]
            problem = "it is not supported" if first["type"] == "extra_forbidden" else first["msg"]
            raise Refusal(400, f"{param or 'The request'}: {problem.removeprefix('Value error, ')}.", param) from errors
        for param, problem in request._problems().items():
            if problem:
                raise Refusal(400, f"{param}: {problem}.", param)
        return request

    def _problems(self) -> dict[str, Any]:
        return {"stream_options": self.stream_options and not self.stream and "it needs stream=true"}

    def _params(self, defaults: SamplingParams, max_tokens: int | None, top_logprobs: int) -> SamplingParams:
        names = ("temperature", "top_p", "top_k", "presence_penalty", "frequency_penalty", "repetition_penalty")
        given = {name: getattr(self, name) for name in names}
        given |= {"max_new_tokens": max_tokens, "min_new_tokens": self.min_tokens, "top_logprobs": top_logprobs}
        params = replace(defaults, **{name: value for name, value in given.items() if value is not None})
        if (self.min_tokens or 0) > params.max_new_tokens:
            raise Refusal(400, f"min_tokens: it is above the most tokens, {params.max_new_tokens}.", "min_tokens")
        return replace(
            params,
            stop=(*defaults.stop, *self.stop),
            temperature=params.temperature if params.temperature >= _COLDEST else 0.0,
            top_p=params.top_p or 1.0,
            top_k=max(0, params.top_k) if params.top_p else 1,
        )

    def seed_of(self, choice: int) -> tuple[int, ...]:
        return (choice,) if self.seed is None else (choice, self.seed % 2**64)


class ChatRequest(Sampling):
    messages: list[_Message] = Field(min_length=1, max_length=2048)
    tools: list[_Tool] = Field([], max_length=128)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    response_format: dict[str, Any] = {"type": "text"}
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    store: Literal[False] = False

    def _problems(self) -> dict[str, Any]:
        limits = {self.max_tokens, self.max_completion_tokens} - {None}
        return super()._problems() | {
            "max_tokens": len(limits) > 1 and "it differs from max_completion_tokens. Give one of them",
            "top_logprobs": self.top_logprobs and not self.logprobs and "it needs logprobs=true",
            "tool_choice": self.tool_choice not in ("auto", "none") and f"{_NOT_CONSTRAINED}. Give auto or none",
            "response_format": self.response_format != {"type": "text"} and f"{_NOT_CONSTRAINED}. Leave it out",
        }

    def notices(self) -> Iterator[str]:
        """About what agent frameworks send unasked, so that a refusal would lock them out."""
        if any(message.name and message.role != "tool" for message in self.messages):
            yield "A message's name is used only if the chat template writes it."
        if any(tool.function.strict for tool in self.tools):
            yield f"A tool is strict, but {_NOT_CONSTRAINED}, so a call may not fit its schema."

    def params(self, defaults: SamplingParams) -> SamplingParams:
        return self._params(defaults, self.max_completion_tokens or self.max_tokens, self.top_logprobs)

    def conversation(self) -> tuple[list[Message], Tools]:
        messages = [message.as_message() for message in self.messages]
        tools = [tool.model_dump() for tool in self.tools if self.tool_choice != "none"]
        return messages, tools or None


def _as_prompts(prompt: Any) -> Any:
    return prompt if isinstance(prompt, list) and not (prompt and isinstance(prompt[0], int)) else [prompt]


class CompletionRequest(Sampling):
    prompt: Annotated[
        list[str | list[Annotated[int, Field(ge=0, lt=2**31)]]], BeforeValidator(_as_prompts), Field(min_length=1)
    ]
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool = False
    best_of: int | None = None

    def _problems(self) -> dict[str, Any]:
        return super()._problems() | {
            "prompt": len(self.prompt) * self.n > MOST_CHOICES and f"n for each make over {MOST_CHOICES} choices",
            "echo": self.echo and self.logprobs is not None and "a prompt's log-probs are not computed",
            "best_of": self.best_of not in (None, self.n) and "every choice is returned, so it must equal n",
        }

    def params(self, defaults: SamplingParams) -> SamplingParams:
        return self._params(defaults, self.max_tokens or min(16, defaults.max_new_tokens), self.logprobs or 0)
