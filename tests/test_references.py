"""Real weights and real text, against figures from PyTorch."""

import math
from pathlib import Path

import pytest
import torch
import transformers

import fleetx
from fleetx.distributed.mesh import Layout
from fleetx.objectives.pretrain import Pretrain
from tests.helpers import ROOT, column, train, trained_config
from tests.parallel.jobs import Case, run_cases

# transformers' distilgpt2 under torch.optim.AdamW, on the start of tiny Shakespeare.
LOSSES = [
    4.7829484939575195, 4.686879634857178, 4.782046318054199, 5.031208515167236, 4.776034832000732,
    4.573943614959717, 4.52863883972168, 4.748519420623779, 4.818804740905762, 4.591943264007568,
]  # fmt: skip
GRADIENT_NORMS = [
    15.37533636983081, 11.552479841244226, 11.576014827748295, 10.622493742783876,
    12.392481716521518, 10.932151197243067, 10.379453083796383, 9.410739429199754,
    9.926071790953545, 9.78785096257354,
]  # fmt: skip
# transformers' distilgpt2 again, on the first lines of the two sets.
RESULTS = {
    "lambada": {"correct": 51, "examples": 200, "accuracy": 0.255, "ppl": 87.85769121377675},
    "perplexity": {
        "ppl": 30.21229134354255, "adjusted_ppl": 48.57247073656283, "words": 2499, "tokens": 2847,
    },
    "greedy": {
        "token_ids": [
            351, 262, 9793, 286, 262, 717, 13570, 1803, 287, 262, 1578, 1829, 287, 1248, 1065, 13,
            383, 717, 13570, 1803, 373, 262, 717, 13570,
        ],
    },
}  # fmt: skip
# transformers' SmolLM2-135M, likewise.
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
SMOLLM2_STEPS = [f"Model.pretrained={SMOLLM2}", "Engine.max_steps=6"]
SMOLLM2_LOSSES = [
    3.8068604469299316, 3.7869436740875244, 3.773932933807373, 4.246740341186523, 3.733156681060791,
    3.7455637454986572,
]  # fmt: skip
SMOLLM2_GRADIENT_NORMS = [
    9.187873454345928, 6.851823109703864, 9.20406091313376, 11.882321498915971, 8.664122166155657,
    10.619106193360594,
]  # fmt: skip
SMOLLM2_GREEDY = [
    351, 260, 10531, 282, 260, 39245, 1502, 281, 216, 33, 36, 37, 32, 411, 28322, 45382, 30, 378,
    39245, 1502, 436, 253, 10091, 3608,
]  # fmt: skip
GRANITE4 = "ibm-granite/granite-4.0-350m"
FINETUNE = ROOT / "projects/gpt/continue_distilgpt2.yaml"


def shakespeare(public_data):
    text = public_data / "tinyshakespeare/input.txt"
    return [f"Data.Train.dataset.input_dir={text}", "Engine.save_load.output_dir=out"]


def assert_matches_pytorch(out="out"):
    assert column("loss", out) == pytest.approx(LOSSES, abs=5e-4)
    assert column("grad_norm", out) == pytest.approx(GRADIENT_NORMS, rel=0.005)


@pytest.mark.parametrize(
    "both_paths", ["kernels", pytest.param("references", marks=pytest.mark.slow)], indirect=True
)
def test_distilgpt2_trains_as_in_pytorch(public_data, both_paths):
    fleetx.train(fleetx.load_config(FINETUNE, shakespeare(public_data)))
    assert_matches_pytorch()


def assert_smollm2_matches_pytorch():
    assert column("loss") == pytest.approx(SMOLLM2_LOSSES, abs=5e-4)
    assert column("grad_norm") == pytest.approx(SMOLLM2_GRADIENT_NORMS, rel=0.005)


@pytest.mark.slow
def test_smollm2_trains_as_in_pytorch(public_data):
    fleetx.train(fleetx.load_config(FINETUNE, [*shakespeare(public_data), *SMOLLM2_STEPS]))
    assert_smollm2_matches_pytorch()


@pytest.mark.slow
def test_granite4_writes_and_trains_as_in_transformers(public_data):
    prompt, greedy = "The history of the printing press begins", "decode_strategy: greedy_search"
    config = trained_config(GRANITE4, f"Generation={{{greedy}, max_dec_len: 32}}")
    (found,) = fleetx.generate(config, [prompt])
    overrides = [*shakespeare(public_data), f"Model.pretrained={GRANITE4}", "Engine.max_steps=5"]
    fleetx.train(config := fleetx.load_config(FINETUNE, overrides))

    peer = transformers.AutoModelForCausalLM.from_pretrained(GRANITE4, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(GRANITE4)(prompt, return_tensors="pt")
    written = peer.generate(**ids, max_new_tokens=32, do_sample=False)
    assert found.token_ids == written[0, ids.input_ids.shape[1] :].tolist()
    groups = [
        {"params": [x for x in peer.parameters() if (x.ndim > 1) == decays], "weight_decay": rate}
        for decays, rate in ((True, 0.1), (False, 0.0))
    ]
    betas = config.optimizer.beta1, config.optimizer.beta2
    optimizer = torch.optim.AdamW(groups, 1e-4, betas, config.optimizer.epsilon, fused=True)
    samples, losses = Pretrain(config, Layout()).build_data("train"), []
    for step in range(5):
        batch = samples.batch(range(4 * step, 4 * step + 4))
        tokens, labels = torch.tensor(batch.tokens), torch.tensor(batch.labels)
        (loss := peer(tokens, labels=labels, shift_labels=labels, use_cache=False).loss).backward()
        # In float64, since a float32 sum over so many values loses digits.
        norm = math.hypot(*(x.grad.double().norm().item() for x in peer.parameters()))
        torch.nn.utils.clip_grads_with_norm_(peer.parameters(), 1.0, torch.tensor(norm))
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert column("loss") == pytest.approx(losses, abs=1e-4)


def test_smollm2_writes_as_in_transformers():
    greedy = "Generation={decode_strategy: greedy_search, max_dec_len: 24}"
    (found,) = fleetx.generate(
        trained_config(SMOLLM2, greedy), ["The history of the printing press begins"]
    )
    assert found.token_ids == SMOLLM2_GREEDY


@pytest.mark.slow
def test_smollm2_scores_lambada_as_in_transformers(public_data):
    lines = (public_data / "lambada/lambada_test.jsonl").read_bytes().splitlines(True)
    Path("first.jsonl").write_bytes(b"".join(lines[:100]))
    found = fleetx.evaluate(
        trained_config(SMOLLM2, "Offline_Eval={eval_path: first.jsonl, cloze_eval: true}")
    )
    assert (found["examples"], found["correct"]) == (100, 38)
    assert found["ppl"] == pytest.approx(26.81786961867241, rel=1e-3)


def reference_cases(public_data, *overrides):
    for source, copy, count in (
        ("lambada/lambada_test.jsonl", "lambada.jsonl", 200),
        ("wikitext-103/wiki.valid.tokens", "wiki", 60),
    ):
        Path(copy).write_bytes(
            b"".join((public_data / source).read_bytes().splitlines(True)[:count])
        )
    settings = {
        "lambada": "Offline_Eval={eval_path: lambada.jsonl, cloze_eval: true, batch_size: 16}",
        "perplexity": "Offline_Eval={eval_path: wiki, max_seq_len: 512, overlapping_eval: 128}",
        "greedy": "Generation={decode_strategy: greedy_search, max_dec_len: 24}",
    }
    return [
        Case(
            name,
            ["Model.pretrained=distilbert/distilgpt2", setting, *overrides],
            "gpt_eval",
            command="generate" if name == "greedy" else "evaluate",
            prompts=["The history of the printing press begins", "A"],
        )
        for name, setting in settings.items()
    ]


def assert_reproduced(case):
    found = case.results()[0]
    for key, expected in RESULTS[case.out].items():
        assert found[key] == (pytest.approx(expected, 1e-3) if "ppl" in key else expected), key


@pytest.mark.parametrize("name", RESULTS)
def test_distilgpt2_scores_and_writes_as_in_transformers(public_data, name):
    (case,) = (case for case in reference_cases(public_data) if case.out == name)
    case.run()
    assert_reproduced(case)


def gptc_step(public_data):
    model = f"pretrained: {public_data}/gptc/model.bin, tokenizer: "
    return [
        f"Model={{{model}, hidden_dropout_prob: 0, attention_probs_dropout_prob: 0}}",
        f"Data.Train.dataset={{input_dir: {public_data}/gptc/tokens.bin, shuffle: false}}",
        "Engine.max_steps=1",
    ]


def assert_gptcs_loss(out="out"):
    assert column("loss", out) == [pytest.approx(5.8044657707214355, rel=1e-5)]


def test_a_gptc_checkpoint_has_gptcs_loss(public_data):
    train(*gptc_step(public_data))
    assert_gptcs_loss()


@pytest.mark.slow
def test_gpt2_on_all_of_lambada(public_data):
    path = f"Offline_Eval.eval_path={public_data}/lambada/lambada_test.jsonl"
    found = fleetx.evaluate(fleetx.load_config("gpt_eval_lambada", [path]))
    assert (found["examples"], found["correct"]) == (5153, pytest.approx(1678, abs=3))
    assert found["ppl"] == pytest.approx(39.72200596736693, rel=1e-3)


@pytest.mark.slow
def test_distilgpt2_learns_sst2(public_data):
    dataset = f"Data.Train.dataset={{root: {public_data}/glue/SST-2, max_examples: 4000}}"
    config = fleetx.load_config(
        "gpt_finetune", [dataset, "Engine={num_train_epochs: 1, test_iters: 0}"]
    )
    assert fleetx.train(config).metrics["eval"]["accuracy"] >= 0.85


@pytest.mark.slow
def test_exported_gpt2_writes_as_generate_does():
    config = fleetx.load_config("gpt_generate", ["Generation.decode_strategy=greedy_search"])
    fleetx.export(config)
    prompts = ["The history of the printing press begins", "A"]
    found, expected = fleetx.infer(config, prompts), fleetx.generate(config, prompts)
    assert [x.token_ids for x in found] == [x.token_ids for x in expected]


@pytest.mark.slow
def test_tiny_shakespeare_reaches_nanogpts_loss_in_both_types(public_data, bfloat16_on_any_cpu):
    recipe = ROOT / "projects/gpt/shakespeare.yaml"
    run = shakespeare(public_data)
    loss = fleetx.train(fleetx.load_config(recipe, run)).losses["eval"]
    assert loss <= 1.95
    run += [
        "Engine.mix_precision={enable: true, dtype: bfloat16}",
        "Engine.save_load.output_dir=bf16",
    ]
    mixed = fleetx.train(fleetx.load_config(recipe, run)).losses["eval"]
    assert 0 < abs(mixed - loss) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt_124M", "gpt_345M"])
def test_a_full_size_configuration_learns_within_memory(name):
    short = "Engine={max_steps: 2, eval_iters: 0, test_iters: 0, save_load: {output_dir: out}}"
    fleetx.train(fleetx.load_config(name, [short, "Optimizer.lr.warmup_rate=0"]))
    first, second = column("loss")
    assert second < first == pytest.approx(10.9, abs=0.3)
    assert column("memory_gib")[-1] < 12


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_granites_moe_continues_as_in_transformers(ranks):
    keys = [
        "Model.pretrained=ibm-granite/granite-3.1-1b-a400m-instruct",
        "Generation={decode_strategy: greedy_search, max_dec_len: 16}",
        f"Distributed.ep_degree={ranks}",
    ]
    prompts = ["The history of the printing press begins"]
    run_cases(ranks, [case := Case("out", keys, "gpt_base", command="generate", prompts=prompts)])
    assert case.results()[0]["token_ids"] == [
        *(328, 322, 225, 35, 39, 349, 9334, 14338, 328, 27268, 32, 886, 28332, 432, 322, 23582)
    ]
