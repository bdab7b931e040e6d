"""The keys of `Compress`: pruning by norms, and fake quantization."""

from typing import Annotated, Literal

from pydantic import Field

from fleetx.config.fields import Listed, Positive, Section, key
from fleetx.config.model_section import LinearName

LayerType = Literal["Linear", "ColumnParallelLinear", "RowParallelLinear"]


class QuantizationConfig(Section):
    enable: bool | None = key(
        None, "Uses [fake quantization](deployment.md). If unset, only to run quantized weights."
    )
    weight_bits: Annotated[int, Field(ge=2, le=8)] = key(8, "Bits per weight.")
    activation_bits: Annotated[int, Field(ge=2, le=16)] = key(8, "Bits per input value.")
    weight_quantize_type: Literal["abs_max", "channel_wise_abs_max"] = key(
        "channel_wise_abs_max", "`abs_max` has one scale per matrix, not one per output."
    )
    activation_preprocess_type: Literal["PACT"] | None = key(
        None, "`PACT` clips each input at a learned bound."
    )
    pact_alpha: Positive = key(20.0, "PACT's initial bound.")
    quantizable_layer_type: Listed[LayerType] = key(
        ["Linear"],
        "`ColumnParallelLinear` takes only `qkv_proj` and `linear1`, and `RowParallelLinear` only "
        "`out_proj` and `linear2`.",
    )
    freeze_embedding: bool = key(False, "Freezes the token and position embeddings.")
    skip_tensor_map: dict[str, Listed[LinearName]] = key(
        {}, "Leaves layers in float, as in `block_3: [qkv_proj, out_proj, linear1, linear2]`."
    )


class PruneConfig(Section):
    enable: bool = key(False, "[Prunes](paddlefleetx.md#pruning) the weights as they are loaded.")
    criterion: Literal["l1_norm", "l2_norm"] = key("l1_norm", "Ranks the weights by this norm.")
    ratio: Annotated[float, Field(gt=0, lt=1)] = key(
        0.125, "The share of each block's heads and MLP channels to remove."
    )


class CompressConfig(Section):
    prune: PruneConfig = Field(default=PruneConfig(), alias="Prune")
    quantization: QuantizationConfig = Field(default=QuantizationConfig(), alias="Quantization")
