"""`burnish from`."""

from burnish.compat.adoption import adopt
from burnish.compat.dialects import read_job
from burnish.compat.overrides import to_config
from burnish.observe.logs import to_json
from burnish.training.run_folder import dump_yaml


def run_translation(dialect: str, words: list[str], devices: int | None, *, only_print: bool) -> None:
    job, overrides = read_job(dialect, [word for word in words if word != "--print"], devices)
    config = to_config(job, overrides)
    if only_print or "--print" in words:
        print(dump_yaml(config.as_dict()), end="")
        return
    from burnish.training.evaluation import run_evaluation
    from burnish.training.start import run_training

    print(run_training(adopt(config)).model if job.trains else to_json(run_evaluation(adopt(config))))
