"""One block of the transformer, built from its spec."""

import numpy as np
from paddle import Tensor

from fleetx.distributed.mesh import Layout
from fleetx.nn import MLP, Residual, SelfAttention
from fleetx.nn.blocks import LinkedBlock
from fleetx.nn.context import Context, block_context
from fleetx.nn.layer import Layer, rows_at
from fleetx.nn.mixers.convolution import GatedConvolution
from fleetx.nn.mixers.delta import GatedDeltaNet
from fleetx.nn.mixers.latent import LatentAttention
from fleetx.nn.moe import MoE
from fleetx.nn.norm import Norm
from fleetx.ops import fork
from fleetx.ops.runtime import assigned
from fleetx.spec.attention import AttentionSpec, LatentAttentionSpec
from fleetx.spec.block import Branch
from fleetx.spec.feed_forward import ExpertsSpec, MlpSpec
from fleetx.spec.recurrent import ConvolutionSpec, DeltaRuleSpec
from fleetx.spec.transformer import BLOCKS, TransformerSpec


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
                    return MoE(branch, tensors, layout, spec.blocks_with_experts)
                case MlpSpec():
                    up, down = tensors["linear1"], tensors["linear2"]
                    return MLP(up, down, layout, branch.activation, branch.clamp)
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
        if isinstance(attention := block.mixer, AttentionSpec):
            if attention.source is not None:
                self.reads["keys_and_values"] = f"the keys and values of block {attention.source}"
            self.writes = f"the keys and values of block {index}" if attention.is_source else None

    def forward(
        self,
        x: Tensor,
        context: Context,
        places: np.ndarray | None = None,
        keys_and_values: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """[batch, length, width]. With `places`, only those tokens pass the MLP, as one row."""
        normed, x = fork(x) if self.norm1 is None else self.norm1.open_branch(x)
        reused = () if keys_and_values is None else (keys_and_values,)
        mixed = self.mixer(normed, context, *reused)
        mixed, written = mixed if self.writes else (mixed, None)
        x = self.add_mixer(x, mixed, context)
        if places is None:
            x = self._feed_forward(x, context)
        else:
            with assigned(block_context, some := _SomeTokens(context, x, places)):
                x = self._feed_forward(rows_at(x, places)[None], some)
        return x if written is None else (x, written)

    @property
    def needs_all_tokens(self) -> bool:
        """Whether the feed-forward half measures them, for experts' loads or for quantization."""
        if not isinstance(self.mlp, MLP):
            return True
        return self.mlp.up.quantizer is not None or self.mlp.down.quantizer is not None

    def is_replayable(self) -> bool:
        return True

    def _feed_forward(self, x: Tensor, context: Context) -> Tensor:
        normed, x = fork(x) if self.norm2 is None else self.norm2.open_branch(x)
        return self.add_mlp(x, self.mlp(normed), context)


class _SomeTokens(Context):
    """The tokens at some places of `hidden`, as one row. Each keeps its dropout masks."""

    def __init__(self, whole: Context, hidden: Tensor, places: np.ndarray) -> None:
        self._whole, self._hidden, self._places = whole, hidden, places

    def dropout_places(self, hidden: Tensor, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
        samples, offsets = self._whole.dropout_places(self._hidden, layout)
        return samples.ravel()[None, self._places], offsets.ravel()[None, self._places]
