"""Distillation's rows: those with a reply are read as SFT reads them, and the others as prompts to sample from."""

from dataclasses import dataclass

from burnish.data.dialogues import DialogueReader
from burnish.data.fields import Fields
from burnish.data.layouts import has_prompt
from burnish.data.prompts import PromptReader, read_question
from burnish.data.records import Record
from burnish.data.replies import REPLY_COLUMNS, read_ranking


@dataclass(frozen=True)
class DialogueOrPromptReader:
    dialogues: DialogueReader
    prompts: PromptReader

    def __call__(self, fields: Fields) -> Record:
        return self.dialogues(fields) if self._has_reply(Fields(fields.row, fields.settings)) else self.prompts(fields)

    def _has_reply(self, fields: Fields) -> bool:
        """Text or token ids with no prompt count as one."""
        if not has_prompt(fields) or any(fields.remaining((*REPLY_COLUMNS, "chosen", "input_ids"))):
            return True
        return bool(read_ranking(fields) or read_question(fields, transcripts=self.prompts.transcripts).reply)
