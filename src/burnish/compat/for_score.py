"""`*ForScore` checkpoints of Safe-RLHF and PaddleNLP, such as Beaver, as Transformers classifiers."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor

from burnish.compat import paddle_model
from burnish.compat.cache import converted
from burnish.compat.datasets import TEMPLATE
from burnish.compat.tensors import read_tensors, weight_files, write_shards
from burnish.config.fields import as_list
from burnish.errors import InputError
from burnish.model.info import find_file, loading, read_tokenizer
from burnish.model.score_card import ScoreCard
from burnish.objectives.scoring import Normalizer

_WEIGHTS = (*paddle_model.WEIGHTS[:2], "pytorch_model.bin.index.json", "pytorch_model.bin", *paddle_model.WEIGHTS[2:])
_HEAD_KEYS = ("score_dim", "score_bias", "score_type", "bias")
_NORMALIZER_KEYS = ("do_normalize", "normalizer_type", "momentum", "mean", "var")


def adopt_score_model(path: str) -> str:
    """Any other model is left as it is."""
    if (file := find_file(path, "config.json")) is None:
        return path
    with loading(path):
        settings = json.loads(Path(file).read_text(encoding="utf-8-sig"))
        if not any(name.endswith("ForScore") for name in settings.get("architectures") or ()):
            return path
        if not (files := weight_files(path, _WEIGHTS)):
            raise InputError(f"{path} has none of {', '.join(_WEIGHTS)}.")
    return str(converted(path, [Path(file), *files], None, partial(_write, path, settings, files)))


def _write(path: str, settings: dict[str, Any], files: list[Path], folder: Path) -> None:
    if settings.get("score_dim", 1) != 1:
        raise InputError(
            f"{path} has {settings['score_dim']} scores, and a reward is one. Save a model with one of them."
        )
    is_paddles, statistics = paddle_model.is_paddles(files, settings), dict[str, Tensor]()

    def shards() -> Iterator[dict[str, Tensor]]:
        for tensors in map(read_tensors, files):
            statistics.update({name: tensors.pop(name) for name in list(tensors) if name.startswith("normalizer.")})
            pairs = paddle_model.torch_tensors(tensors, config) if is_paddles else tensors.items()
            yield {key.replace("score_head.", "score."): value for key, value in pairs if not key.endswith("inv_freq")}

    with loading(path):
        left_out = (*_HEAD_KEYS, *_NORMALIZER_KEYS, "auto_map")
        plain = {name: value for name, value in settings.items() if name not in left_out}
        config = paddle_model.read_config(path, plain) if is_paddles else transformers.AutoConfig.for_model(**plain)
        config.architectures, config.num_labels = None, 1
        config.save_pretrained(folder)
        if "score.weight" not in write_shards(shards(), folder):
            raise InputError(f"{path} has no score_head.weight.")
    read_tokenizer(path, trust=False).save_pretrained(folder)
    card = _card(settings, statistics)
    if is_paddles and not statistics and "score_dim" not in settings:  # of the script that takes files of pairs
        card.chat_template = "none"
    card.write(folder)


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
