"""Puts a run's figures into the manual and the README, and draws the broadcast's plot."""

import json
import re
from pathlib import Path

import matplotlib.pyplot as plt
from measure import RESULTS

ROOT = Path(__file__).parents[2]


def replace(file: Path, marker: str, text: str) -> None:
    between = re.compile(rf"(?<=<!-- {marker} -->).*?(?=<!-- end -->)", re.DOTALL)
    file.write_text(between.sub(lambda _: text, file.read_text()))


def table(rows: list[dict]) -> str:
    lines = (f"| {r['what']} | {r['result']} | {r['detail']} | {r['target']} |\n" for r in rows)
    return "\n| What | Result | From | Target |\n|---|---|---|---|\n" + "".join(lines)


def plot(bars: list[dict]) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ezpz"})
    cases = list(dict.fromkeys(bar["case"] for bar in bars))
    figure, panels = plt.subplots(len(cases), figsize=(7, 4), sharex=True, layout="constrained")
    for case, panel in zip(cases, panels, strict=True):
        own = [bar for bar in bars if bar["case"] == case]
        colours = ["#1f6fb2" if bar["tool"].startswith("ezpz") else "#9a9a9a" for bar in own]
        drawn = panel.barh([b["tool"] for b in own], [b["ratio"] for b in own], color=colours)
        for patch, bar in zip(drawn, own, strict=True):
            patch.set_fill(not bar["outcome"])
            patch.set_edgecolor(patch.get_edgecolor() if not bar["outcome"] else "#9a9a9a")
        panel.bar_label(drawn, [f"{b['ratio']:.2f}x{b['outcome']}" for b in own], padding=3)
        panel.axvline(1, color="black", linewidth=0.6, linestyle=":")
        panel.set_title(case, loc="left", fontsize=10)
        panel.spines[["top", "right"]].set_visible(False)
        panel.invert_yaxis()
    panel.set(xlabel="Time, as a multiple of one copy over one link", xlim=(0, 9))
    figure.savefig(ROOT / "docs/reference/yeet.svg", metadata={"Date": None, "Creator": None})


rows = [json.loads(line) for line in RESULTS.read_text().splitlines()]
for benchmark in {row["benchmark"] for row in rows}:
    own = [row for row in rows if row["benchmark"] == benchmark]
    replace(ROOT / "docs/reference/performance.md", benchmark, table(own))
for row in (row for row in rows if "headline" in row):
    replace(ROOT / "README.md", row["headline"], row["result"])
if bars := [row["bar"] for row in rows if "bar" in row]:
    plot(bars)
