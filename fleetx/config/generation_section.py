"""The keys of `Generation`, which are also the options of a single call or request."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from fleetx.config.fields import Count, Listed, Natural, NonNegative, Positive, Section, key
from fleetx.config.json_schema import schema_text


class GenerationConfig(Section):
    decode_strategy: Literal["sampling", "greedy_search", "beam_search"] | None = key(
        None, "If unset, `sampling`, unless `num_beams` is above 1."
    )
    temperature: NonNegative = key(1.0, "Divides the logits. 0 takes the likeliest token.")
    top_k: Natural = key(0, "Samples among this many tokens; 0 for all.")
    top_p: Annotated[float, Field(gt=0, le=1)] = key(
        1.0, "Samples among the likeliest tokens with this total probability."
    )
    min_p: Annotated[float, Field(ge=0, le=1)] = key(
        0.0, "Samples among the tokens with at least this share of the top probability."
    )
    repetition_penalty: Positive = key(1.0, "Above 1, discourages tokens that already occurred.")
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = key(
        0.0, "Is subtracted from the logit of each token that the completion already has."
    )
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = key(
        0.0, "The same, once for each time that the token occurred."
    )
    logit_bias: dict[Natural, Annotated[float, Field(ge=-100, le=100)]] = key(
        {}, "Adds to the logits of token ids, as in `{198: -100}`."
    )
    json_schema: Annotated[str, BeforeValidator(schema_text)] | None = key(
        None, "Completions are JSON that follows this schema: a mapping, or a JSON file."
    )
    min_dec_len: Natural = key(0, "The fewest new tokens.")
    max_dec_len: Count = key(20, "The most new tokens. If unset, 20, or 1024 for chats and JSON.")
    stop: Listed[Annotated[str, Field(min_length=1)]] = key(
        [], "A completion ends before any of these texts."
    )
    num_return_sequences: Count = key(1, "Completions per prompt.")
    num_beams: Count | None = key(None, "The beam search's width. If unset, 4.")
    length_penalty: Annotated[float, Field(ge=-10, le=10)] = key(
        1.0, "Divides a log-probability by the length to this power."
    )
    batch_size: Count = key(8, "Prompts that one rank decodes at once.")
    cached_tokens: Natural = key(
        4096,
        "Tokens of earlier prompts that a CPU keeps for reuse. Each snapshot of a hybrid's "
        "recurrent state counts as 256.",
    )
    weight_type: Literal["float32", "bfloat16", "int8", "int4"] | None = key(
        None,
        "The weights' [type](generation.md#smaller-weights) during inference. If unset, as stored.",
    )
