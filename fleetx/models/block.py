"""One block of the transformer, built from its spec."""

import numpy as np
from paddle import Tensor

from fleetx.distributed.mesh import Layout
from fleetx.nn import MLP, Residual, SelfAttention
from fleetx.nn.blocks import LinkedBlock
from fleetx.nn.context import Context, block_context
from fleetx.nn.layer import Layer, rows_at
from fleetx.nn.layer_inputs import LayerInput
from fleetx.nn.linear import Linear
from fleetx.nn.mixers.convolution import GatedConvolution
from fleetx.nn.mixers.delta import GatedDeltaNet
from fleetx.nn.mixers.latent import LatentAttention
from fleetx.nn.moe import MoE, MoEBesideMlp
from fleetx.nn.norm import Norm, Scalar
from fleetx.ops import fork
from fleetx.ops.runtime import assigned
from fleetx.spec.attention import AttentionSpec, LatentAttentionSpec
from fleetx.spec.block import Branch
from fleetx.spec.feed_forward import ExpertsSpec, LayerInputSpec, MlpSpec
from fleetx.spec.recurrent import ConvolutionSpec, DeltaRuleSpec
from fleetx.spec.transformer import BLOCKS, TransformerSpec


def layer_input_name(index: int) -> str:
    return f"the embedding of block {index}"


class Block(LinkedBlock):
    def __init__(
        self, spec: TransformerSpec, index: int, layout: Layout, fuses_qkv: bool, flash: bool
    ) -> None:
        super().__init__()
        block, tensors = spec.block_spec(index), spec.block_tensors(index)
        recompute = layout.recompute_of(index)

        def build(branch: Branch) -> Layer:
            match branch:
                case AttentionSpec():
                    return SelfAttention.of(
                        branch,
                        tensors,
                        layout,
                        fuses_qkv=fuses_qkv,
                        flash=flash,
                        recompute=recompute,
                    )
                case LatentAttentionSpec():
                    return LatentAttention(branch, tensors, layout, flash, recompute)
                case DeltaRuleSpec():
                    return GatedDeltaNet(branch, tensors, layout, recompute)
                case ConvolutionSpec():
                    return GatedConvolution(branch, tensors, layout, recompute)
                case ExpertsSpec():
                    kind = MoEBesideMlp if branch.moe.stands_beside_mlp else MoE
                    return kind(branch, tensors, layout, spec.blocks_with_experts)
                case MlpSpec():
                    up, down = tensors["linear1"], tensors["linear2"]
                    return MLP(up, down, layout, branch.activation, branch.clamp)
                case LayerInputSpec():
                    return LayerInput(branch, tensors, layout)
            raise TypeError(f"no layer computes a {type(branch).__name__}")

        def norm(key: str) -> Norm | None:
            return Norm(tensors[key], layout, block.norm.epsilon) if key in tensors else None

        def residual(number: int) -> Residual:
            name, dropout = f"{BLOCKS}.{index}.dropout{number}", spec.hidden_dropout_prob
            return Residual(
                name, dropout, layout, spec.residual_multiplier, norm(f"post_norm{number}")
            )

        self.norm1, self.mixer, self.add_mixer = norm("norm1"), build(block.mixer), residual(1)
        self.norm2, self.mlp, self.add_mlp = norm("norm2"), build(block.feed_forward), residual(2)
        self.gated_input = None
        if block.layer_input:
            self.gated_input, self.add_input = build(block.layer_input), residual(3)
            self.reads["layer_input"] = layer_input_name(index)
        self.scalar = Scalar(tensors["layer_scalar"], layout) if block.has_scalar else None
        if isinstance(attention := block.mixer, AttentionSpec):
            if attention.source is not None:
                self.reads["keys_and_values"] = f"the keys and values of block {attention.source}"
                self.adds_to_cache = False
            self.writes = f"the keys and values of block {index}" if attention.is_source else None

    def forward(
        self,
        x: Tensor,
        context: Context,
        places: np.ndarray | None = None,
        keys_and_values: Tensor | None = None,
        layer_input: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """[batch, length, width]. With `places`, only those tokens pass the MLP, as one row."""
        normed, x = fork(x) if self.norm1 is None else self.norm1.open_branch(x)
        reused = () if keys_and_values is None else (keys_and_values,)
        mixed = self.mixer(normed, context, *reused)
        mixed, written = mixed if self.writes else (mixed, None)
        x = self.add_mixer(x, mixed, context)
        if places is None:
            x = self._feed_forward(x, layer_input, context)
        else:
            own = None if layer_input is None else rows_at(layer_input, places)[None]
            with assigned(block_context, some := _SomeTokens(context, x, places)):
                x = self._feed_forward(rows_at(x, places)[None], own, some)
        return x if written is None else (x, written)

    @property
    def needs_all_tokens(self) -> bool:
        """Whether the feed-forward half measures them, for experts' loads or for quantization."""
        if not isinstance(self.mlp, MLP):
            return True
        layers: list[Linear] = [self.mlp.up, self.mlp.down]
        layers += [] if self.gated_input is None else [self.gated_input.gate, self.gated_input.out]
        return any(layer.quantizer is not None for layer in layers)

    def is_replayable(self) -> bool:
        return True

    def _feed_forward(self, x: Tensor, layer_input: Tensor | None, context: Context) -> Tensor:
        normed, x = fork(x) if self.norm2 is None else self.norm2.open_branch(x)
        x = self.add_mlp(x, self.mlp(normed), context)
        if self.gated_input is not None:
            gate, x = fork(x)
            x = self.add_input(x, self.gated_input(gate, layer_input), context)
        return x if self.scalar is None else self.scalar(x)


class _SomeTokens(Context):
    """The tokens at some places of `hidden`, as one row. Each keeps its dropout masks."""

    def __init__(self, whole: Context, hidden: Tensor, places: np.ndarray) -> None:
        self._whole, self._hidden, self._places = whole, hidden, places

    def dropout_places(self, hidden: Tensor, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
        samples, offsets = self._whole.dropout_places(self._hidden, layout)
        return samples.ravel()[None, self._places], offsets.ravel()[None, self._places]
