"""Phi-3 and 4 are Mistral with fused matrices on disk, partial RoPE and LongRoPE."""

from fleetx.spec.families.family import Json, Setting, Spelling
from fleetx.spec.families.llama import mlp_names
from fleetx.spec.families.llama_cpp import LlamaCpp
from fleetx.spec.families.mistral import MISTRAL

_ORIGINAL = "original_max_position_embeddings"


def _write_scaling(keys: Json) -> Json:
    """transformers 4 takes only the type and the two lists, and derives the rest."""
    positions = keys["max_position_embeddings"]
    if not (scaling := dict(keys["rope_scaling"] or {})):
        return {_ORIGINAL: positions}
    original, scaling["type"] = scaling.pop(_ORIGINAL), scaling.pop("rope_type")
    if scaling["factor"] == positions / original:
        del scaling["factor"]
    return {_ORIGINAL: original, "rope_scaling": scaling}


PHI3 = MISTRAL.derive(
    "Phi-3",
    "phi3",
    "Phi3",
    shape=(32064, 3072, 32, 32, 8192, 4096),
    options={"partial_rotary_factor": Setting("partial_rotary_factor", 1.0)},
    defaults={"norm_epsilon": 1e-5, "sliding_window": None},
    assumed={"num_key_value_heads": None, _ORIGINAL: 4096},
    spellings=(Spelling(lambda *_: {}, _write_scaling),),
    rope_types=dict.fromkeys(["longrope", "su", "yarn"], "longrope"),
    regularization={
        **MISTRAL.regularization,
        "hidden_dropout_prob": Setting("resid_pdrop", 0.0),
        "embedding_dropout_prob": Setting("embd_pdrop", 0.0),
    },
    naming=MISTRAL.naming.extended(
        {
            "qkv_proj": ("layers.{}.self_attn.qkv_proj",) * 3,
            **mlp_names("", "mlp", ("gate_up_proj", "gate_up_proj", "down_proj")),
        }
    ),
    llama_cpp=LlamaCpp(
        "phi3",
        takes=("partial_rotary_factor",),
        layers={"qkv_proj": ("blk.{}.attn_qkv",) * 3, "linear1": ("blk.{}.ffn_up",) * 2},
        has_longrope=True,
    ),
)
