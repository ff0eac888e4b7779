"""A job with its weights: its engines, its algorithm and the source of its batches."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from burnish.algorithms.interface import OptimizerSpec, Run
from burnish.algorithms.ptx import PretrainingMix
from burnish.data.order import Order
from burnish.engine.model_engine import ModelEngine
from burnish.model.hardware import settle_heap
from burnish.observe.trace import Trace
from burnish.parallel.mesh import current_mesh
from burnish.rewards.mixture import Reward
from burnish.rewards.trainer_state import TrainerState
from burnish.rollout.local import Rollouts
from burnish.rollout.multi_turn import rollouts_of
from burnish.rollout.remote import RemoteRollouts
from burnish.rollout.worker import WorkerSetup
from burnish.sampling.sampler import Sampler
from burnish.training.batches import DatasetBatches
from burnish.training.job import Job
from burnish.training.rollout_batches import RolloutBatches
from burnish.training.unrewarded_batches import UnrewardedBatches


class LoadedJob:
    def __init__(self, job: Job, trace: Trace, checkpoint: Path | None = None) -> None:
        """The trained models come from `checkpoint`, if there is one."""
        config, self._job, self._trace = job.config, job, trace
        if job.reward and not config.rollout.has_own_model:
            job.reward.load()
        engines = self._load_engines(checkpoint)
        self.policy = engines["policy"]
        self.run = Run(
            config,
            engines,
            optimizers={"": OptimizerSpec(self.policy, config.optim)},
            custom_objective=job.custom_objective,
            ptx=self._ptx(),
            training=job.training,
            record_count=len(job.data) * job.training + len(job.datasets.evaluated_ids()),
            trusts_samples=job.plan.trusts_samples,
        )
        self.algorithm = job.algorithm(self.run)
        self.batches: DatasetBatches | RolloutBatches = DatasetBatches(job, self.algorithm)
        self.rollouts = self._rollouts(job.reward) if job.reward else None
        if self.rollouts:
            source = UnrewardedBatches if config.method == "distill" and not config.reward else RolloutBatches
            self.batches = source(job, self.algorithm, self.rollouts)
        settle_heap(job.plan.hardware)

    def _load_engines(self, checkpoint: Path | None) -> dict[str, ModelEngine]:
        """Always in this order, since new heads and adapters draw from the global generator."""
        job, plan = self._job, self._job.plan
        settings = plan.hardware, plan.longest, plan.micro_tokens, job.config.parallel, self._trace
        engines = {"policy": ModelEngine(job.policy, *settings).load(checkpoint and checkpoint / "model")}
        if job.has_reference:
            engines["reference"] = engines["policy"].reference()
        for name, info in job.others.items():
            engines[name] = ModelEngine(info, *settings)
            if scorer := job.scorer_of(info.spec):
                engines[name].model = scorer.model
            else:
                engines[name].load(checkpoint / name if checkpoint and info.spec.trainable else None)
        return engines

    def _ptx(self) -> PretrainingMix | None:
        config, data = self._job.config, self._job.datasets.ptx
        if not (config.ptx and data):
            return None
        size = config.ptx.batch_size or config.batch_size
        order = Order(data, size, seed=config.seed, shuffle=config.shuffle, drop_last=False)
        return PretrainingMix(data, order, config.ptx.weight)

    def _rollouts(self, reward: Reward) -> Rollouts:
        job, config, model = self._job, self._job.config, self.policy.model
        if job.plan.cache_tokens and not config.rollout.has_own_model:
            sampler = Sampler(model, job.template, job.plan.cache_tokens, config.rollout.engine)
            return rollouts_of(sampler, reward, self._trace, self._trainer_state(), job.player)
        columns = {name for prompt in job.prompts() for name in prompt.columns}
        settings = job.policy.spec, config.prompting, config.runtime, config.rollout, config.cluster, config.seed
        rewards = reward.parts, config.costs, sorted(columns), self._trainer_state()
        setup = WorkerSetup(*settings, job.plan.longest, *rewards, config.interaction)
        rollouts = RemoteRollouts(model, setup, reward, self._trace)
        job.callback(rollouts.close)
        return rollouts

    def _trainer_state(self) -> TrainerState:
        job, config = self._job, self._job.config
        if not job.training:
            return TrainerState()
        return TrainerState(
            max_steps=job.total_steps,
            steps_per_epoch=job.steps_per_epoch,
            train_batch_size=config.batch_size * config.rollout.group_size,
            logging_steps=config.log.every,
            eval_steps=config.eval.every,
            save_steps=config.checkpoint.every,
            metrics_file=Path(config.output, "metrics.jsonl"),
        )

    def save(self, checkpoint: Path) -> None:
        for name, engine in self.run.engines.items():
            if engine.info.spec.trainable:
                engine.save(checkpoint / ("model" if engine is self.policy else name))
        for write in self.run.after_save:
            current_mesh().world.once(partial(write, checkpoint / "model"))

    def state(self) -> dict[str, Any]:
        """Whatever else an exact resume needs, as JSON values and tensors."""
        return self.batches.state() | {
            name: value.state_dict() if isinstance(value, torch.nn.Module) else asdict(value)
            for name, value in self.run.states.items()
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.batches.restore(state)
        for name, value in self.run.states.items():
            (value.load_state_dict if isinstance(value, torch.nn.Module) else vars(value).update)(state[name])
