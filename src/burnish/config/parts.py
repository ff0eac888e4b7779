"""The parts of a config that the lower layers take, so that none of them needs the whole."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import date
from typing import Any

from burnish.config.layout import Parallel
from burnish.config.sandbox import Sandbox


@dataclass(frozen=True)
class Prompting:
    """How a conversation is written."""

    tokenizer_name: str  # for messages
    chat_template: str = "auto"
    system_prompt: str | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    template_date: date | None = None


@dataclass(frozen=True)
class Interaction:
    """What answers the policy in a multi-turn episode."""

    tools: list[str | Callable[..., Any]]
    env: str | Callable[..., Any] | None
    agent: str | Callable[..., Any] | None
    sandbox: Sandbox


@dataclass(frozen=True)
class Runtime:
    """Where and how models run."""

    device: str = "auto"
    precision: str = "auto"
    tf32: bool = False
    eager: bool = False
    trust_remote_code: bool = False
    layout: Parallel = field(default_factory=Parallel)
    quantize: str | None = None  # of frozen models
    sandbox: Sandbox = field(default_factory=Sandbox)  # for the programs that they write
