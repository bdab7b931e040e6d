"""Model cards, GGUF's general keys, and that nothing private is in any export."""

import getpass
import io
import json
import re
import shutil
import socket
from pathlib import Path

import gguf
import pytest
import sentencepiece
import torch
import transformers
from huggingface_hub import ModelCard
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import fleetx
from fleetx import InputError
from fleetx.checkpoint.publishing import card
from fleetx.checkpoint.publishing.licences import read_licence
from fleetx.data.tokenizers.library import ByteTokenizer
from fleetx.data.tokenizers.loading import load_tokenizer
from tests.checkpoint.test_merge import variant
from tests.checkpoint.test_towers import qwen
from tests.helpers import ROOT, TEXT, column, contents, our_logits, records, train
from tests.mock_hub import serving_hub

TEMPLATE = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
SHORT = "Engine={max_steps: 2, eval_freq: 1}", "Data.Train.dataset.split=[8, 1, 1]"
MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def base(folder="base", about="license: apache-2.0", seed=0, **generation):
    variant(folder, seed, max_position_embeddings=256)
    for name, content in ByteTokenizer().with_template(TEMPLATE).files().items():
        Path(folder, name).write_bytes(content)
    edit(f"{folder}/generation_config.json", **generation)
    if about:
        Path(folder, "README.md").write_text(f"---\n{about}\n---\n# A model\n")


def edit(path, **keys):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | keys))


def card_in(folder):
    return ModelCard.load(Path(folder, "README.md"))


def general(path):
    fields = gguf.GGUFReader(path).fields.items()
    return {key[8:]: x.contents() for key, x in fields if key.startswith("general.")}


def run_snippet(folder):
    """Returns its variables."""
    (code,) = re.findall("```python\n(.*?)```", card_in(folder).text, re.DOTALL)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        exec(code, variables := {})
    return variables


def assert_is_the_run(model, run):
    theirs = model(torch.tensor([[*b"green"]])).logits[0].detach()
    torch.testing.assert_close(theirs, torch.tensor(our_logits(run, b"green")), atol=1e-4, rtol=0)


@pytest.fixture
def hub():
    with serving_hub() as server:
        base("published", "license: other\nlicense_name: open-1\nlicense_link: LICENSE")
        server.commit = server.publish("published")
        yield server


def test_a_card_follows_runs_and_exports_back_to_the_hub_even_if_they_are_gone(hub):
    train("Model.pretrained=org/open", *SHORT, out="first")
    fleetx.convert("first", "between.gguf", "gguf")
    fleetx.convert("between.gguf", "between", "hf")
    keys = "Model={pretrained: between, lora: {rank: 3}}", "Engine.save_load.save_steps=1"
    train(*keys, *SHORT)
    first_loss = column("loss", "first", "eval")[-1]
    shutil.rmtree("first")
    base("published", "license: mit")
    hub.publish("published")  # the licence is that of the commit which the run began with
    fleetx.convert("out/checkpoints/step_00000001", "helper", "hf")

    data, text = (found := card_in("helper")).data, found.text
    assert (data.base_model, data.license, data.license_name) == (["org/open"], "other", "open-1")
    assert data.license_link == f"https://huggingface.co/org/open/blob/{hub.commit}/LICENSE"
    assert (data.library_name, data.pipeline_tag) == ("transformers", "text-generation")
    assert text.startswith("\n# helper\n") and "from org/open by pretraining." in text
    last, first = text.split("### ")[1:]
    before, own, later = column("loss", split="eval")
    assert f"| `loss` | {before:.5g} | {own:.5g} | {column('loss')[0]:.5g} |" in last
    assert last.startswith("Pretraining, to step 1\n") and f"{later:.5g}" not in text
    assert "| `Model.lora.rank` | 3 |" in last and "Model.lora" not in first
    assert f"{first_loss:.5g}" in first and "| Test |" in first
    assert_is_the_run(run_snippet("helper")["model"], "out/checkpoints/step_00000001")


def test_an_adapter_names_its_base_on_the_hub_and_its_snippet_loads_it(hub):
    keys = "Model={pretrained: org/open, lora: {rank: 2, train_embeddings: true}}"
    train(keys, "Engine.max_steps=1")
    train(keys, "Engine.max_steps=2")  # a resume keeps the lineage
    fleetx.convert("out", "adapter", "peft")
    fleetx.convert("out", "base.gguf", "gguf", base=True)
    config = json.loads(Path("adapter/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("org/open", hub.commit)
    data = card_in("adapter").data
    assert (data.base_model, data.library_name, data.license) == ("org/open", "peft", "other")
    assert card_in("adapter").text.startswith("\n# open-pretrain\n")
    assert_is_the_run(run_snippet("adapter")["model"], "out")
    assert general("base.gguf")["description"].endswith("converted from org/open by fleetx.")

    cached = next(Path("hub").glob("models--org--open/snapshots/*"))
    fleetx.convert(cached, "copy", "hf")
    assert card_in("copy").data.base_model == ["org/open"]


def test_a_students_card_has_its_teacher_and_no_licence_that_those_terms_may_forbid(hub):
    keys = "Model={pretrained: base, objective: distill, teacher: {pretrained: org/open}}"
    base(seed=1)
    train(keys, "Data.Train.dataset={name: GPTDataset, max_seq_len: 16}", "Engine.max_steps=1")
    fleetx.convert("out", "student", "hf")
    found = card_in("student")
    assert (found.data.license, found.data.base_model) == (None, None)
    assert "| Base | A local model | apache-2.0 |" in found.text
    assert re.search(r"\| Teacher.* \| \[org/open\]\(.*\) \| \[open-1\]", found.text)
    assert "| `Model.distill.divergence` | forward |" in found.text


def test_an_adapter_from_the_hub_does_not_lend_its_licence_to_its_base(hub):
    base(about="license: gemma")
    train("Model={pretrained: base, lora: {rank: 2}}", "Engine.max_steps=1")
    fleetx.convert("out", "adapter", "peft")
    edit("adapter/adapter_config.json", base_model_name_or_path="base")
    Path("adapter/README.md").write_text("---\nlicense: mit\n---\n")
    hub.publish("adapter")
    fleetx.convert("org/open", "whole", "hf")
    found = card_in("whole")
    assert found.data.license is None and "| mit |" in found.text and "| gemma |" in found.text


def test_a_card_that_cannot_be_fetched_stops_no_export(hub, logged):
    hub.failing = {"README.md"}
    fleetx.convert("org/open", "copy", "hf")
    assert "will not state the licence of org/open" in logged.text
    assert card_in("copy").data.license is None and "| Not known |" in card_in("copy").text


def test_a_merge_states_a_licence_only_if_all_its_models_have_it():
    for seed, (name, about) in enumerate({"a": "mit", "b": "mit", "c": "gemma", "d": ""}.items()):
        base(name, about and f"license: {about}", seed)
    for names, licence in {"ab": "mit", "ac": None, "ad": None}.items():
        fleetx.merge([*names], names, [3, 1])
        assert card_in(names).data.license == licence
    assert all(x in card_in("ac").text for x in ("| mit |", "| gemma |", "| 0.75, 0.25 |"))
    readme = Path("ab/README.md")
    readme.write_text(readme.read_text().replace("license: mit", "license: cc-by-nc-4.0"))
    fleetx.convert("ab", "edited", "hf")
    assert card_in("edited").data.license is None and "cc-by-nc-4.0" in card_in("edited").text


def test_no_export_has_a_path_a_name_or_training_text():
    base(
        folder := "SECRET_models/SECRET_base", "license: mit\nlicense_link: https://u:SECRET@x.y/z"
    )
    edit(f"{folder}/config.json", _name_or_path="/SECRET")
    edit(f"{folder}/generation_config.json", _name_or_path="/SECRET")
    edit(f"{folder}/tokenizer_config.json", vocab_file="/SECRET", token="hf_SECRET")
    turns = [("system", "SECRET"), ("user", "SECRET {}"), ("assistant", "SECRET")]
    rows = [[{"role": x, "content": text.format(n)} for x, text in turns] for n in range(12)]
    Path("SECRET.jsonl").write_text("\n".join(json.dumps({"messages": x}) for x in rows))
    shutil.copy("SECRET.jsonl", "SECRET_too.jsonl")
    blend = "[{path: SECRET.jsonl, weight: 1, name: SECRET}, {path: SECRET_too.jsonl, weight: 2}]"
    train(
        f"Model={{pretrained: {Path(folder).absolute()}, objective: sft, lora: {{rank: 2}}}}",
        f"Data.Train.dataset={{input_dir: {blend}, hold_out: 0.2}}",
        "Engine={max_steps: 2, sample_prompts: [SECRET], wandb: {project: SECRET}}",
        "Generation={stop: [SECRET], max_dec_len: 2, top_k: 5}",
        out="SECRET_run",
    )
    for to in ("hf", "peft", "paddlenlp", "gguf", "gguf-lora"):
        fleetx.convert("SECRET_run", f"public/{to}", to)
    fleetx.merge(["SECRET_run", folder], "public/mean")
    fleetx.prune("SECRET_run", "public/small", "SECRET.jsonl", ffn_hidden_size=32, samples=4)
    fleetx.export("SECRET_run", "public/static")

    places = (str(x) for x in (Path.cwd(), Path.home(), ROOT, Path(torch.__file__).parents[1]))
    names = (rf"\b{re.escape(name)}\b" for name in (getpass.getuser(), socket.gethostname()))
    private = re.compile("|".join(["SECRET", *map(re.escape, places)]).encode())
    for path, content in contents("public").items():
        assert not private.search(content), path
    assert not re.search(
        "|".join(names), "".join(map(Path.read_text, Path().glob("public/*/*.md")))
    )
    for name in ("hf", "peft", "paddlenlp", "mean", "small", "static"):
        assert card_in(f"public/{name}").data.license == "mit"
        assert "### Supervised finetuning, to step 2" in card_in(f"public/{name}").text

    shutil.copytree(folder, "public/base")
    assert_is_the_run(run_snippet("public/peft")["model"], "SECRET_run")
    assert "fleetx" in run_snippet("public/static")


def test_only_this_machine_finds_the_local_base_of_an_exported_adapter(monkeypatch):
    base()
    train("Model={pretrained: base, lora: {rank: 2}}", "Engine.max_steps=1")
    fleetx.convert("out", "adapter", "peft")
    Path("adapter/lineage.json").write_text("{")
    fleetx.convert("adapter", "whole", "hf")
    assert card_in("whole").data.license == "apache-2.0"
    assert_is_the_run(transformers.AutoModelForCausalLM.from_pretrained("whole"), "out")
    base(seed=1)
    with pytest.raises(InputError, match="base, which has changed since; set base_model_name_or"):
        fleetx.convert("adapter", "other", "hf")
    monkeypatch.setenv("FLEETX_CACHE", "elsewhere")
    with pytest.raises(InputError, match="does not name its base; set base_model_name_or_path"):
        fleetx.convert("adapter", "other", "hf")


def test_a_classifiers_card_and_an_edited_one(logged):
    rows = [{"text": f"{n} bottles", "label": ["log_file", "token"][n % 2]} for n in range(16)]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = "Data.Train.dataset={input_dir: rows.jsonl, hold_out: 0.25}"
    train("Model.objective=classify", data, "Engine.max_steps=2")
    fleetx.convert("out", "sorter", "hf")
    assert run_snippet("sorter")["model"].config.label2id == {"log_file": 0, "token": 1}
    found = card_in("sorter")
    assert (found.data.pipeline_tag, found.data.base_model) == ("text-classification", None)
    assert "from random weights" in found.text and "licence" not in found.text
    assert f"| `accuracy` | {records(split='eval')[-1]['accuracy']:.5g} |" in found.text

    earlier = Path("sorter/README.md").read_bytes()
    fleetx.export("out", "sorter/static")
    Path("sorter/static/README.md").write_bytes(earlier)
    fleetx.export("out", "sorter/static")
    assert card_in("sorter/static").data.library_name == "fleetx"
    Path("sorter/static/README.md").write_bytes(own := earlier.replace(b"# sorter", b"# Mine"))
    fleetx.export("out", "sorter/static")
    assert Path("sorter/static/README.md").read_bytes() == own
    assert "the new card is sorter/static/README.1.md" in logged.text


def test_a_multimodal_export_loses_the_paths_in_its_originals_settings():
    qwen()
    vision = json.loads(Path("hf/config.json").read_text())["vision_config"]
    edit("hf/config.json", _name_or_path="/SECRET", vision_config=vision | {"cache_dir": "/SECRET"})
    edit("hf/preprocessor_config.json", name_or_path="/SECRET")
    fleetx.convert("hf", "whole", "hf")
    assert not any(b"SECRET" in content for content in contents("whole").values())
    assert run_snippet("whole")["model"].config.vision_config.depth == vision["depth"]


def test_a_sentencepiece_model_loses_its_trainers_paths():
    Path("SECRET.txt").write_text(TEXT)
    options = {"vocab_size": 40, "minloglevel": 2, "self_test_sample_size": 2}
    sentencepiece.SentencePieceTrainer.train(
        input="SECRET.txt", model_writer=(stored := io.BytesIO()), **options
    )
    Path("words.model").write_bytes(stored.getvalue())
    train("Model.tokenizer=words.model", "Engine.max_steps=1")
    fleetx.export("out", "static")
    assert not any(re.search(b"SECRET|on the wall", x) for x in contents("static").values())
    ours, theirs = (load_tokenizer(x).encode([TEXT + "?"])[0] for x in ("static", "words.model"))
    assert ours.tolist() == theirs.tolist()


def test_a_gguf_file_has_its_name_its_base_and_the_bases_sampling(hub):
    edit("published/generation_config.json", do_sample=True, temperature=0.5, top_k=20)
    hub.publish("published")
    fleetx.convert("org/open", "Helper-Q8_0.gguf", "gguf")
    fleetx.convert("Helper-Q8_0.gguf", "model.gguf", "gguf")
    fleetx.convert("model.gguf", "back", "hf")
    expected = {"basename": "open", "size_label": "22K", "license": "other"}
    expected |= {"license.name": "open-1", "base_model.count": 1, "base_model.0.name": "open"}
    expected |= {"base_model.0.repo_url": "https://huggingface.co/org/open"}
    expected |= {"sampling.temp": 0.5, "sampling.top_k": 20, "sampling.min_p": 0}
    assert general("Helper-Q8_0.gguf").items() >= (expected | {"name": "Helper"}).items()
    assert general("model.gguf").items() >= (expected | {"name": "open"}).items()
    stored = transformers.GenerationConfig.from_pretrained("back")
    assert (stored.do_sample, stored.temperature, stored.eos_token_id) == (True, 0.5, 256)


@pytest.mark.parametrize(
    ("keys", "expected", "temperature"),
    [
        ("top_p: 0.75", {"do_sample": True, "temperature": 1, "top_k": 0, "top_p": 0.75}, 1),
        ("temperature: 0, repetition_penalty: 2", {"do_sample": False, "repetition_penalty": 2}, 0),
        ("max_dec_len: 5", {"do_sample": True, "temperature": 0.5, "top_k": 20}, 0.5),
    ],
)
def test_a_runs_sampling_replaces_the_bases(keys, expected, temperature):
    base(do_sample=True, temperature=0.5, top_k=20)
    train("Model.pretrained=base", "Engine.max_steps=1", f"Generation={{{keys}}}")
    fleetx.convert("out", "weights", "fleetx")
    fleetx.convert("weights", "hf", "hf")
    fleetx.convert("hf", "model.gguf", "gguf")
    stored = transformers.AutoModelForCausalLM.from_pretrained("hf").generation_config
    stored.validate(strict=True)
    assert {key: getattr(stored, key) for key in expected} == expected
    assert general("model.gguf")["sampling.temp"] == temperature


@given(
    st.lists(st.sampled_from([*"\\`*_[]()<>#|~&!:;-=+.1a \n", "amp", "http://x.y"])).map("".join)
)
def test_text_stays_text_in_markdown(text):
    shown = "x " + " ".join(text.split())
    for source in ("# {}", "{}", "| {} |\n|---|"):
        (line,) = (x for x in MARKDOWN.parse(source.format(card._text("x " + text))) if x.children)
        assert [(x.type, x.content) for x in line.children] == [("text", shown.strip())]


@pytest.mark.parametrize(
    ("content", "ids"),
    [
        ("\ufeff--- \r\nlicense: MIT\r\n---\r\n".encode(), ["mit"]),
        ("---\nlicense: [mit, gemma]\n---\n".encode("utf-16"), ["mit", "gemma"]),
        (b'---\nlicense: "a\\n---\\nb"\nmodel-index: 3\n---\n', ["a --- b"]),
        (b"# Under the MIT license", None),
        (b"---\nlicense: {a: b}\n---\n", None),
        (b"---\nlicense: [\n---\n", None),
        (b"---\n1: 2\n---\n", None),
    ],
)
def test_a_licence_is_read_from_the_cards_metadata_alone(content, ids):
    Path("README.md").write_bytes(content)
    found = read_licence(Path("README.md"))
    assert (found and found.ids) == ids
