"""`burnish chat`."""

import sys
from collections.abc import Iterator
from contextlib import closing

from burnish.cli.sampling import KEYS, load_sampler, sampling_config
from burnish.observe.terminal import logger, printable
from burnish.store.result import config_of_run

_KEYS = (*KEYS, "seed", "tools", "sandbox", "rollout.max_turns", "rollout.tool_timeout", "rollout.max_result_chars")


def run_chat(name: str, settings: list[str]) -> None:
    config = sampling_config("chat", _KEYS, name, settings, {"rollout.temperature": 0.7})
    if not config.was_given("tools") and (saved := config_of_run(name)) and saved.tools:  # naming a model runs no code
        logger.info(f"The run had tools. To use them here, add tools=[{', '.join(map(str, saved.tools))}].")

    from burnish.data.errors import RowError
    from burnish.rollout.live_chat import LiveChat
    from burnish.rollout.tools import Toolbox

    toolbox = Toolbox.load(config.interaction) if config.interaction else Toolbox({}, [])
    with closing(LiveChat(load_sampler(config), toolbox, config.rollout, config.seed, _show)) as conversation:
        for line in _lines():
            try:
                conversation.say(line)
            except RowError as error:
                logger.info(f"That message is left out: {error}.")


def _show(reply: str) -> None:
    print(printable(reply), flush=True)


def _lines() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        logger.info("Type a message. Ctrl-D ends the chat.")
    while True:
        if interactive:
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.strip()
