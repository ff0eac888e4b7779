"""All that is known of format 1: what its run folders do not say, worked out from what they have."""

import re
from pathlib import Path
from typing import Any

from burnish.config.schema import Config
from burnish.observe.logs import StepLog
from burnish.store.checkpoints import Checkpoint, list_checkpoints
from burnish.store.checksums import has_checksum, weight_files
from burnish.store.record import Record, saved_config


def upgrade(checkpoint: Checkpoint, temperature: float, *, rows_differ: bool) -> dict[str, Any]:
    """A checkpoint's state in today's format. `temperature` is the run's, and its rows may now read differently."""
    state = checkpoint.state()
    if checkpoint.manifest["format"] > 1:
        return state
    # DPO's reference log-probs are computed again, since the tokens may have changed.
    method = {"normalizer": {}, "reference": {}, "round": [], "ahead": [], **state["method"]}
    for batch in method["round"]:
        batch.setdefault("temperature", temperature)
        batch["metrics"] = {"logprob_gap": 0.0, "staleness": 0, **batch["metrics"]}
        for sequence in (sequence for group in batch["groups"] for sequence in group):
            sequence["stale"] = sequence["attached"].pop("stale", None) is not None
    for entry in method["ahead"] if rows_differ else ():
        entry.pop("groups", None)  # they may be of other prompts
    return {"loss_scales": [], **state, "method": method}


def infer_record(run: Path) -> Record:
    """`model/` was a copy of the last checkpoint's, and was written when the run reached its last step."""
    config, checkpoints = saved_config(run), [item for item in list_checkpoints(run / "checkpoints") if item.files]
    if config is None:
        return Record()
    record = Record(precision=config.save_precision)
    newest = checkpoints[-1].files if checkpoints else {}
    copied = {name.removeprefix("model/"): value for name, value in newest.items() if name.startswith("model/")}
    for name in ("model", "base") if config.lora and config.lora.save_base else ("model",):
        is_adapter = name == "model" and config.lora
        pattern = r"adapter_model\.safetensors" if is_adapter else r"model(-\d+-of-\d+)?\.safetensors"
        if weights := [file for file in (run / name).glob("*") if re.fullmatch(pattern, file.name)]:
            usual = ["adapter_config.json"] if is_adapter else ["config.json", "model.safetensors.index.json"]
            usual += ["generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
            usual += copied
            present = [file for file in usual if (run / name / file).is_file()]
            record.files[name] = dict.fromkeys([*present, *(file.name for file in weights)])
    if "model" in record.files and checkpoints:
        # These are the same at every step and precision, so a difference is a user's edit.
        steady = ("generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
        record.files["model"] |= {name: copied[name] for name in steady if name in copied}
        record.step = _step_of_result(run, checkpoints[-1], config)
    return record


def _step_of_result(run: Path, newest: Checkpoint, config: Config) -> int | None:
    last_step = newest.manifest["steps"]
    if not any(line["step"] == last_step for line in StepLog(run / "metrics.jsonl").read()):
        return None
    if newest.step == last_step and config.save_precision == "fp32":  # a kill may have come before the copy
        weights = (name for name in newest.files if name.startswith("model/") and name.endswith(".safetensors"))
        return last_step if all(has_checksum(run / name, newest.files[name]) for name in weights) else None
    return last_step


def model_of_earlier_start(name: str) -> str:
    """A run that format 1 started from meant its `model/`, even where it had newer checkpoints."""
    is_run = Path(name, "config.yaml").is_file() and weight_files(Path(name, "model"))
    return str(Path(name, "model")) if is_run else name


def named_evaluations(lines: list[dict[str, Any]], run: Path, config: Config, label: dict[str, str]) -> list[Any]:
    """Format 1 did not name an evaluation's data. It is today's if the settings are, and has as many records."""
    if all("fingerprint" in line for line in lines) or (saved := saved_config(run)) is None:
        return lines

    def settings(version: Config) -> Any:
        return version.as_dict()["eval_data"], version.eval.model_dump(exclude={"every", "every_epochs"})

    same = settings(saved) == settings(config)
    earlier = {"data": "earlier data", "fingerprint": ""}
    return [(label if same and line["records"] == lines[-1]["records"] else earlier) | line for line in lines]


def unsaved_prompting(model: Path, run: Path) -> dict[str, Any]:
    """The settings that the run's `model` was trained under, if its own files lack them."""
    config = saved_config(run)
    checkpoint = Checkpoint(model.parent)
    if config is None or (checkpoint.manifest["format"] if checkpoint.files else config.format) > 1:
        return {}
    values = {"system_prompt": config.system_prompt, "template_kwargs": config.template_kwargs}
    return {key: value for key, value in (values | {"rollout.eos_ids": config.rollout.eos_ids}).items() if value}
