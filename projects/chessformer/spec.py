"""ChessFormer's tensors. The layers, `plan` and `verify` all read this description."""

from dataclasses import dataclass, replace
from typing import Literal

from fleetx.nn import ModelSpec, TensorSpec
from projects.chessformer.encoding import FACTS, PIECES
from projects.chessformer.moves import KINDS, STEPS

TOKENS = 64 + len(FACTS)
_EMBEDDING_STD = 0.5


@dataclass(frozen=True, kw_only=True)
class ChessSpec(ModelSpec):
    def embedding_tensors(self) -> dict[str, TensorSpec]:
        rows = {"pieces": len(PIECES), "squares": 64, "facts": sum(FACTS.values())}
        tables = {name: _table(name, count, self.hidden_size) for name, count in rows.items()}
        # The last pipeline stage reports the norms of these two, so it holds them too.
        return tables | {name: replace(tables[name], tied=True) for name in ("pieces", "squares")}

    def block_tensors(self, index: int) -> dict[str, TensorSpec]:
        block, width, inner = f"blocks.{index}", self.hidden_size, self.ffn_hidden_size
        step_bias = _table(f"{block}.step_bias", STEPS, self.num_attention_heads)
        return {
            "norm1": _norm(f"{block}.norm1", width),
            "query": _linear(f"{block}.query", "attention", width, width, split_axis=1),
            "key": _linear(f"{block}.key", "attention", width, width, split_axis=1),
            "value": _linear(f"{block}.value", "attention", width, width, split_axis=1),
            "step_bias": replace(step_bias, split_axis=1),  # a rank has its own heads' biases
            "out": _linear(f"{block}.out", "attention", width, width, 0.3, split_axis=0),
            "norm2": _norm(f"{block}.norm2", width),
            "gate": _linear(f"{block}.gate", "mlp", width, inner, split_axis=1),
            "up": _linear(f"{block}.up", "mlp", width, inner, split_axis=1),
            "down": _linear(f"{block}.down", "mlp", inner, width, 0.3, split_axis=0),
        }

    def head_tensors(self) -> dict[str, TensorSpec]:
        width = self.hidden_size
        return {
            "norm": _norm("norm", width),
            "origin": _linear("origin", "head", width, width),
            "target": _linear("target", "head", width, width, 0.3),
            "kind": _linear("kind", "head", width, KINDS, 0.1),
            "score": _linear("score", "head", width, 1, 0.1),
            "draw": _linear("draw", "head", width, 1, 0.1),
        }

    def sample_length(self, max_seq_len: int | None) -> int:
        return TOKENS


def _table(name: str, rows: int, width: int) -> TensorSpec:
    return TensorSpec(f"{name}.weight", (rows, width), "embedding", _EMBEDDING_STD)


def _norm(name: str, width: int) -> TensorSpec:
    return TensorSpec(f"{name}.weight", (width,), "norm", has_bias=True)


def _linear(
    name: str,
    role: Literal["attention", "mlp", "head"],
    inputs: int,
    outputs: int,
    gain: float = 1.0,
    split_axis: int | None = None,
) -> TensorSpec:
    return TensorSpec(f"{name}.weight", (inputs, outputs), role, gain * inputs**-0.5, split_axis)
