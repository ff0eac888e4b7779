"""CPM-9G's vocabulary as a Hugging Face tokenizer: the longest match from the left, or else bytes."""

import json
import re
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from burnish.config.text import is_unicode, read_lines
from burnish.errors import InputError

_SPECIAL = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
_MOST_BRANCHES = 8  # that the pattern tries in turn; more are halved by their first character

Trie = dict[str, "Trie"]


def read_vocabulary(file: Path) -> Any:
    ids: dict[str, int] = {}
    for number, line in ((number, line) for number, line in enumerate(read_lines(file), 1) if line.strip()):
        try:
            piece = json.loads(line)
        except ValueError:
            piece = None
        if not isinstance(piece, str) or not piece or not is_unicode(piece) or piece in ids:
            raise InputError(f"{file}, line {number}: expected a JSON string that no earlier line has.")
        ids[piece] = len(ids)
    if missing := [piece for piece in (*_SPECIAL.values(), *_BYTES) if piece not in ids]:
        raise InputError(f"{file} lacks {missing[0]}. It needs <unk>, <s>, </s> and the 256 byte tokens.")
    trie: Trie = {}
    for piece in ids.keys() - {*_SPECIAL.values(), *_BYTES}:
        node = trie
        for character in [*piece, ""]:
            node = node.setdefault(character, {})
    core = Tokenizer(models.BPE(ids, [], byte_fallback=True, ignore_merges=True))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(f"{_pattern(trie)}|" * bool(trie) + r"[\s\S]"), "isolated")
    core.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", ids["<s>"])])
    return PreTrainedTokenizerFast(tokenizer_object=core, **_SPECIAL)


def _pattern(node: Trie) -> str:
    """Greedy, so that it goes as deep into the trie as it can, and falls back to the last whole piece."""
    if not (characters := sorted(node.keys() - {""})):
        return ""
    body = _branches(node, characters)
    return f"(?:{body})?" if "" in node else f"(?:{body})" if len(characters) > 1 else body


def _branches(node: Trie, characters: list[str]) -> str:
    if len(characters) <= _MOST_BRANCHES:
        return "|".join(_escape(character) + _pattern(node[character]) for character in characters)
    halves = characters[: len(characters) // 2], characters[len(characters) // 2 :]
    return "|".join(f"(?=[{_escape(half[0])}-{_escape(half[-1])}])(?:{_branches(node, half)})" for half in halves)


def _escape(character: str) -> str:
    return character if re.fullmatch(r"\w", character) else f"\\x{{{ord(character):x}}}"
