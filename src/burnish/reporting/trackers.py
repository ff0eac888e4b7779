"""TensorBoard and Weights & Biases. The run folder's logs are the record; these get a copy."""

import hashlib
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from burnish.config.schema import Config
from burnish.errors import InputError, summarize
from burnish.urls import with_public_urls

Track = Callable[[int, Mapping[str, Any]], None]


def check_installed(config: Config) -> None:
    for name in config.log.trackers:
        if find_spec(name) is None:
            raise InputError(f"log.trackers: {name} is not installed. Run: pip install {name}")


@contextmanager
def tracking(config: Config, first_step: int, *, on: bool = True) -> Iterator[Track]:
    with ExitStack() as stack:
        opened = [stack.enter_context(_TRACKERS[name](config, first_step)) for name in config.log.trackers if on]

        def track(step: int, values: Mapping[str, Any]) -> None:
            numbers = {name: value for name, value in values.items() if isinstance(value, int | float)}
            numbers.pop("step", None)
            for tracker in opened if numbers else ():
                tracker(step, numbers)

        yield track


@contextmanager
def _tensorboard(config: Config, first_step: int) -> Iterator[Track]:
    from torch.utils.tensorboard import SummaryWriter

    # purge_step hides what a killed run wrote after its last checkpoint.
    with SummaryWriter(str(Path(config.output, "tensorboard")), purge_step=first_step) as writer:

        def track(step: int, values: Mapping[str, Any]) -> None:
            for name, value in values.items():
                writer.add_scalar(name, value, step)

        yield track


@contextmanager
def _wandb(config: Config, first_step: int) -> Iterator[Track]:
    import wandb

    folder = Path(config.output)
    identity = folder / "wandb" / "run-id"
    if not identity.exists():
        identity.parent.mkdir(exist_ok=True)
        identity.write_text(hashlib.sha256(f"{folder}{identity.parent.stat().st_mtime_ns}".encode()).hexdigest()[:12])
    command, sys.argv = sys.argv, list(map(with_public_urls, sys.argv))  # W&B stores and uploads it
    try:
        run = wandb.init(
            project=config.log.project or "burnish",
            name=config.log.name or folder.name,
            group=config.log.group,
            id=identity.read_text(),
            resume="allow",
            dir=folder,
            config=config.as_dict(),
            allow_val_change=True,
            reinit="create_new",
        )
    except wandb.Error as error:
        raise InputError(
            f"log.trackers: W&B did not start. Log in, or set WANDB_MODE=offline. {summarize(error)}"
        ) from error
    finally:
        sys.argv = command
    with run:
        # An axis of our own: W&B's refuses to go back, and a resumed run may repeat steps.
        run.define_metric("*", step_metric="step")
        yield lambda step, values: run.log({"step": step, **values})


_TRACKERS = {"tensorboard": _tensorboard, "wandb": _wandb}
