"""Links to parts of a run folder, where another tool would have written them."""

import os
from pathlib import Path

from burnish.config.sections import Link
from burnish.observe.terminal import logger


def make_links(run: Path, links: list[Link]) -> None:
    for link in sorted(links, key=lambda link: -len(link.at)):  # one may lie inside another's place
        _link(run / link.name, Path(link.at))


def _link(target: Path, place: Path) -> None:
    """Inside `place` if that is a folder already. Only a link to the same part of a run is ever replaced."""

    def is_ours(path: Path) -> bool:
        aim = path.readlink() if path.is_symlink() else None
        return aim is not None and aim.name == target.name and aim.with_name("config.yaml").is_file()

    place = place / target.name if place.is_dir() and not is_ours(place) else place
    if place.resolve() == target.resolve():
        return
    if is_ours(place):
        place.unlink()
    if os.path.lexists(place):
        logger.warning(f"{place} exists, so it is not made a link to {target}.")
    else:
        place.parent.mkdir(parents=True, exist_ok=True)
        place.symlink_to(target)
