"""The manual against the product. tests/e2e/test_walkthroughs.py runs its commands."""

import ast
import os
import re
from pathlib import Path

import pytest
import typer
from manual import PAGES, blocks, is_shown_in
from ranks import on_ranks
from support import ROOT, ezpz, refusal, run

from ezpz.cli import make_full_app

SOURCES = list((ROOT / "ezpz").rglob("*.py"))


def commands(command=None, words=()):
    command = command or typer.main.get_command(make_full_app())
    yield words, command
    for word, child in getattr(command, "commands", {}).items():
        if not child.hidden:
            yield from commands(child, (*words, word))


def test_every_help_has_an_example_of_its_own_command():
    for words, command in commands():
        assert (command.epilog or "").startswith("Example: "), words
        assert " ".join(["ezpz", *words]) in command.epilog
    assert "Example: ezpz image rm" in ezpz("image", "rm", "-h").stdout


@pytest.mark.parametrize("words", [[], ["image"], ["site"]])
def test_a_list_of_commands_has_whole_summaries(words):
    summaries = ezpz(*words, "--help").stdout.partition("Commands:")[2]
    assert summaries and "..." not in summaries


def test_a_command_without_its_group_is_recognised():
    assert "did you mean `ezpz image build`?" in refusal("build", "cpu", status=2)
    assert "`ezpz image list` or `ezpz site list`" in refusal("list", status=2)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    for page in (*PAGES.values(), ROOT / "CONTRIBUTING.md"):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {path}#{anchor}"
    listed = re.findall(r"\(docs/\w+/(\w+)\.md\)", PAGES["README"].read_text())
    assert {*listed, "README"} == {*PAGES} and len(PAGES) == len([*ROOT.glob("docs/**/*.md")]) + 1


def test_every_message_under_troubleshooting_exists():
    nodes = (node for file in SOURCES for node in ast.walk(ast.parse(file.read_text())))
    texts = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    page = PAGES["troubleshooting"].read_text().partition("## With no message")[0]
    messages = re.findall(r"^\| `(.*?)` \|", page, re.MULTILINE)
    assert len(messages) > 20 and [text for text in messages if text not in texts] == []


def test_every_variable_is_under_configuration():
    used = {name for file in SOURCES for name in re.findall(r'"(EZPZ_\w+)"', file.read_text())}
    internal = {"EZPZ_CONTROL", "EZPZ_DEBUGGER", "EZPZ_FABRIC", "EZPZ_NESTED_WORLD"}
    internal |= {"EZPZ_GPU_VENDOR", "EZPZ_NODE_RUN", "EZPZ_NOTES", "EZPZ_TASK", "EZPZ_LOCAL_TASK"}
    internal |= {"EZPZ_RUN_FOLDER", "EZPZ_RUN_SNAPSHOT", "EZPZ_RUN_TIMELINE"}
    internal |= {"EZPZ_FIRST_LAUNCH_ID"}
    listed = re.findall(r"EZPZ_\w+", PAGES["configuration"].read_text())
    assert {name for name in used - internal if not name.startswith("EZPZ_LOG_")} - {
        *listed
    } == set()


@pytest.mark.parametrize("site", ["Aurora", "Sunspot", "Polaris", "Frontier", "Perlmutter"])
def test_a_systems_job_script_has_the_directives_that_submit_writes(site):
    section = PAGES["systems"].read_text().partition(f"\n## {site}\n")[2]
    script = re.search(r"```bash\n(.*?)```", section, re.DOTALL)[1]
    run("bash", "-n", input=script)
    flags = ["-N", 2, "-t", "00:30:00", "-A", "PROJECT", "--site", site.lower(), "--dry-run"]
    written = ezpz("submit", *flags, "--image", "ezpz", "--", "python3", "train.py").stdout
    directives = re.compile(
        r"^#(?:PBS|SBATCH) (?!-[NjokSW]|--job-name|--open-mode).*", re.MULTILINE
    )
    assert directives.findall(script) == directives.findall(written) != []
    assert script.endswith(re.sub(r" --(site|part-of) \S+", "", written.rpartition(" -m ")[2]))


@pytest.mark.parametrize(("page", "text"), [("sites", "/scratch/$USER"), ("fabric", "1.6/lib")])
def test_the_site_file_is_valid(page, text):
    (block,) = blocks(page)
    file = Path(block.file.replace("~/.config", os.environ["XDG_CONFIG_HOME"]))
    file.parent.mkdir(parents=True)
    file.write_text(block.text)
    assert text in ezpz("site", "show", file.stem).stdout


# What the fragments on the reference pages take for granted.
CONTEXT = """
import ezpz, torch
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
logger, steps, total, loss, lr, seconds_per_step = ezpz.get_logger("page"), 2, 100, 1.0, 0.1, 0.5
model, plan = torch.nn.Sequential(torch.nn.Linear(4, 4)), {"0": ColwiseParallel()}
optimizer = torch.optim.SGD(model.parameters(), lr)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
batch, length, batches = 2, 4, [torch.ones(2, 4)] * 7
loader = torch.utils.data.DataLoader(torch.ones(14, 4), 2)
train_on = train_one_step = lambda *_: model(batches[0]).sum().backward()
"""
LEAVES = {
    "checkpoints": "checkpoints/step-100",
    "steps": "checkpoints/step-100",
    "logging": "traces/*.json",
    "metrics": "run/report.md",
}


def run_fragments(page):
    names = {}
    exec(CONTEXT, names)
    for block in blocks(page):
        if "setup_torch" not in block.text:
            names["ezpz"].setup_torch()
        exec(block.text, names)
        names["batch"] = names["batches"][0]
    names["ezpz"].cleanup()


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(b.language == "python" and not b.file for b in blocks(page))],
)
def test_the_fragments_run(page):
    on_ranks(2, run_fragments, page)
    assert page not in LEAVES or list(Path().glob(LEAVES[page]))


def test_shown_output_may_differ_only_in_numbers_hosts_and_paths():
    line = 'rank 2 on HOST read "/a/b", and exited'
    assert is_shown_in('[I] rank 17 on n1 read "/a folder/c", and exited', line)
    assert not is_shown_in('rank 2 on n1 read "/a/b", and hung', line)
