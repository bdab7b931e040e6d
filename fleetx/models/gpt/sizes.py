"""What a GPT's size and cost follow from its configuration, without building it."""

from fleetx.config.schema import ModelConfig

# The keys that decide which tensors exist and what they mean.
ARCHITECTURE = (
    "vocab_size",
    "hidden_size",
    "num_layers",
    "num_attention_heads",
    "ffn_hidden_size",
    "max_position_embeddings",
)
Architecture = dict[str, int]  # by those keys

WORDS = "gpt.embeddings.word_embeddings.weight"
POSITIONS = "gpt.embeddings.position_embeddings.weight"
SCORE = "score.weight"  # a classifier's head, [width, classes]


def tensor_shapes(architecture: Architecture) -> dict[str, tuple[int, ...]]:
    """Every tensor's global name and shape, in the order of the forward pass."""
    tokens, width, layers, heads, inner, positions = (architecture[key] for key in ARCHITECTURE)
    block = {
        "norm1": (width,),
        "self_attn.qkv_proj": (width, heads, 3, width // heads),
        "self_attn.out_proj": (width, width),
        "norm2": (width,),
        "linear1": (width, inner),
        "linear2": (inner, width),
    }
    weights = {f"layers.{i}.{name}": shape for i in range(layers) for name, shape in block.items()}
    shapes: dict[str, tuple[int, ...]] = {WORDS: (tokens, width), POSITIONS: (positions, width)}
    for name, shape in (weights | {"norm": (width,)}).items():
        shapes[f"gpt.decoder.{name}.weight"] = shape
        shapes[f"gpt.decoder.{name}.bias"] = shape[1:] or shape
    return shapes


def padded_vocabulary(config: ModelConfig, mp_degree: int) -> int:
    unit = config.vocab_size_divisible_unit * mp_degree
    return -(-(config.vocab_size or 0) // unit) * unit


def _matrix_values(config: ModelConfig) -> int:
    width = config.hidden_size
    per_block = 4 * width * width + 2 * width * config.inner_size
    return config.num_layers * per_block + (config.vocab_size or 0) * width


def parameter_count(config: ModelConfig) -> int:
    width = config.hidden_size
    vectors = config.num_layers * (9 * width + config.inner_size) + 2 * width
    return _matrix_values(config) + config.max_position_embeddings * width + vectors


def training_flops_per_token(config: ModelConfig, length: int) -> float:
    """Forward and backward products, with the causal half of attention and without recompute."""
    unused_head = (config.vocab_size or 0) * config.hidden_size if config.num_classes else 0
    per_weight = 4.0 if config.lora else 6.0  # a frozen weight needs no gradient
    attention = 6.0 * config.num_layers * config.hidden_size * length
    return per_weight * (_matrix_values(config) - unused_head) + attention
