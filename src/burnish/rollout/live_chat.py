"""A person's chat with a model, which may call tools."""

from collections.abc import Callable

from burnish.config.sections import Rollout
from burnish.data.chat_history import ChatHistory
from burnish.data.conversation import Message
from burnish.data.errors import RowError
from burnish.data.groups import Ids
from burnish.errors import BurnishError
from burnish.observe.terminal import logger
from burnish.rollout.tools import Toolbox, error_text
from burnish.rollout.user_code import Caller, CodeFailed, UserLoop
from burnish.sampling.sampler import Sampler
from burnish.sampling.samples import SamplingParams


class LiveChat:
    """`show` takes each reply's text. Old turns are forgotten to leave room for a reply."""

    def __init__(
        self, sampler: Sampler, toolbox: Toolbox, settings: Rollout, seed: int, show: Callable[[str], object]
    ) -> None:
        self._sampler, self._toolbox, self._settings, self._seed, self._show = sampler, toolbox, settings, seed, show
        self._history, self._tools = ChatHistory(sampler.template, trusts_prompt=False), toolbox.schemas or None
        self._messages: list[Message] = []
        self._replies = 0
        self._loop = UserLoop()
        self._caller = Caller(self._loop, settings.tool_timeout)

    def say(self, line: str) -> None:
        """After a `RowError`, the conversation is as it was."""
        [self._messages] = self._sampler.run([[*self._messages, {"role": "user", "content": line}]], self._answer)

    async def _answer(self, messages: list[Message]) -> list[Message]:
        for _ in range(self._settings.max_turns):
            messages, context = self._fitting(messages)
            seed, self._replies = (self._seed, self._replies, 0, 0), self._replies + 1
            sample = await self._sampler.generate(context, SamplingParams.of(self._settings), seed)
            reply = self._history.record(messages, self._tools, context, sample.ids)
            self._show(sample.text.strip())
            results = [await self._result_of(call) for call in reply.message.get("tool_calls", ())]
            results += [{"role": "tool", "content": error_text(error)} for error in reply.errors]
            for result in results:
                logger.info(f"{result.get('name', 'A call')} gave: {result['content']}")
            messages = [*messages, reply.message, *results]
            if not results:
                return messages
        logger.info(f"The model is still calling tools after rollout.max_turns={self._settings.max_turns} turns.")
        return [*messages, {"role": "assistant", "content": ""}]  # some templates want a reply before the user's turn

    async def _result_of(self, call: Message) -> Message:
        try:
            return (await self._toolbox.run(call, self._caller, self._settings.max_result_chars)).message
        except CodeFailed as failure:  # not the model's doing
            raise BurnishError(f"tools: {failure}") from failure

    def _fitting(self, messages: list[Message]) -> tuple[list[Message], Ids]:
        max_length = self._sampler.max_length
        room = max(max_length // 2, max_length - self._settings.max_new_tokens)
        while True:
            context = self._history.context(messages, self._tools)
            questions = [index for index, message in enumerate(messages) if message["role"] == "user"]
            if len(context) <= room or len(questions) == 1:
                break
            logger.info("The conversation outgrew max_length, so its oldest turn is forgotten.")
            messages = messages[questions[1] :]
        if len(context) >= max_length:
            raise RowError(f"it is longer than the {max_length} tokens that the model takes")
        return messages, context

    def close(self) -> None:
        self._caller.close()
        self._loop.close()
