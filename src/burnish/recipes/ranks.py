"""Runs a job where `parallel` says: here, on local processes, or as one of torchrun's."""

import os
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from burnish.config.functions import fresh_start
from burnish.config.schema import Config
from burnish.errors import BurnishError, InputError
from burnish.model.hardware import choose_hardware, tf32_products
from burnish.model.memory import advice
from burnish.observe.terminal import muted, note
from burnish.parallel.cluster import check_ray
from burnish.parallel.launcher import launch
from burnish.parallel.mesh import arranged
from burnish.parallel.ray_launcher import launch_on_cluster
from burnish.parallel.torchrun import needs_torchrun_group, torchrun_group
from burnish.recipes.base import Recipe

T = TypeVar("T")
Prepare = Callable[[Config], Recipe[Any]]


@fresh_start()
def on_ranks(job: Callable[[Recipe[Any]], T], prepare: Prepare, config: Config) -> T:
    layout = config.parallel
    if needs_torchrun_group():
        with torchrun_group(_device_type(config, int(os.environ["LOCAL_WORLD_SIZE"])), layout.timeout):
            return _as_rank(job, prepare, config)
    if dist.is_initialized() and (layout.needs_group or config.cluster.address):  # the caller's own process group
        return _as_rank(job, prepare, config)
    if config.cluster.address:
        check_ray()
        prepare(config.model_copy(deep=True, update={"device": "cpu"})).close()  # this machine may have no GPU
        return launch_on_cluster(partial(_as_rank, job, prepare, config, checked=True), config)
    if not layout.needs_group:
        return _run(job, prepare(config))
    device_type = _device_type(config, layout.ranks)
    with closing(prepare(config)) as recipe:  # bad input is refused once, before any process starts
        preload = ["burnish.recipes.jobs", *_model_modules(recipe), *["peft"] * bool(config.lora)]
    return launch(
        partial(_as_rank, job, prepare, config, checked=True), layout.ranks, device_type, layout.timeout, preload
    )


def _as_rank(job: Callable[[Recipe[Any]], T], prepare: Prepare, config: Config, *, checked: bool = False) -> T:
    layout, world = config.parallel, dist.get_world_size()
    if layout.data == 1 and world % layout.ranks == 0 and world > layout.ranks:
        layout.data = world // layout.ranks
        note(f"There are {world} processes, so parallel.data is {layout.data}.")
    if layout.ranks != world:
        raise InputError(f"parallel: data x tensor x pipeline is {layout.ranks}, but there are {world} processes.")
    with arranged(layout):
        with muted(checked):
            recipe = prepare(config)
        return _run(job, recipe)


def _run(job: Callable[[Recipe[Any]], T], recipe: Recipe[Any]) -> T:
    with closing(recipe), tf32_products(recipe.config.tf32):
        try:
            return job(recipe)
        except (RuntimeError, MemoryError) as error:
            if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
                raise BurnishError(f"Memory ran out. {advice(recipe.config, recipe.memory_table())}") from error
            raise


def _device_type(config: Config, local_ranks: int) -> str:
    device, layout = choose_hardware(config.device, "fp32").device, config.parallel
    if device.type not in ("cpu", "cuda") or device.index is not None:
        raise InputError(f"device: several ranks need cpu or cuda, not {device}. CUDA_VISIBLE_DEVICES chooses GPUs.")
    if device.type == "cuda" and local_ranks > (count := torch.cuda.device_count()):
        raise InputError(
            f"parallel: {layout.ranks} ranks need as many GPUs, and there are {count}. This runs the same batch here: "
            f"parallel.data={count} parallel.tensor=1 parallel.pipeline=1 parallel.sequence=false"
        )
    return device.type


def _model_modules(recipe: Recipe[Any]) -> list[str]:
    module = type(recipe.info.config).__module__
    return [module.replace("configuration_", "modeling_")] if module.startswith("transformers.models.") else []
