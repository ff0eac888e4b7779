"""Another tool's command line in its parts: the launcher, the script, a config file and the script's own words."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import pairwise
from pathlib import Path
from typing import Any

from burnish.compat.table import count
from burnish.config.files import read_config_file
from burnish.config.text import read_text
from burnish.errors import InputError

CONFIG_KINDS = (".json", ".yaml", ".yml")
_PROGRAM = re.compile(r"python[\d.]*|deepspeed|torchrun|colossalai|bash|sh")
_LAUNCH_MODULES = ("paddle.distributed.launch", "torch.distributed.launch", "torch.distributed.run")
# The launchers' flags that count devices, count nodes, or only connect and log the processes.
_DEVICES, _NODES = ("num_gpus", "nproc_per_node", "devices", "gpus", "include"), ("num_nodes", "nnodes")
_WIRING = re.compile(r"master.*|rdzv.*|hostfile|ips|(node_)?rank|standalone|log_dir|job_id|run_mode")


@dataclass
class Command:
    words: list[str]  # the script's flags, and Burnish's overrides
    script: str | None = None  # a file's name, or a module
    file: Path | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # the file's
    devices: int | None = None  # as the launcher has them
    wiring: list[str] = field(default_factory=list)  # the launcher's other flags

    @property
    def names(self) -> set[str]:
        """Of all settings, in the file or as flags."""
        return {*self.settings, *(word[2:].partition("=")[0] for word in self.words if word.startswith("--"))}


def read_command(words: Sequence[str]) -> Command:
    words = [part for word in words for part in (word.split("=", 1) if word.startswith("--module=") else [word])]
    command, place = Command(words), _script_place(words)
    if place is not None:
        command.script, before = Path(words[place]).name, words[:place]
        if before[-1:] in (["--module"], ["-m"]):
            before.pop()
        command.words = words[place + 1 :]
        if _is_config(words[0]):  # FILE --module NAME
            command.words = before + command.words
        else:
            _read_launcher(command, before)
    if command.words and _is_config(command.words[0]):
        command.file = Path(command.words.pop(0))
        command.settings = read_settings(command.file)
    return command


def _is_config(word: str) -> bool:
    return word.lower().endswith(CONFIG_KINDS) and not re.match(r"-|[a-z_][\w.]*=", word)


def _script_place(words: list[str]) -> int | None:
    launched = bool(words and _PROGRAM.fullmatch(Path(words[0]).name))
    for place, (before, word) in enumerate(pairwise(["", *words])):
        is_file = word.endswith((".py", ".sh")) and (launched or place == 0)
        if is_file or before == "--module" or (launched and before == "-m" and word not in _LAUNCH_MODULES):
            return place
    if launched:
        raise InputError(f"'{words[0]}' is followed by no script or --module.")
    return None


def _read_launcher(command: Command, words: list[str]) -> None:
    parts = [part for word in words for part in word.split("=", 1)]
    flags = {name[2:].replace("-", "_"): value for name, value in pairwise([*parts, ""]) if name.startswith("--")}
    nodes = 1
    for name, value in flags.items():
        if name in ("gpus", "include") or (name == "devices" and "paddle.distributed.launch" in words):
            command.devices = len(re.split("[,@]", value))  # these list the devices
        elif name in _DEVICES:
            command.devices = count(f"--{name}", None, "").convert(value)
        elif name in _NODES:
            nodes = count(f"--{name}", None, "").convert(value)
        elif _WIRING.fullmatch(name):
            command.wiring.append(f"--{name}")
        else:
            raise InputError(f"--{name} is no launcher flag that Burnish knows. A script's flags go after its name.")
    if nodes > 1 and not command.devices:
        raise InputError(f"The launcher has {nodes} nodes. Say how many devices each has, as in --num_gpus 8.")
    command.devices = command.devices and command.devices * nodes


def read_settings(file: Path) -> dict[str, Any]:
    """In JSON a repeated key keeps its last value, as the tools' own files need."""
    if file.suffix.lower() != ".json":
        return read_config_file(file)
    try:
        values = json.loads(read_text(file))
    except (ValueError, RecursionError) as error:
        raise InputError(str(error) if isinstance(error, InputError) else f"{file}: {error}") from error
    if not isinstance(values, dict):
        raise InputError(f"{file}: expected one JSON object of settings.")
    return values


def stage_of_script(script: str, stages: Mapping[str, str], others: Mapping[str, str]) -> str:
    """`others` maps the patterns of scripts that do not translate to the command that does their job."""
    if script in stages:
        return stages[script]
    for patterns, command in others.items():
        if any(fnmatchcase(script, pattern) for pattern in patterns.split()):
            raise InputError(f"{script} does not translate. In its place, run: {command}")
    if script.endswith(".sh"):
        raise InputError(f"{script} is a shell script, and is not run. Give the command that it launches.")
    raise InputError(f"{script} does not translate. These do: {', '.join(stages)}. For others, see: burnish --help")
