"""Users' callbacks, which get the events and arguments of Transformers' `TrainerCallback`."""

import math
import os
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from numbers import Real
from types import SimpleNamespace
from typing import Any

from burnish.config.schema import Config
from burnish.errors import InputError, summarize
from burnish.model.plain_copy import plain_copy
from burnish.observe.logs import to_json
from burnish.observe.terminal import logger
from burnish.parallel.mesh import current_mesh
from burnish.training.best import Best
from burnish.training.job import Job
from burnish.training.run_folder import RunFolder

EVENTS = (
    *("on_init_end", "on_train_begin", "on_epoch_begin", "on_step_begin", "on_pre_optimizer_step"),
    *("on_optimizer_step", "on_step_end", "on_log", "on_save", "on_evaluate", "on_epoch_end", "on_train_end"),
)

Line = dict[str, Any]


class CallbackFailure(InputError):
    """The steps so far are sound. In one process, its cause is the callback's own exception."""


@dataclass
class Control:
    """What happens next, as in Transformers' `TrainerControl`."""

    should_training_stop: bool = False
    should_epoch_stop: bool = False
    should_save: bool = False
    should_evaluate: bool = False
    should_log: bool = False


class Arguments(SimpleNamespace):
    """The run's settings under the names of `TrainingArguments`. `config` has them all, under ours."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"A callback's args have no '{name}'. The run's settings are in args.config.")

    def to_dict(self) -> Line:
        return {name: value for name, value in vars(self).items() if name != "config"}

    def to_json_string(self) -> str:
        return to_json(self.to_dict())


def checked_callbacks(given: Any, config: Config) -> list[Any]:
    """One or several. A class stands for an instance of it."""
    listed = given if isinstance(given, list | tuple) else [] if given is None else [given]
    callbacks = [item() if isinstance(item, type) else item for item in listed]
    for callback in callbacks:
        name, events = type(callback).__name__, _own_events(callback)
        if not any(hasattr(callback, event) for event in EVENTS):
            raise InputError(f"callbacks: {name} has no method for an event. They are {', '.join(EVENTS)}.")
        if name == "EarlyStoppingCallback" and not config.best_metric:
            raise InputError(f"callbacks: {name} needs a metric to watch. Name it with checkpoint.best, such as loss.")
        if never := sorted(events - set(EVENTS)):
            logger.warning(f"Burnish has no event {', '.join(never)}, so {name} is not called for it.")
    return callbacks


def _own_events(callback: Any) -> set[str]:
    """Without the empty methods of Transformers' base class."""
    methods = {name: getattr(callback, name) for name in dir(callback) if name.startswith("on_")}
    places = {name: getattr(method, "__qualname__", "") for name, method in methods.items() if callable(method)}
    return {name for name, place in places.items() if place != f"TrainerCallback.{name}"}


class Callbacks:
    """Every rank calls its own copies, and what any of them asks for in `control` is done by all."""

    def __init__(self, callbacks: Sequence[Any], job: Job, folder: RunFolder) -> None:
        self._callbacks, self._job, self._folder, self._ranks = callbacks, job, folder, current_mesh().world
        self.control, self._logged_step = Control(), 0
        self._before_evaluation: tuple[int, dict[str, Any]] = -1, {}
        self._state: Any = SimpleNamespace()

    def start(self, step: int, policy: Any, optimizer: Any, best: Best | None, stored: Mapping[str, Any]) -> None:
        """`stored` is what `state` gave the checkpoint that the run resumes from."""
        if not self._callbacks:
            return
        from transformers import TrainerState

        job, config, folder = self._job, self._job.config, self._folder
        self._arguments = arguments = _arguments(job)
        lines, evaluations = self._ranks.once(lambda: (folder.metrics.read(), folder.current_evaluations(config)))
        history = [self._step_logs(line) for line in lines if line["step"] % config.log.every == 0]
        history += [self._evaluation_logs(line["step"], line) | {"step": line["step"]} for line in evaluations]
        self._state = TrainerState(
            max_steps=job.total_steps,
            num_train_epochs=math.ceil(arguments.num_train_epochs),
            train_batch_size=config.batch_size,
            logging_steps=config.log.every,
            eval_steps=config.eval.every,
            save_steps=config.checkpoint.every,
            num_input_tokens_seen=sum(line["tokens"] for line in lines),
            log_history=sorted(history, key=lambda logs: logs["step"]),
            is_local_process_zero=arguments.local_process_index == 0,
            is_world_process_zero=self._ranks.rank == 0,
        )
        self._move_to(step)
        self.note_best(best)
        if config.parallel.divides_weights:
            logger.info("parallel divides the weights among the ranks, so the callbacks' model is None.")
        model = None if config.parallel.divides_weights else plain_copy(policy.adapter or policy.network)
        self._parts = {"model": model, "processing_class": job.policy.tokenizer, "optimizer": optimizer}
        self._parts |= dict.fromkeys(("lr_scheduler", "train_dataloader", "eval_dataloader"))
        for name, callback in self._stateful().items():
            vars(callback).update(stored.get(name, {}))
        self.fire("on_init_end")
        self.fire("on_train_begin")

    def fire(self, event: str, only: Sequence[Any] | None = None, **keywords: Any) -> None:
        def call() -> tuple[Any, ...]:
            for callback in self._callbacks if only is None else only:
                try:
                    if method := getattr(callback, event, None):
                        result = method(self._arguments, self._state, self.control, **self._parts, **keywords)
                        self.control = result if hasattr(result, "should_training_stop") else self.control
                except Exception as error:
                    where = f"{type(callback).__name__}.{event}"
                    raise CallbackFailure(f"callbacks: {where} raised {summarize(error)}") from error
            return tuple(getattr(self.control, name) for name in vars(Control()))

        if not self._callbacks:
            return
        self.control = Control(*map(any, zip(*self._ranks.each(call), strict=True)))
        if self.control.should_epoch_stop:
            raise InputError("callbacks: a run cannot skip the rest of an epoch. Set should_training_stop instead.")
        if self.control.should_evaluate and not self._job.config.evaluates:
            raise InputError("callbacks: should_evaluate needs eval_data or eval.split.")

    def clear_requests(self) -> None:
        """A request to stop stays."""
        self.control = Control(should_training_stop=self.control.should_training_stop)

    def end_step(self, metrics: Line) -> None:
        """Figures that a callback adds to the logs join `metrics`."""
        if not self._callbacks:
            return
        self.fire("on_optimizer_step")
        self._move_to(metrics["step"])
        self._state.num_input_tokens_seen += metrics["tokens"]
        self.fire("on_step_end")
        metrics |= self.log(metrics)

    def log(self, metrics: Line) -> Line:
        """If `control` asks for it, once for each step. Returns what the callbacks added."""
        if not (self._callbacks and self.control.should_log) or self._logged_step == metrics["step"]:
            return {}
        self._logged_step, logs = metrics["step"], self._step_logs(metrics)
        self._state.log_history.append(logs)
        return self._added("on_log", "logs", logs)

    def evaluated(self, step: int, metrics: Line) -> Line:
        """Returns the figures that the callbacks added, without `eval_`."""
        if not self._callbacks:
            return {}
        self._before_evaluation, logs = (step, self.state(step)), self._evaluation_logs(step, metrics)
        self._state.log_history.append(logs | {"step": step})
        self.fire("on_log", logs=dict(logs))
        added = self._added("on_evaluate", "metrics", logs)
        return {name.removeprefix("eval_"): value for name, value in added.items()}

    def repeat_evaluation(self, line: Line) -> None:
        """On resuming at a step that was evaluated, since a checkpoint has the states from before that."""
        self._before_evaluation = line["step"], self.state(line["step"])
        if stateful := list(self._stateful().values()):
            self.fire("on_evaluate", stateful, metrics=self._evaluation_logs(line["step"], line))

    def note_best(self, best: Best | None) -> None:
        if best:
            self._state.best_metric, self._state.best_global_step = best.value, best.step
            self._state.best_model_checkpoint = str(self._folder.checkpoints / f"step-{best.step}")

    def state(self, step: int) -> dict[str, Any]:
        """From before this step's evaluation, so that it is the same whether the save came before that or after."""
        if self._before_evaluation[0] == step:
            return self._before_evaluation[1]
        return {name: deepcopy(callback.state()["attributes"]) for name, callback in self._stateful().items()}

    def _stateful(self) -> dict[str, Any]:
        """Transformers' `ExportableState`s, by class and by place among those of the class."""
        stateful = [callback for callback in self._callbacks if hasattr(callback, "from_state")]
        names = [type(callback).__name__ for callback in stateful]
        return {f"{name}/{names[:at].count(name)}": stateful[at] for at, name in enumerate(names)}

    def _added(self, event: str, keyword: str, logs: Line) -> Line:
        before = set(logs)
        self.fire(event, None, **{keyword: logs})
        added = {name: value for name, value in logs.items() if name not in before}
        return self._ranks.gather({name: float(value) for name, value in added.items() if _is_number(value)})[0]

    def _epoch(self, step: int) -> float:
        return (self._job.config.start_step + step) / self._job.steps_per_epoch

    def _move_to(self, step: int) -> None:
        self._state.global_step, self._state.epoch = step, self._epoch(step)

    def _step_logs(self, metrics: Line) -> Line:
        return metrics | {"learning_rate": metrics["lr"], "epoch": self._epoch(metrics["step"])}

    def _evaluation_logs(self, step: int, metrics: Line) -> Line:
        figures = {name: value for name, value in metrics.items() if name not in ("step", "data", "fingerprint")}
        return {_logged_name(name): value for name, value in figures.items()} | {"epoch": self._epoch(step)}


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) or getattr(value, "ndim", None) == 0


def _logged_name(metric: str) -> str:
    """As Transformers writes it: `math/loss` is `eval_math_loss`."""
    return f"eval_{metric.replace('/', '_')}"


def _arguments(job: Job) -> Arguments:
    config, ranks, best = job.config, current_mesh().world, job.config.best_metric
    return Arguments(
        config=config,
        output_dir=config.output,
        run_name=config.log.name,
        seed=config.seed,
        device=job.plan.hardware.device,
        learning_rate=config.optim.lr,
        max_steps=job.total_steps,
        num_train_epochs=job.total_steps / job.steps_per_epoch,
        train_batch_size=config.batch_size,
        gradient_accumulation_steps=1,
        logging_steps=config.log.every,
        eval_steps=config.eval.every,
        save_steps=config.checkpoint.every,
        eval_strategy="no" if not config.evaluates else "epoch" if config.eval.every_epochs else "steps",
        save_strategy="no" if not config.save else "epoch" if config.checkpoint.every_epochs else "steps",
        load_best_model_at_end=bool(best),
        metric_for_best_model=best and _logged_name(best.name),
        greater_is_better=best and best.higher_is_better,
        world_size=ranks.size,
        process_index=ranks.rank,
        local_process_index=int(os.environ.get("LOCAL_RANK", ranks.rank)),
        should_save=ranks.rank == 0,
    )
