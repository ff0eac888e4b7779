"""Logged samples as the report shows them: each a conversation, with what was sampled apart from the rest."""

from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

from burnish.config.schema import Config

Turn = tuple[str, str, bool]  # who speaks, the text, and whether the policy sampled it

_MOST_CHARACTERS = 2000  # of a prompt or a completion. An episode has twice as many
_MOST_TURNS = 40


def groups_of(samples: Iterable[Mapping[str, Any]], config: Config) -> list[dict[str, Any]]:
    groups = []
    for (step, prompt), group in groupby(samples, lambda sample: (sample["step"], sample["prompt"])):
        members = list(group)
        opening = [("prompt", prompt, False)] if isinstance(prompt, str) else list(map(_turn, prompt))
        conversations = [
            list(map(_turn, sample["messages"]))
            if "messages" in sample
            else [*opening, ("", sample["completion"], True)]
            for sample in members
        ]
        shared = _shared_opening([turns for turns in conversations if turns]) or opening
        episodes: dict[str, dict[str, Any]] = {}  # equal ones are shown once
        for sample, turns in zip(members, conversations, strict=True):
            own = turns[len(shared) :] if turns[: len(shared)] == shared else turns
            episode = {"reward": sample["reward"], "turns": _shortened(own), **_fate(sample, config), "copies": 0}
            episodes.setdefault(repr((episode, own)), episode)["copies"] += 1
        groups.append(
            {"step": step, "prompt": _shortened(shared), "size": len(members), "episodes": [*episodes.values()]}
        )
    return groups


def _turn(message: Mapping[str, Any]) -> Turn:
    speaker = " ".join(str(message[key]) for key in ("role", "name") if message.get(key))
    if "sampled" in message:
        return speaker, message["sampled"], True
    calls = [str(call.get("function", call)) for call in message.get("tool_calls") or ()]
    return speaker, "\n".join(filter(None, [str(message.get("content") or ""), *calls])), False


def _shared_opening(conversations: list[list[Turn]]) -> list[Turn]:
    """An environment may open each episode of a group differently."""
    shared = []
    for first, *others in zip(*conversations, strict=False):
        if first[2] or any(other != first for other in others):
            break
        shared.append(first)
    return shared


def _fate(sample: Mapping[str, Any], config: Config) -> dict[str, Any]:
    is_masked = sample["truncated"] and config.rl.truncated == "mask"
    is_trained = not sample.get("error") and not is_masked
    remarks = [sample.get("error"), "truncated" * sample["truncated"], "not trained" * (not is_trained)]
    return {"trained": is_trained, "remark": _cut("; ".join(filter(None, remarks)), _MOST_CHARACTERS)}


def _shortened(turns: list[Turn]) -> list[Turn]:
    if (extra := len(turns) - _MOST_TURNS) > 0:
        turns = [*turns[: _MOST_TURNS // 2], ("", f"[{extra} messages left out]", False), *turns[-_MOST_TURNS // 2 :]]
    most = _MOST_CHARACTERS
    while sum(min(len(text), most) for _, text, _ in turns) > 2 * _MOST_CHARACTERS:  # the longest give way first
        most = most * 3 // 4
    return [(speaker[:80], _cut(text, most), is_sampled) for speaker, text, is_sampled in turns]


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]}\n[...]\n{text[-most // 2 :]}"
