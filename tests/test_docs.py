"""The manual's links, keys and commands exist, and its programs run."""

import argparse
import re
import runpy
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml

import fleetx
from fleetx.cli import COMMANDS, main
from fleetx.config.document import shipped_configs
from fleetx.config.fields import flattened, section_type
from tests.chats import prepare_chats, user
from tests.helpers import ROOT, SMALL, code_in, column, commands_in
from tests.serving import serving

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("projects/*/README.md")]
SECTIONS = [field.alias for field in fleetx.Config.model_fields.values()]
OTHER_PROGRAMS_OPTIONS = {"--log_dir", "--model_args"}  # of the launcher and the harness


def each_of(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub("```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def is_key(dotted):
    section = fleetx.Config
    for name in dotted.split("."):
        if section is None:  # below a key, only a list or a free mapping has names
            return name.isdigit() or ".options." in dotted
        if name.isdigit():  # an item of a list of sections
            continue
        fields = {field.alias or key: field for key, field in section.model_fields.items()}
        if name not in fields:
            return False
        section = section_type(fields[name].annotation)
    return True


def parser_of(command):
    parser = argparse.ArgumentParser(f"fleetx {command}", allow_abbrev=False)
    COMMANDS[command].add_arguments(parser)
    return parser


def test_the_configuration_reference_is_the_schemas():
    tool = runpy.run_path(ROOT / "tools/write_config_reference.py")
    assert tool["PAGE"].read_text() == tool["page"](), "run `make docs`"


@each_of([*PAGES, ROOT / "CHANGELOG.md"])
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


def test_the_manual_has_every_public_name_and_command():
    words = set(re.findall(r"\w+", " ".join(page.read_text() for page in PAGES)))
    assert {*fleetx.__all__, *fleetx.nn.__all__, *COMMANDS} - words == set()


@each_of([page for page in PAGES if page.name != "paddlefleetx.md"])
def test_the_keys_exist(page):
    section = f"(?:{'|'.join(SECTIONS)})"
    keys = re.findall(rf"\b{section}(?:\.\w+)+", page.read_text())
    trees = [yaml.safe_load(block) for block in code_in(page, "yaml")]
    for key, mapping in re.findall(rf'"({section}[.\w]*)=({{.*?}})"', page.read_text()):
        trees.append({key: yaml.safe_load(mapping)})
    keys += [key for tree in trees for key in flattened(tree) if re.match(section, key)]
    assert [key for key in keys if not is_key(key)] == []


@each_of(PAGES)
def test_the_commands_and_their_options_exist(page):
    blocks = "\n".join(code_in(page, "sh")).replace("\\\n", "")
    for line in re.findall(r"^(?:launch .* |\w+=.* )?fleetx (.+)", blocks, re.MULTILINE):
        command, *words = shlex.split(line, comments=True)
        parser_of(command).parse_args(words)
    for name in re.findall(r"(?<!\w)-c ([a-z][\w./]+)", page.read_text()):
        is_the_readers = name.endswith(".yaml") and "/" not in name
        assert is_the_readers or name in shipped_configs() or (ROOT / name).exists(), name
    assert set(re.findall(r"`fleetx ([a-z]+)", prose(page))) <= {*COMMANDS, "bake"}  # a model's
    helps = " ".join(parser_of(command).format_help() for command in COMMANDS)
    known = {*re.findall(r"--[\w-]+", helps), *OTHER_PROGRAMS_OPTIONS}
    assert set(re.findall(r"`(--[\w-]+)", prose(page))) - known == set()


def test_the_readmes_commands_run_on_a_tiny_model(capsys):
    prepare_chats(max_position_embeddings=1024, hidden_size=32, intermediate_size=64)
    Path("HuggingFaceTB").mkdir()
    Path("hf").rename("HuggingFaceTB/SmolLM2-135M-Instruct")  # a folder goes before the hub
    Path("projects").symlink_to(ROOT / "projects")
    train, evaluate, serve = commands_in("README.md", "fleetx")
    assert main(train[1:]) == 0
    capsys.readouterr()
    assert main(evaluate[1:]) == 0 and "ppl" in capsys.readouterr().out
    question = {"messages": [user("What is fleetx?")], "temperature": 0}
    with serving(*serve[2:]) as client:
        reply = client.chat.completions.create(model="any", max_tokens=4, **question)
    expected = fleetx.load_model(serve[2]).chat(max_dec_len=4, **question)
    assert reply.choices[0].message.content == expected.text


def test_make_demo_trains_and_samples(capsys):
    demo = subprocess.check_output(["make", "-n", "demo"], cwd=ROOT, text=True).replace("\\\n", "")
    found = re.findall(r"(?:tools/|bin/fleetx )(\w+)(?:\.py)? (.*)", demo)
    train, generate = ([command, *shlex.split(words)] for command, words in found)
    Path("configs").symlink_to(ROOT / "configs")
    assert main([*train, "-o", "Engine={max_steps: 2, eval_iters: 1, test_iters: 1}"]) == 0
    assert main(generate) == 0 and "The value of " in capsys.readouterr().out


def test_the_manuals_rows_train_a_tiny_model():
    prepare_chats(max_position_embeddings=512)
    Path("HuggingFaceTB").mkdir()
    Path("hf").rename("HuggingFaceTB/SmolLM2-135M-Instruct")
    Path("script.py").write_text(code_in("docs/python.md", "python")[0])
    assert runpy.run_path("script.py")["outcome"].step == 12


def test_the_manuals_callback_stops_its_run():
    Path("script.py").write_text(code_in("docs/python.md", "python")[1])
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
