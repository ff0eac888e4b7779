"""The forms in which models write tool calls."""

import ast
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from transformers.utils.chat_parsing import parse_response

Call = tuple[str, Any]  # a name and its arguments


@dataclass(frozen=True)
class CallFormat:
    """`opening`, `framing` and `thinking` are regular expressions, but for their control tokens, which stand as they
    are. `^` is the start of the reply."""

    opening: str
    closing: str  # empty where the turn's end closes a call
    read: Callable[[str], list[Call]]  # of a call's whole text. Raises ValueError where that is malformed
    framing: str = ""  # what is written around the reply's text, and is no part of it
    thinking: tuple[str, str] | None = None  # where that is not what `Reasoning` finds


def _inside(text: str, opening: str, closing: str) -> str:
    """A call whose syntax shows that it is complete needs no closing tag."""
    return text.strip().removeprefix(opening).removesuffix(closing).strip()


def _whole(pattern: str, text: str, expected: str) -> re.Match[str]:
    if not (found := re.fullmatch(pattern, text.strip(), re.DOTALL)):
        raise ValueError(f"expected {expected}")
    return found


def _json(text: str) -> Any:
    return json.loads(text, strict=False)  # models write code with its line breaks as they are


def _named_in_json(call: Any) -> Call:
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        raise ValueError("expected a JSON object with a name")
    if unknown := call.keys() - {"name", "arguments", "parameters", "type", "id"}:
        raise ValueError(f"'{min(unknown)}' belongs among the arguments")
    arguments = call.get("arguments", call.get("parameters")) or {}
    return call["name"], _json(arguments) if isinstance(arguments, str) else arguments


def _hermes(text: str) -> list[Call]:
    return [_named_in_json(_json(_inside(text, "<tool_call>", "</tool_call>")))]


def _llama(text: str) -> list[Call]:
    """Without its tag, only its keys tell a call from an answer in JSON."""
    if "<|python_tag|>" not in text and not re.search(r'"(parameters|arguments)"\s*:', text):
        return []
    return [_named_in_json(_json(_inside(text, "<|python_tag|>", "")))]


def _tagged_arguments(text: str, opening: str, closing: str, expected: str) -> dict[str, str]:
    *arguments, rest = text.split(closing)
    found = [re.match(opening, argument) for argument in arguments]
    if rest.strip() or not all(found):
        raise ValueError(f"expected {expected}")
    return {start[1].strip(): start.string[start.end() :] for start in found if start}


def _qwen_xml(text: str) -> list[Call]:
    body = _inside(text, "<tool_call>", "</tool_call>")
    name, tags = _whole(r"<function=([^<>\s]+)>(.*)</function>", body, "<function=NAME>...</function>").groups()
    expected = "<parameter=NAME>VALUE</parameter>"
    arguments = _tagged_arguments(tags, r"\s*<parameter=([^<>]+)>", "</parameter>", expected)
    # The template puts a line break on each side of a value. Any further spaces are the value's own.
    return [(name, {key: value.removeprefix("\n").removesuffix("\n") for key, value in arguments.items()})]


def _glm(text: str) -> list[Call]:
    name, tags = _whole(r"<tool_call>\s*([\w.-]++)(.*)</tool_call>", text, "<tool_call>NAME...</tool_call>").groups()
    expected = "<arg_key>NAME</arg_key><arg_value>VALUE</arg_value>"
    return [(name, _tagged_arguments(tags, r"\s*<arg_key>([^<>]+)</arg_key>\s*<arg_value>", "</arg_value>", expected))]


def _harmony(text: str) -> list[Call]:
    header, _, arguments = _inside(text, "", "<|end|>").partition("<|message|>")
    name = _whole(r".*?to=(?:functions\.)?([^\s<]+).*", header, "to=functions.NAME")[1]
    return [(name, _json(arguments))]


_GEMMA_JSON = {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]}
_GEMMA_ARGUMENTS = {"start_anchor": "{", "fields": {"arguments": {"content": "json", "content_args": _GEMMA_JSON}}}


def _gemma(text: str) -> list[Call]:
    body = _inside(text, "<|tool_call>", "<tool_call|>")
    name, arguments = _whole(r"call:([^\s{]+)(\{.*\})", body, "call:NAME{...}").groups()
    try:
        return [(name, parse_response(arguments, _GEMMA_ARGUMENTS, prefix="").get("arguments", {}))]
    except ValueError as error:  # whose text repeats the call twice
        raise ValueError('expected arguments as {key:1,other:<|"|>text<|"|>}') from error


def _mistral(text: str) -> list[Call]:
    name, arguments = _whole(r"\[TOOL_CALLS\]([\w.-]+)\[ARGS\](.*)", text, "NAME[ARGS]{...}").groups()
    return [(name, _json(arguments))]


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(json.loads(node.id)) if node.id in ("true", "false", "null") else node


def python_value(source: str | ast.expr) -> Any:
    """Templates mix Python's literals with JSON's."""
    tree = ast.parse(source.strip(), mode="eval").body if isinstance(source, str) else source
    return ast.literal_eval(_JsonConstants().visit(tree))


_QUOTED = re.compile(r"""(["'])(?:\\.|(?!\1)[^\\])*+\1""", re.DOTALL)


def _python_calls(opening: str, closing: str) -> Callable[[str], list[Call]]:
    def read(text: str) -> list[Call]:
        # LFM2's template leaves line breaks in its strings.
        source = _QUOTED.sub(lambda quoted: quoted[0].replace("\n", "\\n"), _inside(text, opening, closing))
        lines = [line.value for line in ast.parse(source).body if isinstance(line, ast.Expr)]
        found = [item for line in lines for item in (line.elts if isinstance(line, ast.List) else [line])]
        calls = [call for call in found if isinstance(call, ast.Call) and not call.args]
        if not calls or len(calls) < len(found):
            raise ValueError("expected NAME(key=value, ...)")
        return [(ast.unparse(c.func), {str(word.arg): python_value(word.value) for word in c.keywords}) for c in calls]

    return read


_LFM, _OLMO = ("<|tool_call_start|>", "<|tool_call_end|>"), ("<function_calls>", "</function_calls>")
_HEADER_END = r"(?:<|constrain|>\w*)?<|message|>"
FORMATS = {
    "hermes": CallFormat("<tool_call>", "</tool_call>", _hermes),  # also Burnish's own text form
    "qwen_xml": CallFormat("<tool_call>", "</tool_call>", _qwen_xml),
    "glm": CallFormat("<tool_call>", "</tool_call>", _glm),
    "llama": CallFormat(r'<|python_tag|>|^\s*\{\s*"(?:name|type|parameters)"', "", _llama),
    "harmony": CallFormat(
        rf"(?: to=[\w. -]+<|channel|>|<|channel|>\w+ to=)[\w. -]+{_HEADER_END}",
        "<|end|>",
        _harmony,
        framing=rf"<|start|>assistant|<|channel|>[\w ]+{_HEADER_END}|<|end|>",
        thinking=("<|channel|>analysis<|message|>", "<|end|>"),
    ),
    "gemma": CallFormat("<|tool_call>", "<tool_call|>", _gemma),
    "mistral": CallFormat("[TOOL_CALLS]", "", _mistral, thinking=("[THINK]", "[/THINK]")),
    "lfm": CallFormat(*_LFM, _python_calls(*_LFM)),
    "olmo": CallFormat(*_OLMO, _python_calls(*_OLMO)),
}
