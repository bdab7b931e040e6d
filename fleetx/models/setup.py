"""Resolves the transformer's sizes and tokenizer, from the `Model` keys and pretrained weights."""

from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path

from fleetx.checkpoint.loading import packing_of
from fleetx.checkpoint.lookup import PRETRAINED, find_weights, resumed_checkpoint
from fleetx.checkpoint.manifest import read_manifest
from fleetx.checkpoint.pretrained import (
    finite,
    open_architecture,
    with_labels,
    with_new_tokens,
    with_vocabulary,
)
from fleetx.checkpoint.source import Pretrained, TensorSource, Without
from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.common.machine import in_units
from fleetx.config import Config
from fleetx.config.data_section import SPLITS, WITH_PROMPTS, SourceConfig
from fleetx.config.fields import value_at
from fleetx.config.model_section import ADDED_TOKENS, ModelConfig
from fleetx.config.parallel import Degrees
from fleetx.config.transformer import check_transformer, transformer_spec
from fleetx.data.tokenizers.base import Tokenizer
from fleetx.distributed.control.plane import ControlPlane
from fleetx.distributed.device import device_memory
from fleetx.distributed.mesh import Layout
from fleetx.distributed.parameters.weight_types import WeightTypes
from fleetx.models.base_model import (
    Base,
    open_named,
    opening,
    stored_base,
    with_base,
    with_pretrained,
    with_sizes_of,
)
from fleetx.models.description import describe_model
from fleetx.models.pruning import as_pruned_in, before_pruning, pruned_for
from fleetx.models.tokenizer import run_tokenizer
from fleetx.models.transformer import Transformer
from fleetx.nn.quantization import add_quantizers
from fleetx.spec.tensor import WEIGHT_SCALE
from fleetx.spec.transformer import SCORE, TransformerSpec

REFERENCE_SCORES = "reference-{}.bin"  # in a checkpoint, by the digest of the examples


@dataclass(frozen=True)
class ModelSetup:
    config: Config  # with the sizes and the tokenizer filled in
    pretrained: Pretrained | None  # None on a resume
    tokenizer: Tokenizer | None
    base: Base | None = None  # of a training run

    @property
    def spec(self) -> TransformerSpec:
        return transformer_spec(self.config)

    def build(self, layout: Layout) -> Transformer:
        keys, spec = self.config.model, self.spec
        model = Transformer(spec, layout, keys.fuse_attn_qkv, keys.use_flash_attn)
        if self.config.quantization:
            add_quantizers(model, spec, self.config.quantization)
        return model

    def as_trained(self) -> "ModelSetup":
        """A QLoRA run with its adapters apart, so that its base stays quantized."""
        if not (self.pretrained and self.pretrained.unmerged):
            return self
        lora, weights = self.pretrained.unmerged
        lora = lora.replace(dropout=0.0, train_embeddings=bool(lora.train_embeddings))
        config = self.config.updated({"Model.lora": lora, "Model.fuse_attn_qkv": True})
        stored = replace(self.pretrained, weights=weights, unmerged=None)
        return replace(self, config=config, pretrained=stored)

    def weight_bytes(self, types: WeightTypes) -> tuple[float, float]:
        """Of the routed experts, and of all else."""
        experts = others = 0.0
        for tensor in self.spec.tensors().values():
            size = tensor.size * types.bytes_each(tensor)
            if tensor.expert is None:
                others += size
            else:
                experts += size
        return experts, others

    def require_room_for_weights(self, layout: Layout, types: WeightTypes | None = None) -> None:
        ranks = layout.mp.size * layout.pp.size
        expert_ranks = ranks * layout.ep.size
        if layout.zero_stage == 3:  # it shards an expert only among the ranks that hold it
            ranks *= layout.sharding.size
            expert_ranks *= layout.of_experts.sharding.size
        lora = self.config.model.lora
        types = types or WeightTypes(packing=packing_of(lora.base_type if lora else None, None))
        experts, others = self.weight_bytes(types)
        needed = others / ranks + experts / expert_ranks
        if needed > (available := device_memory(layout.control)):
            degrees = "mp_degree or ep_degree" if experts else "mp_degree"
            raise InputError(
                f"the weights take {in_units(needed)} per device, and a device has room for "
                f"{in_units(available)}; Distributed.{degrees} divides them among ranks"
            )

    def fitted(self, stored: Pretrained) -> Pretrained:
        """Pretrained weights, pruned if the run is, and with a row for each of its tokens."""
        stored = pruned_for(self.config, stored)
        stored, new = with_vocabulary(stored, self.spec.vocab_size), self.config.model.added_tokens
        return with_new_tokens(stored, self.tokenizer, new) if new and self.tokenizer else stored

    def initial_weights(self) -> TensorSource | None:
        """The pretrained ones, without a head or scales that were made for something else."""
        if (stored := self.base.open() if self.base else self.pretrained) is None:
            return None
        model, wanted, unfit = self.config.model, self.config.quantization, []
        stored = with_labels(self.fitted(stored), model.labels or ())
        has_its_labels = stored.labels in ((), tuple(model.labels or ()))
        is_its_head = stored.classes == model.num_classes and has_its_labels
        if model.num_classes and stored.classes and not is_its_head:
            log.info("the pretrained head has other classes, so a new one is trained")
            unfit.append(SCORE)
        if (made := stored.quantization) and not wanted:
            log.info("the weights come with quantization scales, but are used in float")
        if made and wanted and made.weight_quantize_type != wanted.weight_quantize_type:
            unfit.append(WEIGHT_SCALE)
        return Without(finite(stored).weights, *unfit)

    def describe(self) -> dict[str, str]:
        if self.pretrained:
            return describe_model(self.config, self.pretrained.weights.location)
        note = self.base.note if self.base else None
        return describe_model(self.config, note.location if note else self.config.model.pretrained)


def set_up(
    config: Config, control: ControlPlane, needs_tokenizer: bool, key: str | None = None
) -> ModelSetup:
    """For training, unless `key` is given, which is the one that named the weights to run."""
    if config.model.lora or config.quantization:  # they treat QKV as the one weight that is stored
        config = config.updated({"Model.fuse_attn_qkv": True})
    pretrained = tokenizer = base = None
    for note in config.origins.notes:
        log.info(note)
    if key:
        pretrained = open_named(config.model, control, key)
        # Their type is chosen, and logged, when they are loaded.
        config = with_pretrained(config, replace(pretrained, dtypes=()), key)
    elif config.model.pretrained:
        config, pretrained, base = with_base(config, control)
    config = config if key else _joined_as_the_run_began(config, control)
    model = config.model
    needs_tokenizer |= bool(
        model.added_tokens or model.chat_template or config.engine.sample_prompts
    )
    if needs_tokenizer or model.vocab_size is None or model.tokenizer:
        tokenizer, new, adds_tokens = run_tokenizer(config, control, may_resume=key is None)
        size = max(model.vocab_size or 0, tokenizer.vocab_size)
        model = model.replace(tokenizer=tokenizer.name, vocab_size=size, added_tokens=new or None)
        if key is None:
            model = _as_the_run_began(config.replace(model=model), control, tokenizer, adds_tokens)
    config = config.replace(model=model.replace(ffn_hidden_size=model.inner_size))
    check_transformer(config, Degrees.of(config).ranks)
    setup = ModelSetup(config, None, tokenizer, base)
    return replace(setup, pretrained=pretrained and setup.fitted(pretrained))


def without_weights(config: Config) -> Config:
    """The pretrained model's architecture and tokenizer in its place. It downloads no weights."""
    if not (location := config.model.pretrained):
        return config
    with opening(config.model, PRETRAINED) as heads:
        spec, tokenizer = open_architecture(location, heads)
    spec = before_pruning(config, spec, location)
    return with_sizes_of(config, spec, tokenizer, PRETRAINED).updated({PRETRAINED: None})


def set_up_trained(
    config: Config, control: ControlPlane, classifier: bool | None, needs_tokenizer: bool = True
) -> ModelSetup:
    """For a command that runs stored weights. With `classifier` None, those choose the head."""
    key, location = find_weights(config, control)
    wants_scales = config.compress.quantization.enable
    # LoRA updates come merged into the weights, and quantization follows the weights.
    keys: dict[str, object] = {
        "Model.pretrained": location,
        "Model.revision": config.model.revision if key == PRETRAINED else None,
        "Model.lora": None,
        "Compress.Quantization.enable": None,
    }
    setup = set_up(config.updated(keys), control, needs_tokenizer, key)
    assert setup.pretrained
    config, stored, location = setup.config, setup.pretrained, setup.pretrained.weights.location
    if classifier and not stored.classes:
        raise InputError(f"{key}: {location} has no classifier's head; finetune it first")
    classes, labels = None, None
    if classifier is not False and stored.classes:
        classes, labels = stored.classes, config.model.labels or list(stored.labels) or None
        if labels and len(labels) != classes:
            raise InputError(f"Model.labels has {len(labels)} names, but {location} {classes}")
        stored = replace(stored, labels=tuple(labels or ()))  # the keys may rename them
    lead_in = config.model.lead_in if stored.lead_in is None else stored.lead_in
    config = config.replace(
        model=config.model.replace(num_classes=classes, labels=labels, lead_in=lead_in)
    )
    if wants_scales and not stored.quantization:
        raise InputError(
            f"Compress.Quantization is enabled, but {location} has no scales; train it with that "
            "section first, or pass -o Compress.Quantization.enable=false"
        )
    if stored.quantization and wants_scales is not False:
        keys = {"Compress.Quantization": stored.quantization, "Model.fuse_attn_qkv": True}
        config = config.updated(keys)
    return replace(setup, config=config, pretrained=stored)


def set_up_reference(config: Config, trained: ModelSetup, control: ControlPlane) -> ModelSetup:
    """The reference for the weights that `set_up_trained` found: what their run started from."""
    assert trained.pretrained
    location = trained.pretrained.weights.location
    if any((folder := Path(location)).glob(REFERENCE_SCORES.format("*"))):
        manifest = read_manifest(folder)
        base = stored_base(folder, manifest, config.model.pretrained, control)
        config = trained.config.updated({ADDED_TOKENS: manifest.setting(ADDED_TOKENS)})
        config = as_pruned_in(config, location)
        return replace(trained, config=config, pretrained=None, base=base)
    if not config.model.pretrained or find_weights(config, control)[0] == PRETRAINED:
        raise InputError(
            f"{location} was not trained against a reference model, as DPO is. Name "
            f"it in Engine.save_load.ckpt_dir, and the reference in {PRETRAINED}"
        )
    return replace(trained, pretrained=open_named(config.model, control))


def _as_the_run_began(
    config: Config, control: ControlPlane, tokenizer: Tokenizer, adds_tokens: bool
) -> ModelConfig:
    """Fills in the unset keys whose first values a resume could not find again."""
    model, lora = config.model, config.model.lora
    tells_date = "strftime_now" in str(tokenizer.chat_template) and not model.chat_date
    may_embed = lora and lora.train_embeddings is None
    resumed = resumed_checkpoint(config, control) if tells_date or may_embed else None
    stored = read_manifest(resumed).config if resumed else None
    if tells_date and config.data.train.dataset.rows in WITH_PROMPTS:
        today = control.on_first("the date", lambda: date.today().isoformat())
        model = model.replace(chat_date=value_at(stored, "Model.chat_date") or today)
    if may_embed and (adds_tokens or value_at(stored, "Model.lora.train_embeddings")):
        model = model.updated({"lora.train_embeddings": True})
    return model


def _joined_as_the_run_began(config: Config, control: ControlPlane) -> Config:
    """The config.yaml of an earlier release has a weight of 1 for each of the files it joined."""
    for split in (x for x in SPLITS if getattr(config.data, x)):
        dataset, key = config.data.section(split).dataset, f"Data.{split.title()}.dataset.input_dir"
        sources = dataset.input_dir or []
        is_even = dataset.is_packed and dataset.is_blend and all(x.weight == 1 for x in sources)
        if not is_even or config.engine.save_load.new_data:
            continue
        resumed, joined = resumed_checkpoint(config, control), [{"path": x.path} for x in sources]
        if resumed and read_manifest(resumed).setting(key) == joined:
            log.info(f"{key} stays joined; Engine.save_load.new_data would blend it by weight")
            config = config.updated({key: [SourceConfig(path=x.path) for x in sources]})
    return config
