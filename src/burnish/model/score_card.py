"""What a reward model's folder says beyond its weights: how its input is rendered and its output scaled."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from burnish.model.info import ModelInfo, find_file, loading
from burnish.model.spec import Heads
from burnish.objectives.scoring import Normalizer

FILE = "scoring.json"


@dataclass
class ScoreCard:
    kind: Literal["reward", "cost"] = "reward"
    language_head: bool = False
    system_prompt: str | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    normalizer: Normalizer = field(default_factory=Normalizer)
    chat_template: str = "auto"

    @property
    def heads(self) -> Heads:
        return "both" if self.language_head else "score"

    @classmethod
    def read(cls, path: str) -> Self | None:
        if (file := find_file(path, FILE)) is None:
            return None
        with loading(path):
            values = json.loads(Path(file).read_text(encoding="utf-8"))
            return cls(**{**values, "normalizer": Normalizer(**values["normalizer"])})

    def write(self, folder: Path) -> None:
        (folder / FILE).write_text(json.dumps(asdict(self), indent=1), encoding="utf-8")


def choose_pad_token(info: ModelInfo, final_tokens: set[int]) -> None:
    """Transformers' classifiers score the last token that is not the pad, so no sequence may end in the pad."""
    tokenizer = info.tokenizer
    candidates = [token for token in (tokenizer.pad_token_id, *tokenizer.all_special_ids) if token is not None]
    pad = next((token for token in candidates if token < info.vocabulary and token not in final_tokens), None)
    info.config.pad_token_id = info.text_config.pad_token_id = pad
    tokenizer.pad_token = None if pad is None else tokenizer.convert_ids_to_tokens(pad)
