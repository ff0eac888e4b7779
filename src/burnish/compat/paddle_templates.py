"""The chat template of a PaddleNLP job, where that depends on its tokenizer and its data."""

from contextlib import suppress
from dataclasses import replace

from burnish.algorithms.models import policy_spec
from burnish.compat.specs import OWN_TEMPLATE_OR_NONE
from burnish.config.schema import Config
from burnish.data.dataset import column_settings, read_rows
from burnish.data.errors import RowError, Unusable
from burnish.data.fields import Fields
from burnish.data.prompts import read_question
from burnish.data.template import Template
from burnish.model.info import ModelInfo, read_model_info
from burnish.observe.terminal import muted


def choose_template(config: Config) -> str:
    with muted():  # the run reads all this again
        info = read_model_info(policy_spec(config))
        if not info.tokenizer.chat_template:
            return "none"
        return "auto" if config.chat_template == OWN_TEMPLATE_OR_NONE or _is_rendered(config, info) else "none"


def _is_rendered(config: Config, info: ModelInfo) -> bool:
    """Whether the tokenizer's template leaves the first prompt as it is. The result should then keep that template."""
    template = Template(info.tokenizer, replace(config.prompting, chat_template="auto"), info.eos_ids)
    columns, bos = column_settings(config.data[0], config.columns), info.tokenizer.bos_token or ""
    for row in read_rows(config.data[0], columns, "train"):
        with suppress(RowError, Unusable):
            conversation = read_question(Fields(row.fields, columns)).conversation
            given = conversation.messages[-1]["content"]
            return template.prompt_text(conversation).removeprefix(bos) == given.removeprefix(bos)
    return False
