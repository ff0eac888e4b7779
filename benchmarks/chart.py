"""Draws docs/speed.png from the table in docs/measurements.md."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
LABELS = {
    "long-answer": "GRPO, long answers",
    "long-prompt": "GRPO, long prompts",
    "hybrid": "GRPO, hybrid model",
    "agent": "GRPO, agent",
    "distill": "Distillation",
    "sft": "SFT",
    "kto": "KTO",
    "reward": "Reward model",
    "dpo": "DPO",
}

if __name__ == "__main__":
    rows = re.findall(r"^\| ([\w-]+) \|.* ([\d.]+)x \| ([\d.]+)x \|$", (DOCS / "measurements.md").read_text(), re.M)
    names, speeds, memories = zip(*((LABELS[n], float(s), float(m)) for n, s, m in rows if n in LABELS), strict=True)
    figure = Figure(figsize=(8, 3.4), dpi=110, layout="constrained")
    panels = figure.subplots(1, 2, sharey=True, width_ratios=(5, 3))
    titles = ("Speed, as a multiple of TRL's", "Peak memory, as a share of TRL's")
    for panel, values, title, digits in zip(panels, (speeds, memories), titles, (1, 2), strict=True):
        bars = panel.barh(names, values, color="#b8692e")
        panel.bar_label(
            bars,
            [f"{value:.{digits}f}x" for value in values],
            **({"padding": 3} if values is speeds else {"label_type": "center", "color": "white"}),
        )
        panel.axvline(1, color="#444444", linewidth=1, linestyle="--", zorder=4)
        panel.set(xticks=[1], xlim=(0, 1.18 * max(1, *values)))
        panel.set_title(title, fontsize=10, loc="left")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(DOCS / "speed.png", metadata={"Software": None})
