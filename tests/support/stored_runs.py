"""The runs that earlier releases stored in tests/formats."""

import json
import shutil
from pathlib import Path

FORMATS = Path(__file__).parents[1] / "formats"


def unpack(version, kind):
    shutil.copytree(FORMATS / str(version), ".", dirs_exist_ok=True)
    return json.loads(Path(f"{kind}.json").read_text())
