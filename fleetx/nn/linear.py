"""Linear layers, with Megatron's column and row parallelism, and LoRA."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property, partial

import paddle
from paddle import Tensor, nn

from fleetx import ops
from fleetx.common.errors import InputError
from fleetx.distributed import mappings, zero
from fleetx.distributed.mesh import Layout
from fleetx.distributed.parameters.placement import (
    Placement,
    create_parameter,
    place,
    tensor_parallel_shard,
)
from fleetx.nn.context import block_context
from fleetx.nn.layer import Layer, mark_sequence_parallel
from fleetx.ops import Operand
from fleetx.ops.frozen import BlockWeight, Frozen
from fleetx.ops.packed import PackedWeight
from fleetx.ops.runtime import assigned, replay
from fleetx.spec.tensor import LoraSpec, TensorSpec

_adapts = ContextVar("adapters take part", default=True)


@contextmanager
def without_adapters() -> Iterator[None]:
    """Within this block, models under LoRA compute their base alone, and without gradients.

    Tensors that a run trains whole, such as embeddings, keep their present values.
    """
    with assigned(_adapts, False), replay.paused(), paddle.no_grad():
        yield


class Linear(Layer):
    """A matmul with this rank's shard of the weight, and no tensor-parallel communication."""

    def __init__(
        self, spec: TensorSpec, layout: Layout, part: tuple[int, range] | None = None
    ) -> None:
        """`part` is an output axis and a range of it, for a layer that has only those outputs."""
        super().__init__()
        self.spec, self.layout = spec, layout

        def create(tensor: TensorSpec, first_output_axis: int) -> Tensor:
            shard = tensor_parallel_shard(tensor, layout)
            if part:
                shard = shard.narrow(first_output_axis + part[0], part[1].start, len(part[1]))
            return create_parameter(tensor, layout, shard)

        self.weight = create(spec, 1)
        self.bias = create(spec.bias, 0) if spec.bias else None
        self.quantizer: nn.Layer | None = None  # see quantization.py
        self.lora = LoRA(spec, spec.lora, layout) if spec.lora else None

    @property
    def adapter(self) -> "LoRA | None":
        """The one that takes part in this pass."""
        return self.lora if self.lora is not None and _adapts.get() else None

    @cached_property
    def _foreign_inputs(self) -> int:
        """A quantized shard starts with a whole block, and so may have another rank's inputs."""
        if not isinstance(self.weight, Frozen):
            return 0
        return self.weight.inputs - self.weight.info.shard.shape[0]

    @property
    def is_plain(self) -> bool:
        """Whether `matmul` is just the product of its input and its weight."""
        return self.quantizer is None and self.adapter is None and not self._foreign_inputs

    def forward(self, x: Tensor | Operand) -> Tensor:
        return self.matmul(x, self.bias)

    def matmul(self, x: Tensor | Operand, bias: Tensor | None = None) -> Tensor:
        with zero.gathered(self.weight, self.layout) as weight:
            if self.quantizer is not None:
                with _regathering(x):  # PACT's backward pass reads it
                    x, weight = self.quantizer(ops.tensor_of(x), weight)
            if self._foreign_inputs:
                y = ops.linear(_after_zeros(self._foreign_inputs, ops.tensor_of(x)), weight, bias)
                return y if self.adapter is None else y + self.adapter.update(x)
            return (self.adapter or ops.linear)(x, weight, bias)

    def matmul_after(self, kind: ops.Activation, x: Tensor, bias: Tensor | None) -> Tensor:
        """`matmul(activate(x + bias))`, as one op where nothing else needs the activation."""
        if not self.is_plain:
            return self.matmul(ops.activate(x, bias, kind))
        with zero.gathered(self.weight, self.layout) as weight:
            return ops.activate_linear(x, bias, weight, kind)

    def per_head(self, x: Tensor, columns: range, transposed: bool = False) -> Tensor:
        """`ops.per_head_matmul` with the weight as `matmul` uses it, for decoding.

        It does not round x, and adds no bias.
        """
        with zero.gathered(self.weight, self.layout) as weight:
            weight = weight if self.quantizer is None else self.quantizer.used_weight(weight)
            y = ops.per_head_matmul(x, weight, columns, transposed)
        return y if self.adapter is None else y + self.adapter.per_head(x, columns, transposed)

    def rounded_input(self, x: Tensor) -> Tensor:
        """As `matmul` rounds it to integers, if it does."""
        x = x if self.quantizer is None else self.quantizer.used_input(x)
        return self.weight.rounded_input(x) if isinstance(self.weight, PackedWeight) else x

    def is_replayable(self) -> bool:
        if isinstance(self.weight, BlockWeight):
            return False
        return self.layout.mp.size == 1 and not self.layout.zero_stage  # collectives are no kernels


class ColumnParallelLinear(Linear):
    """Each tensor-parallel rank computes some of the outputs, from the whole input."""

    def __init__(self, spec: TensorSpec, layout: Layout) -> None:
        _require_split(spec, spec.split_axis or 1, type(self))  # any axis of the outputs
        super().__init__(spec, layout)

    def forward(self, x: Tensor | Operand, add_bias: bool = True) -> Tensor:
        x = mappings.column_parallel_input(x, self.layout, has_one_use=self.lora is None)
        return self.matmul(x, self.bias if add_bias else None)

    is_replayable = Linear.is_replayable


class MergedColumnParallelLinear(Layer):
    """Several column-parallel layers on one input, which then costs only one collective."""

    def __init__(self, specs: Sequence[TensorSpec], layout: Layout) -> None:
        super().__init__()
        for spec in specs:
            _require_split(spec, 1, type(self))
        self.layout, self.parts = layout, nn.LayerList(Linear(spec, layout) for spec in specs)

    def forward(self, x: Tensor | Operand) -> list[Tensor]:
        x = Operand.of(mappings.column_parallel_input(x, self.layout))  # rounded once for all
        return [part(x) for part in self.parts]


class RowParallelLinear(Linear):
    """Each tensor-parallel rank has some of the inputs, and the ranks add up their results."""

    def __init__(self, spec: TensorSpec, layout: Layout) -> None:
        _require_split(spec, 0, type(self))
        super().__init__(spec, layout)
        mark_sequence_parallel(self, layout)

    def forward(self, x: Tensor | Operand, add_bias: bool = True) -> Tensor:
        y = mappings.reduce_from_tensor_parallel(self.matmul(x), self.layout)
        return ops.dropout_add(y, self.bias, None, None) if add_bias else y

    is_replayable = Linear.is_replayable


class LoRA(Layer):
    """A frozen linear layer's weight gets the trained update alpha / rank x A B."""

    def __init__(self, weight: TensorSpec, spec: LoraSpec, layout: Layout) -> None:
        super().__init__()
        self.layout, self.scale = layout, spec.alpha / spec.rank
        self._weight, self.dropout = weight, spec.dropout
        self.a, self.b = (create_parameter(x, layout) for x in weight.lora_factors(spec.rank))
        if weight.split_axis is not None:  # the unsharded factor meets only a shard of the other
            place(self.b if weight.is_row_parallel else self.a, "mp", Placement.PARTIAL)

    def forward(self, x: Tensor | Operand, weight: Tensor | Frozen, bias: Tensor | None) -> Tensor:
        """The adapted layer's whole result."""
        with zero.gathered(self.a, self.layout) as a, zero.gathered(self.b, self.layout) as b:
            return ops.lora_linear(
                x, weight, bias, a, b, self.scale, self._dropped(ops.tensor_of(x))
            )

    def update(self, x: Tensor | Operand) -> Tensor:
        """The update's term of that."""
        dropped = self._dropped(ops.tensor_of(x))
        with zero.gathered(self.a, self.layout) as a, zero.gathered(self.b, self.layout) as b:
            return ops.linear(ops.linear(x if dropped is None else dropped, a) * self.scale, b)

    def per_head(self, x: Tensor, columns: range, transposed: bool) -> Tensor:
        """The update's term of `Linear.per_head`."""
        with zero.gathered(self.a, self.layout) as a, zero.gathered(self.b, self.layout) as b:
            if transposed:
                narrow = ops.per_head_matmul(x, b, columns, True)
                return ops.linear(narrow * self.scale, a.T.contiguous())
            return ops.per_head_matmul(ops.linear(x, a) * self.scale, b, columns, False)

    def is_replayable(self) -> bool:
        """In decoding. `per_head` adds stock ops, so a layer that uses it must say so itself."""
        return not self.training

    def _dropped(self, x: Tensor) -> Tensor | None:
        if not (self.training and self.dropout):
            return None
        # A parallel layer gets all of a rank's tokens, and a row-parallel one some of the columns.
        is_split = self._weight.split_axis is not None
        layout = replace(self.layout, sequence_parallel=False) if is_split else self.layout
        places = block_context.get().dropout_places(x, layout)
        first = self.layout.mp.rank * x.shape[-1] if self._weight.is_row_parallel else 0
        layer_name = f"{self._weight.layer_name}.lora_dropout"
        mask = ops.DropoutMask(self.dropout, layer_name, *places, first_column=first)
        return ops.dropout_add(x, None, None, mask)


def _after_zeros(count: int, x: Tensor) -> Tensor:
    return paddle.concat([paddle.zeros([*x.shape[:-1], count], x.dtype), x], -1)


def _regathering(x: Tensor | Operand) -> AbstractContextManager[object]:
    """For ops that take no `Operand`, so that they too keep only this rank's tokens."""
    if isinstance(x, Operand) and x.own_tokens is not None:
        return zero.regathered(x.tensor, partial(x.gather, x.own_tokens))
    return nullcontext()


def _require_split(spec: TensorSpec, axis: int, layer: type) -> None:
    if spec.split_axis != axis:
        raise InputError(f"{layer.__name__} needs split_axis={axis} in the spec of {spec.name}")
