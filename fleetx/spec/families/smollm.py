"""SmolLM3 is Llama without RoPE in every fourth block."""

from fleetx.common.errors import InputError
from fleetx.spec.families.family import Json, Setting, Spelling
from fleetx.spec.families.llama import LLAMA
from fleetx.spec.families.llama_cpp import LlamaCpp
from fleetx.spec.families.spellings import count, every, window_options, windows

_HAS_ROPE = "no_rope_layers"  # despite its name, it has a 1 for each block with RoPE


def _lacks_rope(config: Json, index: int) -> bool:
    if (flags := config.get(_HAS_ROPE)) is None:
        return (index + 1) % count(config, "no_rope_layer_interval", 4, 1) == 0
    if not isinstance(flags, list) or index >= len(flags) or flags[index] not in (0, 1):
        raise InputError(f"{_HAS_ROPE} needs 0 or 1 for each layer")
    return not flags[index]


def _read(config: Json, layers: int) -> Json:
    return {"nope_layers": [index for index in range(layers) if _lacks_rope(config, index)]}


def _write(keys: Json) -> Json:
    return {_HAS_ROPE: [int(n not in keys["nope_layers"]) for n in range(keys["num_layers"])]}


SMOLLM3 = LLAMA.derive(
    "SmolLM3",
    "smollm3",
    "SmolLM3",
    shape=(128256, 2048, 36, 16, 11008, 32768),
    options={"nope_layers": Setting(_HAS_ROPE, every(4)), **window_options(None)},
    defaults={"rope_theta": 2e6, "tie_word_embeddings": True},
    assumed={"num_key_value_heads": 4, "sliding_window": None},
    spellings=(Spelling(_read, _write), windows(_lacks_rope, "use_sliding_window")),
    llama_cpp=LlamaCpp(
        "smollm3",
        takes=("head_dim",),
        fixed={"nope_layers": lambda spec: tuple(every(4)(spec.num_layers))},
        otherwise=LLAMA.llama_cpp,
        rotates_neighbours=True,
    ),
)
