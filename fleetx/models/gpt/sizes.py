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
    return 6.0 * (_matrix_values(config) + config.num_layers * config.hidden_size * length)
