"""The chat template that a model is trained and saved with: its own, after a few lines of Jinja that set the run's
defaults and rewrite the messages that it would lose. Training renders with the same text, so the two cannot differ."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

_ADDED = re.compile(r"\{#- Added by Burnish: ([^\n]*) #\}\n.*?\n\{#- The model's own template: #\}\n", re.DOTALL)

_SYSTEM_PROMPT = """\
{%- if messages[0].role not in ['system', 'developer'] %}
    {%- set messages = [{'role': 'system', 'content': PROMPT}] + messages %}
{%- endif %}"""

# Servers and processors may give content as a list of parts.
_HELPERS = """\
{%- set rewritten = namespace(messages=[], system='') %}
{%- macro content_as_text(content) %}
    {{- content if content is string else (content or []) | map(attribute='text') | join }}
{%- endmacro %}"""

# Applied in this order. Each is left out unless the template needs it.
_REWRITES = {
    "developer": """\
{%- if messages | selectattr('role', 'equalto', 'developer') | list %}
    {%- set rewritten.messages = [] %}
    {%- for turn in messages %}
        {%- set turn = {'role': 'system', 'content': turn.content} if turn.role == 'developer' else turn %}
        {%- set rewritten.messages = rewritten.messages + [turn] %}
    {%- endfor %}
    {%- set messages = rewritten.messages %}
{%- endif %}""",
    "tools": r"""{%- if tools %}
    {%- set has_system = messages[0].role == 'system' %}
    {%- set definitions %}
        {{- content_as_text(messages[0].content) ~ '\n\n' if has_system else '' }}
        {{- 'You can call these functions, by writing a name and arguments as JSON inside <tool_call> tags:' }}
        {%- for tool in tools %}{{ '\n' ~ (tool.function or tool) | tojson }}{% endfor %}
    {%- endset %}
    {%- set messages = [{'role': 'system', 'content': definitions}] + (messages[1:] if has_system else messages) %}
{%- endif %}
{%- set tools = none %}
{%- if messages | selectattr('tool_calls') | list or messages | selectattr('role', 'equalto', 'tool') | list %}
    {%- set rewritten.messages = [] %}
    {%- for turn in messages %}
        {%- if turn.role == 'tool' %}
            {%- set text = '<tool_response>\n' ~ content_as_text(turn.content) ~ '\n</tool_response>' %}
            {%- if not loop.first and loop.previtem.role == 'tool' %}
                {%- set text = rewritten.messages[-1].content ~ '\n' ~ text %}
                {%- set rewritten.messages = rewritten.messages[:-1] %}
            {%- endif %}
            {%- set turn = {'role': 'user', 'content': text} %}
        {%- elif turn.tool_calls %}
            {%- set text %}
                {{- content_as_text(turn.content) }}
                {%- for call in turn.tool_calls %}
                    {%- set body = {'name': call.function.name, 'arguments': call.function.arguments} | tojson %}
                    {{- '\n' if turn.content or not loop.first else '' }}
                    {{- '<tool_call>\n' ~ body ~ '\n</tool_call>' }}
                {%- endfor %}
            {%- endset %}
            {%- set turn = {'role': turn.role, 'content': text} %}
        {%- endif %}
        {%- set rewritten.messages = rewritten.messages + [turn] %}
    {%- endfor %}
    {%- set messages = rewritten.messages %}
{%- endif %}""",
    "system": r"""{%- if messages | selectattr('role', 'equalto', 'system') | list %}
    {%- set rewritten.messages = [] %}
    {%- for turn in messages %}
        {%- if turn.role == 'system' %}
            {%- set rewritten.system = rewritten.system ~ content_as_text(turn.content) ~ '\n\n' if turn.content
                else rewritten.system %}
        {%- elif turn.role == 'user' and rewritten.system %}
            {%- set content = rewritten.system ~ turn.content if turn.content is string
                else [{'type': 'text', 'text': rewritten.system}] + turn.content %}
            {%- set rewritten.messages = rewritten.messages + [{'role': 'user', 'content': content}] %}
            {%- set rewritten.system = '' %}
        {%- else %}
            {%- set rewritten.messages = rewritten.messages + [turn] %}
        {%- endif %}
    {%- endfor %}
    {%- set messages = rewritten.messages %}
{%- endif %}""",
    "parts": """\
{%- set rewritten.messages = [] %}
{%- for turn in messages %}
    {%- set turn = dict(turn, content=[{'type': 'text', 'text': turn.content}]) if turn.content is string else turn %}
    {%- set rewritten.messages = rewritten.messages + [turn] %}
{%- endfor %}
{%- set messages = rewritten.messages %}""",
}


@dataclass(frozen=True)
class Preamble:
    system_prompt: str | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    rewrites: frozenset[str] = frozenset()

    def under(self, newer: "Preamble") -> "Preamble":
        system_prompt = self.system_prompt if newer.system_prompt is None else newer.system_prompt
        return Preamble(system_prompt, self.template_kwargs | newer.template_kwargs, self.rewrites | newer.rewrites)


def wrap(source: str, preamble: Preamble) -> str:
    """A template that needs nothing is saved as it came."""
    arguments = json.loads(json.dumps(preamble.template_kwargs, default=str))  # as a next stage will read them
    blocks = [_argument(name, value) for name, value in arguments.items() if reads(source, name)]
    if preamble.system_prompt is not None:
        blocks.append(_SYSTEM_PROMPT.replace("PROMPT", repr(preamble.system_prompt)))
    if preamble.rewrites:
        blocks += [_HELPERS, *(block for name, block in _REWRITES.items() if name in preamble.rewrites)]
    if not blocks:
        return source
    values = {"system_prompt": preamble.system_prompt, "template_kwargs": arguments}
    stored = json.dumps(values | {"rewrites": sorted(preamble.rewrites)})
    stored = stored.replace("#", r"\u0023")  # which would end the comment
    return "\n".join([f"{{#- Added by Burnish: {stored} #}}", *blocks, "{#- The model's own template: #}", source])


def unwrap(template: str) -> tuple[str, Preamble]:
    """What `wrap` was given."""
    if not (added := _ADDED.match(template)):
        return template, Preamble()
    stored = json.loads(added[1])
    return template[added.end() :], Preamble(**stored | {"rewrites": frozenset(stored["rewrites"])})


def reads(source: str, name: str) -> bool:
    return name.isidentifier() and re.search(rf"\b{name}\b", source) is not None


def _argument(name: str, value: Any) -> str:
    assignment = f"{{%- set {name} = {value!r} %}}"  # Jinja reads Python's literals
    if name.endswith("_token"):  # Transformers always passes the tokenizer's
        return assignment
    unset = f"not {name}" if name in ("tools", "documents") else f"{name} is not defined"  # it passes these as None
    return f"{{%- if {unset} %}}{assignment}{{% endif %}}"
