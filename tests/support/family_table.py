"""The lines of docs/models.md that say what the tests found."""

import re
from dataclasses import replace
from pathlib import Path

from burnish.config.layout import Parallel
from burnish.errors import InputError
from burnish.model.memory import MemoryEstimate
from burnish.model.routing import routers_of
from burnish.objectives.terms import Outputs

from support import family_checks as checks
from support import tiny
from support.every_family import small_config
from support.families import save_random

MANUAL = Path(__file__).parents[2] / "docs" / "models.md"
NOT_TRIED = "Not tried: no small model was built"
REFUSED = "Refused: it does not run on token ids alone with dropout off"
TITLES = {
    "qwen3_5": "Qwen3.5",
    "qwen3_next": "Qwen3-Next",
    "lfm2": "LFM2",
    "granitemoehybrid": "Granite 4 hybrid",
    "nemotron_h": "Nemotron-H",
    "gpt_oss": "gpt-oss",
    "gemma4": "Gemma 4",
    "mixtral": "Mixtral",
    "qwen3_moe": "Qwen3-MoE",
    "deepseek_v3": "DeepSeek-V3",
    "llama4": "Llama 4",
    "longrope": "Phi-3 with LongRoPE",
    "dynamic": "Llama with dynamic scaling",
}


def family_row(name, model, path):
    return f"| {TITLES[name]} | `{model.info.config.model_type}` | {', '.join(_traits(model))} | {sentence(path)} |"


def sentence(path):
    return path[0].upper() + path[1:]


def _traits(model):
    """As a forward pass shows them."""
    calls = []

    def watched(tree, device):
        def call(query, key, value, scoring):
            calls.append((key.shape[-1], value.shape[-1], scoring))
            return model.backend(tree, device)(query, key, value, scoring)

        return call

    replace(model, backend=watched).infer(tiny.branching_sequences(), Outputs(), 10**4)
    sizes, scorings = {size for *pair, _ in calls for size in pair}, [scoring for *_, scoring in calls]
    traits = {
        "recurrent or convolutional layers": model.recurrence,
        "experts": routers_of(model.network),
        "windows": any(scoring.window for scoring in scorings),
        "chunks": any(scoring.chunk for scoring in scorings),
        "sinks": any(scoring.sinks is not None for scoring in scorings),
        "shared keys and values": any(scoring.shared_keys for scoring in scorings),
        "heads of different sizes": len(sizes) > 1,
        "rotary scaling by length": model.rotary,
    }
    return [trait for trait, found in traits.items() if found]


def outcome_of(kind, folder):
    """The path of a tiny model of this type, which has then passed every check."""
    try:
        saved = save_random(folder / "model", small_config(kind))
    except Exception:  # Transformers raises anything
        return NOT_TRIED
    try:
        model, path = checks.load_with_path(saved)
    except InputError as error:
        assert "does not run on token ids alone" in str(error)
        return REFUSED
    checks.assert_own_loss_and_gradients(model, saved)
    checks.assert_own_balancing_loss(model, saved)
    assert checks.logprob_gap(model, saved)[0] < 1e-3
    checks.assert_export_is_the_same_model(model, saved, folder / "export")
    checks.assert_foretold(model, path)
    MemoryEstimate.of(model.info, model.hardware, Parallel())
    return sentence(checks.without_gap(path))


def listed_outcomes():
    rows = re.findall(r"^\| ([^|`]+) \| (`[^|]+`) \|$", MANUAL.read_text(), re.MULTILINE)
    return {kind: outcome for outcome, kinds in rows for kind in re.findall(r"`(.+?)`", kinds)}
