"""Makes a saved folder fit for other programs: Transformers 4.57 reads it rightly, and its files have usual modes."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

# Transformers 4 has the rotary base and the share of a head that turns as keys of the config itself.
_ROPE_KEYS = {"rope_theta": "rope_theta", "partial_rotary_factor": "partial_rotary_factor"}
_NEOX_ROPE_KEYS = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}


def make_portable(folder: Path) -> None:
    """Only adds or renames keys in ways that Transformers 5 reads as before."""
    for name, rewrite in (("config.json", _backport_config), ("tokenizer_config.json", _backport_tokenizer)):
        if (file := folder / name).is_file():
            settings = json.loads(file.read_text(encoding="utf-8-sig"))
            rewrite(settings, folder)
            write_json(file, settings)
    for file in folder.glob("*.safetensors"):  # the library writes them as 0600, whatever the umask
        shutil.copymode(next(folder.glob("*config.json")), file)


def write_json(file: Path, settings: dict[str, Any]) -> None:
    file.write_text(json.dumps(settings, indent=2, sort_keys=True, ensure_ascii=False) + "\n", encoding="utf-8")


@contextmanager
def os_errors(folder: Path) -> Iterator[None]:
    """Tokenizers and safetensors report a failed write, as on a full disk, only in the text of another exception."""
    try:
        yield
    except Exception as error:
        if code := re.search(r"\(os error (\d+)\)", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1])), str(folder)) from error
        raise


def _backport_config(config: dict[str, Any], folder: Path) -> None:
    """Transformers 4 ignores `rope_parameters` and other new names, and would take its defaults."""
    for part in config.values():
        if isinstance(part, dict) and "rope_parameters" in part:
            _backport_config(part, folder)
    rope, kind = config.get("rope_parameters") or {}, config.get("model_type", "")
    if kind.startswith("qwen3") and "num_local_experts" in config:
        config["num_experts"] = config.pop("num_local_experts")
    if kind.startswith("gemma3") and "sliding_attention" in rope:
        config["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
    if kind.startswith(("gemma3", "olmo3")):
        rope = rope.get("full_attention", rope)
    if "rope_theta" not in rope:  # none, or by layer type in an architecture that Transformers 4 lacks
        return
    names = _NEOX_ROPE_KEYS if kind.startswith("gpt_neox") else _ROPE_KEYS
    config |= {old: rope[new] for new, old in names.items() if new in rope}
    scaling = {key: value for key, value in rope.items() if key not in names}
    if kind == "phi3" and scaling.get("rope_type") == "longrope":  # it checks for exactly these three keys
        config["original_max_position_embeddings"] = scaling["original_max_position_embeddings"]
        if "factor" not in scaling and "attention_factor" not in scaling:
            scaling = {"type": "longrope", **{key: scaling[key] for key in ("short_factor", "long_factor")}}
    config["rope_scaling"] = None if scaling.get("rope_type") == "default" else scaling


def _backport_tokenizer(settings: dict[str, Any], folder: Path) -> None:
    kind = settings.get("tokenizer_class")
    # With this key, Transformers 4's Llama class wants SentencePiece's file, which is no longer saved.
    if kind == "LlamaTokenizer" and settings.get("add_prefix_space") is not None:
        kind, settings["padding_side"] = "TokenizersBackend", settings.get("padding_side", "left")
    if kind == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        settings.setdefault("model_input_names", ["input_ids", "attention_mask"])  # `generate` refuses token types
    if isinstance(settings.get("extra_special_tokens"), list):  # to Transformers 4, this key is a mapping
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if named := settings.get("model_specific_special_tokens"):
        settings["extra_special_tokens"] = named
    if (file := folder / "tokenizer.json").is_file() and "add_bos_token" not in settings:
        # Some of its classes rebuild the post-processor from these two, and default to a BOS and no EOS.
        import tokenizers

        added = tokenizers.Tokenizer.from_file(str(file)).encode("a").special_tokens_mask
        settings["add_bos_token"], settings["add_eos_token"] = added[:1] == [1], added[-1:] == [1]
