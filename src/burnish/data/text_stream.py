"""The text of tokens that arrive a few at a time."""

from collections.abc import Sequence

from burnish.data.template import Template


class TextStream:
    """A character that takes several tokens comes with its last. `before` are the tokens that the text continues."""

    def __init__(self, template: Template, before: Sequence[int] = ()) -> None:
        self._template, self._before = template, list(before)
        self._held: list[int] = []

    def add(self, ids: Sequence[int], *, final: bool = False) -> str:
        self._held += ids
        if not self._held:
            return ""
        # Decoded alone, a token would lose its leading space under SentencePiece's tokenizers.
        known, text = (self._template.decode(self._before + new, special=True) for new in ([], self._held))
        if text.endswith("\ufffd") and not final:
            return ""
        self._before, self._held = self._held, []
        return text[len(known) :] if text.startswith(known) else self._template.decode(self._before, special=True)


class UpToStop:
    """Passes a text on up to its first stop string, holding back what may become one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held, self._has_stopped = stops, "", False

    def add(self, text: str, *, final: bool = False) -> str:
        if self._has_stopped:
            return ""
        text = self._held + text
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self._has_stopped = True
            return text[: min(found)]
        starts = (n for stop in self._stops for n in range(1, len(stop)) if text.endswith(stop[:n]))
        end = len(text) - (0 if final else max(starts, default=0))
        self._held = text[end:]
        return text[:end]
