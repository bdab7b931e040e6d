"""The smallest changes with which a run that does not fit would fit on the same devices."""

from collections.abc import Iterator
from dataclasses import astuple, dataclass, fields, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from fleetx.common.errors import counted
from fleetx.config.model_section import LoraConfig
from fleetx.config.parallel import Degrees
from fleetx.planner.candidates import FULL, Candidate
from fleetx.planner.memory import ERROR, fits, memory_of
from fleetx.planner.search import Estimate, estimates, valid_layouts
from fleetx.planner.timing import timing_of
from fleetx.planner.workload import Workload
from fleetx.spec.tensor import LoraSpec

_MOST_REMEDIES = 4
_MOST_EXTRA_HARM = 4  # beyond the first remedy's; nobody would choose one that does more
_HALVINGS, _SHORTEST = 4, 64  # of a length, and its least tokens
_LORA_RANK = 16
_LENGTH, _NEW_TOKENS = "Data.Train.dataset.max_seq_len", "Generation.max_dec_len"


class _Change(NamedTuple):
    name: str
    keys: dict[str, Any]
    harm: float  # to the result, by which remedies are ordered


_UNCHANGED = _Change("", {}, 0)


@dataclass(frozen=True)
class Remedy:
    work: Workload  # before the changes
    changes: list[_Change]
    estimate: Estimate  # after them, for the longest samples

    @property
    def names(self) -> list[str]:
        old, new = self.work.configured, self.estimate.candidate
        names = [change.name for change in self.changes]
        if (new.degrees, new.zero_stage) != (old.degrees, old.zero_stage):
            names.append(
                f"{new.degrees}, ZeRO-{new.zero_stage}" if new.zero_stage else f"{new.degrees}"
            )
        if new.recompute and new.recompute != old.recompute:
            names.append("recompute" if new.recompute == "full" else "recomputed attention")
        if new.micro != old.micro and not self._leaves_micro_batch:
            names.append(f"micro-batches of {new.micro}")
        return names or ["another layout"]

    def overrides(self, written: dict[str, Any]) -> dict[str, Any]:
        """`written` has the configuration's keys, before they are resolved."""
        layout = self.estimate.candidate.overrides(self.work.batch, written)
        if self._leaves_micro_batch:
            layout.pop("Global.micro_batch_size", None)
        return {key: value for x in self.changes for key, value in x.keys.items()} | layout

    @property
    def _leaves_micro_batch(self) -> bool:
        return self.work.config.global_.chooses_micro_batch


def remedies(work: Workload, devices: int) -> list[Remedy]:
    """The least harmful first. None has a change that it could do without, or with less of."""
    longest = work.at_its_longest()
    ladders = [[_UNCHANGED, *steps(longest)] for steps in _LADDERS]
    layouts = valid_layouts(longest, devices)
    leanest = layouts.take((layouts.recompute == FULL) & (layouts.micro == 1))

    def changes_at(levels: tuple[int, ...]) -> list[_Change]:
        return [ladder[level] for ladder, level in zip(ladders, levels, strict=True) if level]

    def harm_at(levels: tuple[int, ...]) -> float:
        return sum(change.harm for change in changes_at(levels))

    # All lower levels come first, since each step of a ladder does more harm.
    options = sorted(product(*(range(len(ladder)) for ladder in ladders)), key=harm_at)
    enough, found = list[tuple[int, ...]](), list[Remedy]()
    for levels in options:
        if enough and harm_at(levels) > harm_at(enough[0]) + _MOST_EXTRA_HARM:
            break
        if any(np.less_equal(lower, levels).all() for lower in enough):
            continue
        changed = _changed(longest, changes_at(levels))
        if not fits(changed, leanest, memory_of(changed, leanest).peak).any():
            continue
        if estimate := _best_layout(changed, devices, work.configured):
            enough.append(levels)
            found.append(Remedy(work, changes_at(levels), estimate))
        if len(found) == _MOST_REMEDIES:
            break
    return found


def _best_layout(work: Workload, devices: int, configured: Candidate) -> Estimate | None:
    """With the user's own degrees if possible. The fastest with room to spare, or the smallest."""
    layouts = valid_layouts(work, devices)
    peaks = memory_of(work, layouts).peak
    if not (fitting := fits(work, layouts, peaks)).any():
        return None
    layouts, peaks = layouts.take(fitting), peaks[fitting]
    degrees = np.array([getattr(layouts, field.name) for field in fields(Degrees)]).T
    differs = (degrees != astuple(configured.degrees)).any(1)
    crowding = np.maximum(peaks, (1 - ERROR) * work.device.memory)
    order = np.lexsort([timing_of(work, layouts).seconds, crowding, differs])
    return estimates(work, layouts.take(order[:1]))[0]


def _changed(work: Workload, changes: list[_Change]) -> Workload:
    keys = {key: value for change in changes for key, value in change.keys.items()}
    config, spec = work.config, work.spec
    if "Model.lora.rank" in keys:
        lora = LoraConfig(rank=_LORA_RANK)
        config = config.updated({"Model.lora": lora})
        spec = spec.adapted(LoraSpec(lora.rank, lora.alpha, tuple(lora.targets)))
    config = config.updated(keys)
    length = work.rollouts.prompt if work.rollouts else keys.get(_LENGTH, work.length)
    return replace(work, config=config, spec=spec).with_rows(length, min(work.span, length))


def _precision(work: Workload) -> Iterator[_Change]:
    wish = work.config.engine.mix_precision
    keys = {"enable": True, "dtype": "bfloat16", "level": "O2"}
    keys = {f"Engine.mix_precision.{x}": new for x, new in keys.items() if getattr(wish, x) != new}
    change = _Change("bfloat16", keys, 1)
    now, then = work.precision, _changed(work, [change]).precision
    if then.is_mixed and now.frozen_base == "float32":
        yield change


def _offload(work: Workload) -> Iterator[_Change]:
    if work.device.is_gpu and not work.offloads and work.config.optimizer.name != "Muon":
        yield _Change("offload", {"Distributed.sharding.sharding_offload": True}, 0.5)


def _adapter(work: Workload) -> Iterator[_Change]:
    model = work.config.model
    if not (model.pretrained and model.is_built_in) or work.config.quantization:
        return
    keys, base_type = dict[str, Any](), model.lora.base_type if model.lora else None
    if not model.lora:
        keys = {"Model.lora.rank": _LORA_RANK}
        yield _Change("LoRA", keys, 2)
    smaller = {None: (8, 4), "int8": (4,), "int4": ()}[base_type]
    for bits in smaller:
        name = f"{'LoRA on ' if keys else ''}{'an' if bits == 8 else 'a'} {bits}-bit base"
        yield _Change(name, keys | {"Model.lora.base_type": f"int{bits}"}, 2 + 8 / bits)


def _teacher(work: Workload) -> Iterator[_Change]:
    held = work.teacher.weight_type if work.teacher else "int4"
    for bits in {"int8": (4,), "int4": ()}.get(held or "", (8, 4)):
        keys = {"Model.teacher.weight_type": f"int{bits}"}
        yield _Change(f"a teacher in {bits} bits", keys, 12 / bits)


def _prompts_at_once(work: Workload) -> Iterator[_Change]:
    at_once = min(work.config.generation.batch_size, work.batch)
    for harm, size in enumerate(_halves(at_once, 1) if work.rollouts else (), 1):
        name = f"decoding {counted(size, 'prompt')} at a time"
        yield _Change(name, {"Generation.batch_size": size}, harm / 10)


def _length(work: Workload) -> Iterator[_Change]:
    config = work.config
    if work.rollouts:
        shortest = max(_SHORTEST, config.generation.min_dec_len)
        for harm, size in enumerate(_halves(work.rollouts.new_tokens, shortest), 3):
            yield _Change(f"completions of {size:,} tokens", {_NEW_TOKENS: size}, harm)
    elif config.model.is_built_in:
        cuts = config.data.train.dataset.is_packed
        allowed = {"Data.Train.dataset.allow_truncation": True} if cuts else {}
        for harm, size in enumerate(_halves(work.length, _SHORTEST), 4 if cuts else 2):
            name = f"{'examples cut to' if cuts else 'samples of'} {size:,} tokens"
            yield _Change(name, {_LENGTH: size} | allowed, harm)


def _halves(size: int, least: int) -> list[int]:
    """The next powers of two below it."""
    below = (1 << (size - 1).bit_length() >> halvings for halvings in range(1, _HALVINGS + 1))
    return [half for half in below if half >= least]


# Each gives one kind of change, in ever larger steps.
_LADDERS = _precision, _offload, _teacher, _adapter, _prompts_at_once, _length
