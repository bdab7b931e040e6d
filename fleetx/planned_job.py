"""What `plan` has to know of a configuration. A GPT that the file describes needs no Paddle."""

from fleetx.common.console import hush_libraries, log
from fleetx.common.errors import InputError
from fleetx.common.machine import hush_paddle_import
from fleetx.config import Config
from fleetx.config.batches import batch_sizes
from fleetx.config.resolve import require_training
from fleetx.config.schema import DistributedConfig
from fleetx.data.batching import Timeline
from fleetx.data.tokenizer import BYTES, GPT2
from fleetx.planner.devices import Device
from fleetx.planner.work import Work

_VOCABULARIES = {GPT2: 50257, "gpt2": 50257, BYTES: 257}


def describe_job(config: Config, device: Device) -> tuple[Work, int | None]:
    """The work and its steps, if those are known. Fills in `config.model`."""
    require_training(config)
    model, dataset, engine = config.model, config.data.train.dataset, config.engine
    if not model.is_built_in:
        raise InputError(f"Model.module is {model.module}, but plan knows only the sizes of GPTs")
    if model.name == "GPT" and not model.pretrained:
        model.vocab_size = model.vocab_size or _VOCABULARIES.get(model.tokenizer or GPT2)
    if model.pretrained or not model.vocab_size:
        _read_architecture(config)
    length = span = dataset.max_seq_len or model.max_position_embeddings
    limits: list[int | None] = [engine.max_steps] if engine.max_steps not in (None, -1) else []
    if engine.run_mode == "epoch":
        try:
            samples, length, span = _read_data(config)
            batch, drop_last = (
                batch_sizes(config, "train").whole,
                config.data.train.sampler.drop_last,
            )
            limits.append(
                Timeline(samples, batch, engine.num_train_epochs, drop_last).steps_left(0)
            )
        except InputError as error:
            log.warning(f"{error}. Taking each sample to have {length} tokens")
    if dataset.is_labelled:
        model.num_classes = model.num_classes or 2
    return Work(config, device, length, span), min(filter(None, limits), default=None)


def _read_architecture(config: Config) -> None:
    hush_paddle_import()
    from fleetx.distributed.control.plane import ControlPlane
    from fleetx.modules.gpt_setup import GPTSetup

    hush_libraries()
    GPTSetup(_alone(config), ControlPlane())


def _read_data(config: Config) -> tuple[int, int, int]:
    """The training samples, their mean length, and that of their examples."""
    hush_paddle_import()
    from fleetx.distributed.layout import Layout
    from fleetx.modules import module_class
    from fleetx.modules.gpt_training import GPTTraining

    hush_libraries()
    alone = _alone(config)
    module = module_class(alone)(alone, Layout())
    samples = module.build_data("train")
    assert isinstance(module, GPTTraining) and samples
    return len(samples), module.sample_length, module.sequence_length


def _alone(config: Config) -> Config:
    """It shares the model's section."""
    return config.model_copy(update={"distributed": DistributedConfig(dp_degree=1)})
