"""`*ForScore` checkpoints of Safe-RLHF and PaddleNLP, such as Beaver, as Transformers classifiers."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import transformers
from safetensors.torch import save_file
from torch import Tensor

from burnish.compat.cache import converted
from burnish.compat.datasets import TEMPLATE
from burnish.compat.tensors import read_tensors
from burnish.config.fields import as_list
from burnish.errors import InputError
from burnish.model.blueprint import find_file, loading, read_tokenizer
from burnish.model.score_card import ScoreCard
from burnish.objectives.scoring import Normalizer

_WEIGHTS = ("model.safetensors.index.json", "model.safetensors", "pytorch_model.bin.index.json", "pytorch_model.bin")
_OWN_KEYS = (
    "score_dim",
    "score_bias",
    "score_type",
    "bias",
    "do_normalize",
    "normalizer_type",
    "momentum",
    "mean",
    "var",
)


def adopt_score_model(path: str) -> str:
    """Any other model is left as it is."""
    if (file := find_file(path, "config.json")) is None:
        return path
    with loading(path):
        settings = json.loads(Path(file).read_text(encoding="utf-8-sig"))
        if not any(name.endswith("ForScore") for name in settings.get("architectures") or ()):
            return path
        files = _weight_files(path)
    return str(converted(path, [Path(file), *files], None, partial(_write, path, settings, files)))


def _weight_files(path: str) -> list[Path]:
    first = next(filter(None, (find_file(path, name) for name in _WEIGHTS)), None)
    if first is None:
        raise InputError(f"{path} has none of {', '.join(_WEIGHTS)}. Save Paddle's weights as safetensors.")
    if not first.endswith(".json"):
        return [Path(first)]
    names = sorted(set(json.loads(Path(first).read_text())["weight_map"].values()))
    return [Path(find_file(path, name) or Path(path, name)) for name in names]


def _write(path: str, settings: dict[str, Any], files: list[Path], folder: Path) -> None:
    if settings.get("score_dim", 1) != 1:
        raise InputError(
            f"{path} has {settings['score_dim']} scores, and a reward is one. Save a model with one of them."
        )
    places, statistics = dict[str, str](), dict[str, Tensor]()
    for index, file in enumerate(files):
        tensors = read_tensors(file)
        statistics |= {name: tensors.pop(name) for name in list(tensors) if name.startswith("normalizer.")}
        kept = dict(
            _renamed(name, value) for name, value in tensors.items() if not name.endswith("rotary_emb.inv_freq")
        )
        save_file(kept, folder / f"model-{index}.safetensors", {"format": "pt"})
        places |= dict.fromkeys(kept, f"model-{index}.safetensors")
    if "score.weight" not in places:
        raise InputError(f"{path} has no score_head.weight.")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    with loading(path):
        config = transformers.AutoConfig.for_model(
            **{k: v for k, v in settings.items() if k not in (*_OWN_KEYS, "auto_map")}
        )
        config.architectures, config.num_labels = None, 1
        config.save_pretrained(folder)
    read_tokenizer(path, trust=False).save_pretrained(folder)
    _card(settings, statistics).write(folder)


def _renamed(name: str, value: Tensor) -> tuple[str, Tensor]:
    """Paddle calls the backbone `llama`, and stores linear layers transposed."""
    if name == "score_head.weight":
        value = value.reshape(1, -1)
    elif name.startswith("llama."):
        name, value = name.replace("llama.", "model.", 1), value.T if name.endswith("_proj.weight") else value
    return name.replace("score_head.", "score."), value.contiguous().clone()


def _card(settings: dict[str, Any], statistics: dict[str, Tensor]) -> ScoreCard:
    def statistic(name: str, default: float) -> float:
        saved = statistics.get(f"normalizer.{name}")
        return float(saved.flatten()[0] if saved is not None else as_list(settings.get(name) or default)[0])

    kind = settings.get("score_type") or "reward"
    applies = settings.get("do_normalize") and kind != "critic"
    style = "moving_average" if settings.get("normalizer_type") == "ExponentialMovingAverage" else "running"
    figures = statistic("mean", 0), statistic("var", 1), int(statistic("count", 0))
    normalizer = Normalizer(style, settings.get("momentum") or 0.9, *figures, applies=bool(applies))
    return ScoreCard("cost" if kind == "cost" else "reward", normalizer=normalizer, chat_template=TEMPLATE)
