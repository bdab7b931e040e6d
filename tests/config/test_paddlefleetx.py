"""PaddleFleetX's spellings give the configuration that ours give."""

import pytest
import yaml

from fleetx import InputError, load_config
from fleetx.config.generation_section import GenerationConfig
from fleetx.config.loader import _all_keys
from fleetx.config.paddlefleetx import FOREIGN_KEYS, UNSUPPORTED, translated_identity
from fleetx.config.resolve import require_training, with_options
from fleetx.config.schema import Config
from fleetx.config.transformer import transformer_spec
from fleetx.models.base_model import with_sizes_of
from tests.config.test_loading import load, refusal

DYNAMIC = """
Global: {global_batch_size: , local_batch_size: , micro_batch_size: 2}
Engine: {max_steps: 9, mix_precision: {use_pure_fp16: True, use_fp16_guard: False}}
Model: {module: "MoEModule", name: "MoE", type_vocab_size: 3, scale_qk_by_layer_num: True,
        fused_linear: True, fused_softmax_with_triangular: True, use_memory_attn: False,
        recompute_granularity: , moe_configs: {expert_mode: True, gate: switch}}
Data:
  Train: {dataset: {root: a, max_length: 16},
          sampler: {name: GPTBatchSampler, batch_size: 6, shuffle: False, drop_last: True},
          loader: {return_list: False, collate_fn: gpt_collate_fn}}
  Eval: {dataset: {root: b, max_length: 8}, sampler: {batch_size: 3, shuffle: False}}
Optimizer: {name: fusedadamw, tensor_fusion: True, multi_precision: False,
            lr: {use_increments: True}, grad_clip: {name: ClipGradForMOEByGlobalNorm}}
Distributed: {hcg: HybridCommGroupForMoE, fuse_sequence_parallel_allreduce: True,
              sharding: {sharding_offload: False, reduce_overlap: False, comm_overlap: True}}
Compress: {pretrained: base, Quantization: {quantizable_layer_type: [Conv2D, Linear],
           activation_quantize_type: moving_average_abs_max, onnx_format: False}}
Inference: {mp_degree: 1}
"""
OUR_DYNAMIC = """
Global: {local_batch_size: 6, micro_batch_size: 2}
Engine: {max_steps: 9, mix_precision: {enable: true}}
Model: {pretrained: base, moe_configs: {top_k: 1}}
Data:
  Train: {dataset: {input_dir: a, max_seq_len: 16}, sampler: {drop_last: true}}
  Eval: {dataset: {input_dir: b, max_seq_len: 8}, sampler: {batch_size: 3}}
Optimizer: {grad_clip: {clip_norm: 1}}
"""
STATIC = """
Engine: {use_recompute: True, mix_precision: {level: "o1"}}
FusedPasses: {enable: True, fused_passes_list: [a_pass]}
Model: {module: GPTModuleAuto}
Data:
  Train: {collate_fn: gpt_collate_fn, sample_split: 2, dataset: {split: [8, 1, 1]}}
  Eval: {collate_fn: gpt_collate_fn, sample_split: 2, dataset: {split: [8, 1, 1]}}
"""
OUR_STATIC = """
Engine: {mix_precision: {enable: true, level: O1}}
Model: {use_recompute: true}
Data: {Train: {dataset: {split: [8, 1, 1]}}, Eval: {}}
"""
GENERATION = """
Model: {module: GPTGenerationModuleAuto}
Generation: {top_k: 3, use_topp_sampling: True, inference: True, early_finish: True}
Quantization: {enable: True, channel_wise_abs_max: False, weight_bits: 4, activation_bits: 6,
               onnx_format: True}
"""
OUR_GENERATION = """
Model: {module: GPTGenerationModule}
Generation: {top_k: 3}
Compress:
  Quantization: {enable: true, weight_quantize_type: abs_max, weight_bits: 4, activation_bits: 6}
"""
TABLE = "Data.Train.dataset={name: TableDataset, input_dir: a}"


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (DYNAMIC, OUR_DYNAMIC),
        (STATIC, OUR_STATIC),
        (GENERATION, OUR_GENERATION),
        ("Engine: {max_steps: -1, num_train_epochs: -1}", "Model: {module: GPTGenerationModule}"),
        ("Model: {name: MoE, moe_configs: {expert_mode: no, top_k: 3}}", ""),
        ("Model: {module: MoEModule}", "Model: {moe_configs: {}}"),
        ("Distributed: {sharding: {comm_overlap: false}}", ""),
    ],
)
def test_their_file_loads_as_ours(theirs, ours):
    assert load(theirs).as_dict() == load(ours).as_dict()


def test_a_static_file_trains():
    require_training(load(STATIC))


def test_the_schema_has_none_of_their_keys():
    shared = {*FOREIGN_KEYS, *UNSUPPORTED}.intersection(_all_keys(Config))
    assert shared == {"Data.Train.sampler.batch_size"}  # Train has the type of Eval and Test


@pytest.mark.parametrize(
    ("theirs", "ours", "first", "second"),
    [
        ("Data.Train.dataset.root", "Data.Train.dataset.input_dir", "a", "b"),
        ("Data.Train.dataset.max_length", "Data.Train.dataset.max_seq_len", 8, 16),
        ("Data.Train.dataset.max_length", "Data.Train.dataset.max_seq_len", 8, ""),
        ("Data.Train.sampler.batch_size", "Global.local_batch_size", 2, 4),
        ("Data.Train.sampler.shuffle", "Data.Train.dataset.shuffle", False, True),
        ("Compress.pretrained", "Model.pretrained", "a", "b"),
        ("Engine.mix_precision.use_pure_fp16", "Engine.mix_precision.enable", True, False),
        ("Engine.mix_precision.use_pure_fp16", "Engine.mix_precision.enable", False, True),
    ],
)
def test_the_nearer_spelling_wins(theirs, ours, first, second):
    def file_with(key):
        tree = first
        for part in reversed(key.split(".")):
            tree = {part: tree}
        return yaml.safe_dump(tree)

    table = "Data.Train.dataset.name=TableDataset"
    expected = load("", table, f"{ours}={second}")
    for far, near in ((theirs, ours), (ours, theirs)):
        config = load(file_with(far), table, f"{near}={second}")
        assert config.as_dict() == expected.as_dict()
        assert config.origins.is_override(ours) == (second != "")


def test_their_blank_does_not_unset_the_weights_of_a_base():
    config = load("_base_: gpt_finetune\nCompress: {pretrained: }")
    assert config.model.pretrained == "distilbert/distilgpt2"


@pytest.mark.parametrize(
    ("rows", "shuffles"), [(TABLE, False), ("Model.objective=sft", False), ("Global.seed=1", True)]
)
def test_the_samplers_shuffle_counts_only_for_finetuning(rows, shuffles):
    assert load("", rows, "Data.Train.sampler.shuffle=false").data.train.dataset.shuffle == shuffles


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Data: {Eval: {dataset: {max_length: x}}}", "Data.Eval.dataset.max_length is 'x', but"),
        ("Data: {Train: {dataset: {max_length: 2000}}}", "dataset.max_length is 2000, beyond"),
        ("Data: {Train: {sampler: {batch_size: 0}}}", "Data.Train.sampler.batch_size is '0', but"),
        ("Quantization: {weight_bits: 9}", "2: Quantization.weight_bits is '9', but"),
        ("Data: {Train: {dataset: {root: a, input_dir: b}}}", "root is another name for Data."),
        ("Model: {fused_linear: maybe}", "Model.fused_linear is 'maybe', but should be a valid b"),
        ("Data: {Train: {collate_fn: mine}}", "collate_fn is 'mine', but should be 'gpt_collate"),
        ("Model: {architecture: mixtral, moe_configs: {expert_mode: no}}", "Mixtral has experts"),
        ("Compress: {Distillation: {a: 1}}", "Compress.Distillation asks for distillation"),
        ("Optimizer: {name: Muon}\nDistributed: {sharding: {sharding_offload: 1}}", "Muon, wh"),
        ("Inference: {mp_degree: 2}", "Inference.mp_degree asks for an exported model on several"),
        ("Data: {Train: {dataset: {max_lenght: 8}}}", "did you mean max_length?"),
        ("Quantization: {pact_alpha: 1}", "did you mean Compress.Quantization?"),
        ("Model: 3\nCompress: {pretrained: a}", "Model is '3', but should be a mapping"),
    ],
)
def test_an_error_names_the_line_and_the_key_as_written(text, message):
    found = refusal(f"\n{text}")
    assert found.startswith("my.yaml:2: ") and message in found


def test_weights_with_experts_refuse_an_expert_mode_that_is_false():
    def with_experts(*overrides):
        spec = transformer_spec(load("Model: {architecture: mixtral}"))
        config = load("Model: {pretrained: theirs}", *overrides)
        return with_sizes_of(config, spec, None, "Model.pretrained").model.moe

    assert with_experts("Model.moe_configs.expert_mode=true") == with_experts() is not None
    with pytest.raises(InputError, match="expert_mode is false, but theirs has experts"):
        with_experts("Model.moe_configs.expert_mode=false")


def test_their_keys_pass_as_options_of_a_call():
    assert with_options(GenerationConfig(), {"use_topp_sampling": True, "top_k": 2}).top_k == 2


def test_a_stored_identity_loses_their_keys():
    theirs = {"onnx_format": False, "quantizable_layer_type": ["Conv2D", "Linear"]}
    identity = {"Compress.Quantization": {"enable": True, **theirs}, "Global.seed": 1}
    assert translated_identity(identity) == identity | {"Compress.Quantization": {"enable": True}}


def test_a_mapping_is_not_changed():
    keys = yaml.safe_load(DYNAMIC)
    assert load_config(keys).as_dict() == load(OUR_DYNAMIC).as_dict()
    assert keys == yaml.safe_load(DYNAMIC)
