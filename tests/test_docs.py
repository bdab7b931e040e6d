import re
import runpy
import shlex
import subprocess
from pathlib import Path

import pytest

import fleetx
from fleetx.cli import main
from tests.helpers import ROOT, SMALL, TEXT, code_in, column

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("projects/*/README.md")]


def test_the_configuration_reference_is_the_schemas():
    tool = runpy.run_path(ROOT / "tools/write_config_reference.py")
    assert tool["PAGE"].read_text() == tool["page"](), "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    targets = re.findall(r"]\((?!http|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


def test_the_readmes_commands_run_at_a_tiny_size(capsys):
    """`make demo` stands for its commands. `make test` is this run; test_verify has `verify`."""
    demo = subprocess.run(["make", "-n", "demo"], cwd=ROOT, capture_output=True, text=True).stdout
    lines = [demo.replace("\\\n", ""), *code_in("README.md", "sh")]
    commands = [shlex.split(line, comments=True) for text in lines for line in text.splitlines()]
    tiny = "Model={hidden_size: 16, num_layers: 1, num_attention_heads: 2, tokenizer: bytes}"
    short = ["Engine={max_steps: 2, eval_iters: 1, test_iters: 1}"]
    Path("configs").symlink_to(ROOT / "configs")
    Path("book.txt").write_text(TEXT)
    ran = []
    for words in commands:
        if tool := len(words) > 1 and re.fullmatch(r"tools/(\w+)\.py", words[1]):
            options = ["-o", *short] if tool[1] == "train" else []
            options += [tiny] if options and "smollm2" not in words[3] else []
            assert tool[1] == "verify" or main([tool[1], *words[2:], *options]) == 0, words
            ran.append(tool[1])
    assert ran == ["train", "generate"] * 2 + ["train", "convert", "train", "plan", "verify"]
    assert "Once upon" in capsys.readouterr().out


def test_the_manuals_callback_stops_its_run():
    Path("script.py").write_text(code_in("docs/experiments.md", "python")[0])
    outcome = runpy.run_path("script.py")["outcome"]
    assert (outcome.stop_reason, outcome.losses["eval"] < 3) == ("callback", True)


def test_the_manuals_module_learns_its_line():
    Path("line.py").write_text(code_in("docs/modules.md", "python")[0])
    Path("line.yaml").write_text("Model: {module: line.Line}\nOptimizer: {lr: {max_lr: 0.1}}")
    fleetx.train(fleetx.load_config("line.yaml", ["Engine.max_steps=200"]))
    assert column("error", "output")[-1] < 0.02


def test_the_manuals_reader_gives_each_split_its_rows():
    Path("reader.py").write_text("import fleetx\n" + code_in("docs/modules.md", "python")[1])
    Path("a.csv").write_text("x,label\n1,a\n2,b\n3,c\n4,d\n")
    config = fleetx.load_config(SMALL, ["Data.Train.dataset={input_dir: a.csv, split: [3, 1, 0]}"])
    read = runpy.run_path("reader.py")["read"]
    found = [[x for x, _ in read(config, split)] for split in ("train", "eval", "test")]
    assert found == [["1", "2", "3"], ["4"], []]
