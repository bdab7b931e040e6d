"""Which parallel layouts can run a configuration, and the nearest one that can."""

import math
import shlex
from collections.abc import Collection, Iterator
from dataclasses import asdict, astuple, replace

from fleetx.common.arithmetic import divisors, factorisations
from fleetx.common.errors import counted, either
from fleetx.common.launcher import LAUNCHER
from fleetx.config.data_section import SPLITS
from fleetx.config.fields import ConfigError
from fleetx.config.parallel import (
    CHUNK_SIZES,
    KEYS,
    MODEL_AXES,
    Degrees,
    listed_chunk_sizes,
    passes_to_run,
)
from fleetx.config.schema import Config
from fleetx.spec import pipeline
from fleetx.spec.model import ModelSpec

Fault = tuple[str, str]  # a key, and what is wrong with it


def check_layout(
    config: Config, ranks: int, spec: ModelSpec | None, axes: Collection[str] = MODEL_AXES
) -> None:
    """For resolved batch sizes. `axes` are those along which the module can divide its model."""
    degrees, sequence = Degrees.of(config), config.model.sequence_parallel
    faults = [
        *(model_faults(config, spec, degrees, sequence) if spec else ()),
        *_border_faults(config, spec, degrees),
        *schedule_faults(degrees, config.engine.accumulate_steps or 1),
        *_launch_faults(degrees, ranks),
        *_expert_faults(spec, degrees),
    ]
    if faults:
        key, complaint = faults[0]
        raise ConfigError(key, f"{complaint}. {_way_out(config, ranks, spec, axes)}")


def model_faults(
    config: Config, spec: ModelSpec, degrees: Degrees, sequence: bool
) -> Iterator[Fault]:
    """Each axis that cannot divide the model or the samples. `sequence` is that parallelism."""
    mp, sep, chunks = degrees.mp, degrees.sep, degrees.chunks
    blocks = [kind.block for kind in spec.block_kinds]
    branches = (x for block in blocks for x in (block.mixer, block.feed_forward))
    sizes = [item for branch in branches for item in branch.split_sizes().items()]
    for what, size in sizes:
        if size % mp:
            usable = either(divisors(math.gcd(*(size for _, size in sizes))))
            yield KEYS["mp"], f"is {mp}, which does not divide the {what}; use {usable}"
    for block in blocks:
        yield from ((KEYS[axis], why) for axis, why in block.mixer.layout_faults(mp, sep))
    for split in SPLITS:
        if (dataset := config.data.section(split).dataset).is_packed:
            continue
        if (length := spec.sample_length(dataset.max_seq_len)) % sep:
            yield KEYS["sep"], f"is {sep}, which does not divide the {split} length of {length}"
        if sequence and length // sep % mp:
            own = f"{length // sep} {split} positions"
            yield "Model.sequence_parallel", f"needs mp_degree {mp} to divide a rank's {own}"
    if (layers := spec.num_layers) < chunks:
        yield KEYS["pp"], f"is {degrees.pp}, which makes {chunks} parts of only {layers} layers"
    elif chunks > (most := spec.last_border + 1):
        yield (
            KEYS["pp"],
            f"is {degrees.pp}, which makes {chunks} parts, but {_sharing(spec)}, which allows at "
            f"most {most}",
        )


def chunk_sizes_for(config: Config, spec: ModelSpec | None, degrees: Degrees) -> list[int] | None:
    """A value of `pp_layers` that suits these degrees. None if they need no such key."""
    if degrees.pp == 1 or spec is None:
        return None
    sizes = pipeline.chunk_sizes(spec, degrees.chunks, listed_chunk_sizes(config))
    is_even = sizes == pipeline.even_sizes(spec.num_layers, degrees.chunks)
    return None if is_even and not isinstance(config.distributed.pp_layers, list) else sizes


def schedule_faults(degrees: Degrees, passes: int) -> Iterator[Fault]:
    stages, virtual = degrees.pp, degrees.virtual
    if virtual > 1 and stages == 2:
        yield KEYS["virtual"], f"is {virtual}, but fleet interleaves only three or more stages"
    if passes_to_run(passes, stages, virtual) != passes:
        yield (
            KEYS["virtual"],
            f"is {virtual}, but fleet interleaves {stages} stages only with {stages}, or at least "
            f"{2 * stages}, micro-batches per step, and there are {passes}",
        )


def micro_sizes(config: Config, degrees: Degrees) -> list[int]:
    """The micro-batch sizes with which these degrees keep the global batch."""
    local, rest = divmod(config.global_.global_batch_size or 0, degrees.data_ranks)
    sizes = [] if rest else divisors(local)
    return [size for size in sizes if not any(schedule_faults(degrees, local // size))]


def overrides_for(
    config: Config, spec: ModelSpec | None, degrees: Degrees, micro: int
) -> list[str]:
    """The `-o` arguments that turn a resolved configuration to this layout."""
    sizes, given = config.global_, asdict(Degrees.of(config))
    given["virtual"] = config.model.virtual_pp_degree
    local = (sizes.global_batch_size or 0) // degrees.data_ranks
    changes = [(KEYS[name], given[name], new) for name, new in asdict(degrees).items()]
    if (listed := config.distributed.pp_layers) != "auto" and degrees.pp > 1:
        needed = chunk_sizes_for(config, spec, degrees)
        if spec is None and listed and len(listed) == degrees.chunks:  # nothing speaks against it
            needed = listed
        changes.append((CHUNK_SIZES, listed, needed))
    changes.append(("Global.local_batch_size", sizes.local_batch_size, local))
    if not sizes.chooses_micro_batch:
        changes.append(("Global.micro_batch_size", sizes.micro_batch_size, micro))
        changes.append(("Engine.accumulate_steps", config.engine.accumulate_steps, local // micro))
    return [f"{key}={_as_argument(new)}" for key, old, new in changes if old != new]


def _as_argument(value: object) -> str:
    """A shell would take brackets for a pattern."""
    return "" if value is None else shlex.quote(str(value).replace(" ", ""))


def expert_degrees(spec: ModelSpec | None, data_ranks: int) -> list[int]:
    counts = spec.expert_counts if spec else ()
    return divisors(math.gcd(*counts, data_ranks)) if counts else [1]


def _border_faults(config: Config, spec: ModelSpec | None, degrees: Degrees) -> Iterator[Fault]:
    listed, chunks = list(listed_chunk_sizes(config)), degrees.chunks
    if listed and len(listed) != chunks:
        yield CHUNK_SIZES, f"is {listed}, but the pipeline has {chunks} chunks"
    if spec is None or config.distributed.pp_layers == "auto":
        return
    sizes = listed or pipeline.even_sizes(spec.num_layers, chunks)
    if sum(sizes) != spec.num_layers:
        yield CHUNK_SIZES, f"lists {sum(sizes)} blocks, but the model has {spec.num_layers}"
    elif (border := sum(sizes[:-1])) > spec.last_border:
        key, value = (CHUNK_SIZES, listed) if listed else (KEYS["pp"], degrees.pp)
        yield key, f"is {value}, which puts a border before block {border}, but {_sharing(spec)}"


def _sharing(spec: ModelSpec) -> str:
    first, last = spec.last_border, spec.num_layers - 1
    return f"blocks {first} to {last} share keys and values, and so must be in one chunk"


def _expert_faults(spec: ModelSpec | None, degrees: Degrees) -> Iterator[Fault]:
    """Without a spec, as before pretrained weights are opened, only the ranks are checked."""
    ep, ranks = degrees.ep, degrees.data_ranks
    if ranks % ep:
        yield KEYS["ep"], f"is {ep}, which does not divide the {ranks} of dp x sharding"
    elif ep > 1 and spec and not spec.expert_counts:
        yield KEYS["ep"], f"is {ep}, but the model has no experts"
    for count in spec.expert_counts if spec else ():
        if count % ep:
            yield KEYS["ep"], f"is {ep}, which does not divide the {count} experts"


def _launch_faults(degrees: Degrees, ranks: int) -> Iterator[Fault]:
    if degrees.ranks != ranks:
        yield (
            KEYS[next(iter(degrees.above_one()), "dp")],
            f"asks for {counted(degrees.ranks, 'rank')} ({degrees}), but this launch has {ranks}; "
            f"{LAUNCHER} starts several",
        )


def _way_out(config: Config, ranks: int, spec: ModelSpec | None, axes: Collection[str]) -> str:
    wanted, wanted_micro = Degrees.of(config), config.global_.micro_batch_size or 1
    splits_model = spec is not None or wanted.ranks > wanted.data_ranks
    candidates = [
        (replace(degrees, ep=ep), micro)
        for factors in factorisations(ranks, 5 if splits_model else 2)
        for virtual in divisors(wanted.virtual)
        if (degrees := replace(Degrees(*factors), virtual=virtual)).pp > 1 or virtual == 1
        if not degrees.beyond(axes)
        if not (spec and any(model_faults(config, spec, degrees, config.model.sequence_parallel)))
        for micro in micro_sizes(config, degrees)
        for ep in expert_degrees(spec, degrees.data_ranks)
    ]
    if not candidates:
        return f"No layout of {counted(ranks, 'rank')} fits this model and its global batch."

    def distance(candidate: tuple[Degrees, int]) -> tuple[float, ...]:
        degrees, micro = candidate
        pairs = zip(astuple(degrees), astuple(wanted), strict=True)
        change = round(sum(abs(math.log(new / old)) for new, old in pairs), 9)
        # Among equals, take the cheapest communication, and a micro-batch that still fits.
        return change, -degrees.dp, degrees.sep, micro > wanted_micro, abs(micro - wanted_micro)

    overrides = " ".join(overrides_for(config, spec, *min(candidates, key=distance)))
    return f"The nearest layout for {counted(ranks, 'rank')} is: -o {overrides}"
