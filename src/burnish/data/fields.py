"""A row's columns, with an account of what became of each."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from burnish.data.cells import BlankCell, Cell, are_objects, parse_cell
from burnish.data.errors import RowError
from burnish.data.readers import column_key
from burnish.errors import suggest

UNUSED, IGNORED, REPEATED = "is not used", "is ignored", "repeats what the row already has"

MEDIA_COLUMNS = ("image", "images", "image_url", "image_path", "pixel_values", "video", "videos", "audio", "audios")
SYSTEM_COLUMNS = (
    *("system", "system_prompt", "system_message", "system_instruction", "sys_prompt"),
    *("systemprompt", "systemmessage", "systeminstruction"),  # as in systemPrompt
)
CONTEXT_COLUMNS = ("context", "contexts", "passage", "passages", "document", "documents")
WEIGHT_COLUMNS = ("weight", "sample_weight", "loss_weight", "loss_scale")
MASK_COLUMNS = ("loss_mask", "completion_mask", "assistant_masks", "assistant_mask", "response_mask")

# Columns that change what is trained. One that no reader took stops the run, with this advice.
_ESSENTIAL = {
    **dict.fromkeys(MEDIA_COLUMNS, "holds images or other media, which are not supported"),
    **dict.fromkeys(SYSTEM_COLUMNS, "is a system text that has no place in this row"),
    **dict.fromkeys(
        (*CONTEXT_COLUMNS, "instruction", "input"),
        "is not in the prompt. Set columns.context={name} to add it, or columns.prompt={name}",
    ),
    **dict.fromkeys(WEIGHT_COLUMNS, "weighs the row, and only 0 and 1 are supported. Weigh sources with data.weight"),
    **dict.fromkeys(MASK_COLUMNS, "masks tokens, and the row's text is used, not its input_ids"),
    **dict.fromkeys(("tools", "functions"), "defines tools that have no place in this row"),
    "history": "holds earlier turns, which only a prompt that is text can follow. Put them in the messages",
    "instances": "has several inputs, which only SFT reads. Give each a row",
    "is_system": "marks a turn as the system's. Give that text in a column system",
    "chat_template_kwargs": "sets the template's arguments by row. Set template_kwargs for the run",
}
_ESSENTIAL_TO_REPLIES = dict.fromkeys(("tool_calls", "function_call"), "is a call. Put it in the reply's message")

TEXT_COLUMNS = (*SYSTEM_COLUMNS, *CONTEXT_COLUMNS, "instruction", "input", "history", "tools", "functions")

_key = lru_cache(4096)(column_key)


@dataclass(frozen=True)
class ColumnSettings:
    named: Mapping[str, str] = field(default_factory=dict)  # the user's column for each standard name
    ignored: tuple[str, ...] = ()
    separator: str = "\n\n"  # between the parts of a prompt

    @classmethod
    def of(cls, *layers: Mapping[Any, Any], separator: str | None = None) -> "ColumnSettings":
        """From `columns` settings, of which the later win."""
        named = {standard: name for layer in layers for standard, name in layer.items() if standard != "ignore"}
        ignored = tuple(column_key(name) for layer in layers for name in layer.get("ignore", ()))
        return cls(named, ignored, cls.separator if separator is None else separator)


class Fields:
    """Readers ask for columns by their standard names, and `take` those that they use."""

    def __init__(self, row: Mapping[str, Any], settings: ColumnSettings, where: str = "") -> None:
        self.row, self.settings, self.where = dict(row), settings, where
        self.fates: dict[str, str] = {}  # by the row's own names
        self.names = {_key(name): name for name in reversed(self.row)}  # the row's own, by the standard name
        instances = parse_cell(self.get("instances"))
        if are_objects(instances) and len(instances) == 1 and "instances" not in settings.ignored:  # self-instruct
            self.row |= instances[0]
            self.names |= {_key(name): name for name in instances[0]}
            self.take("instances", "gives the input and the output")
        request = parse_cell(self.get("input")) if "preferred_output" in self else None
        if isinstance(request, Mapping) and "input" not in settings.ignored:  # OpenAI's pairs
            self.row |= request
            self.names |= {_key(name): name for name in request}
            self.take("input", "holds the conversation")
        named = {standard: self._find(standard, name) for standard, name in settings.named.items()}
        for key in settings.ignored:
            if key in self.names:
                self.fates[self.names.pop(key)] = IGNORED
        self.names |= named
        self._named = set(named.values())

    def _find(self, standard: str, name: str) -> str:
        if name not in self.row and _key(name) not in self.names:
            hint = suggest(name, map(str, self.row)).removesuffix(".")
            raise RowError(f"columns.{standard} is '{name}', which is missing. {hint}")
        return name if name in self.row else self.names[_key(name)]

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def __str__(self) -> str:
        return ", ".join(map(str, self.row))

    def get(self, name: str) -> Any:
        """Looks at a column without using it."""
        return self.row[self.names[name]] if name in self.names else None

    def take(self, name: str, fate: str) -> Any:
        """`fate` completes a sentence that starts with the column's name."""
        if name in self.names:
            self.fates.setdefault(self.names[name], fate)
        return self.get(name)

    def is_named(self, *names: str) -> bool:
        """Whether `columns` names any of these. What the user named wins over what is detected."""
        return any(name in self.settings.named for name in names)

    def is_taken(self, name: str) -> bool:
        return self.names.get(name) in self.fates

    def is_filled(self, name: str) -> bool:
        value = self.get(name)
        return value is not None and not isinstance(value, BlankCell)

    def first(self, names: Iterable[str]) -> str | None:
        """Prefers a named column, then a filled one: tables give every row all of the file's columns."""
        present = (name for name in names if name in self.names)
        return max(present, key=lambda name: (self.is_named(name), self.is_filled(name)), default=None)

    def remaining(self, names: Iterable[str]) -> Iterator[str]:
        """Those that hold something, and that are neither taken nor named for another use."""
        for name in names:
            column, value = self.names.get(name), self.get(name)
            is_free = column not in self.fates and (column not in self._named or self.is_named(name))
            is_text = name == "input" and isinstance(value, Cell)  # a task's input may well be "[]"
            if is_free and not is_empty(str(value) if is_text else value):
                yield name

    def find_repeats(self, text: str) -> None:
        """A text that is trained whole may have been made from the row's other columns."""
        for name in self.remaining(TEXT_COLUMNS):
            if isinstance(part := self.get(name), str) and squeezed(part) in squeezed(text):
                self.take(name, REPEATED)
            else:
                column = self.names[name]
                raise RowError(
                    f"the column '{column}' is not in the text, which is trained as it is. "
                    f"If it is the reply in SFT, set columns.answer={self.names['text']}. {how_to_ignore(column)}"
                )

    def instances(self) -> list["Fields"]:
        """A row for each of several inputs and outputs, or else this row."""
        instances = parse_cell(self.get("instances"))
        if not are_objects(instances) or len(instances) < 2:
            return [self]
        self.take("instances", "gives the inputs and the outputs")
        return [Fields({**self.row, self.names["instances"]: [item]}, self.settings) for item in instances]

    def close(self, *, trains_replies: bool, for_rewards: Iterable[str] = ()) -> None:
        """Refuses a column that changes what is trained and that nothing took. `for_rewards` are the columns that a
        reward function names as its arguments."""
        essential = _ESSENTIAL | _ESSENTIAL_TO_REPLIES if trains_replies else _ESSENTIAL
        for name in self.remaining([name for name in self.names if name in essential]):
            column = self.names[name]
            if column not in for_rewards:
                raise RowError(f"the column '{column}' {essential[name].format(name=column)}. {how_to_ignore(column)}")
        for column, value in self.row.items():
            if column not in self.fates and not is_empty(value):
                self.fates[column] = UNUSED


def how_to_ignore(name: str) -> str:
    return f"To train without it, set columns.ignore=[{name}]"


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() in (("", "[]", "{}") if isinstance(value, Cell) else ("",))
    return value is None or (isinstance(value, list | dict) and not value)


def squeezed(text: str) -> str:
    return " ".join(text.split())


def as_flag(value: Any) -> bool | None:
    """True or false however a file spells it, or None for any other value."""
    word = str(value).strip().lower()
    return True if word in ("true", "1", "1.0") else False if word in ("false", "0", "0.0") else None
