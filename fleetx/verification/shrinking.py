"""A layout and a run that a laptop can take, with the modes and options of a large one."""

from fleetx.config import Config
from fleetx.config.batches import batch_sizes, with_batch
from fleetx.config.parallel import KEYS, Degrees
from fleetx.config.schema import (
    DistributedConfig,
    EarlyStoppingConfig,
    EngineConfig,
    ScheduleConfig,
)

STEPS, SAVED_STEP = 4, 2
_LEAST_RATE = 1e-3  # so that a wrong update shows in the next gradient
LEAST_EPSILON = 1e-4  # with less, Adam makes whole steps of the rounding errors in tiny gradients


def shrunk(config: Config) -> Config:
    """The model and the data are left to `Module.small_copy`."""
    sections = (("Eval", config.data.eval), ("Test", config.data.test))
    config = config.updated(
        {
            "Global.device": "cpu",
            "Engine": _short_run(config.engine),
            "Optimizer.lr": _visible_rate(config.optimizer.lr),
            "Optimizer.epsilon": max(config.optimizer.epsilon, LEAST_EPSILON),
            "Model.no_recompute_layers": [0] if config.model.no_recompute_layers else [],
            "Profiler.enable": False,
            **{f"Data.{name}.sampler.batch_size": None for name, section in sections if section},
        }
    )
    return _with_small_layout(config)


def in_layout(config: Config, distributed: DistributedConfig, micro: int) -> Config:
    """With the same global batch."""
    return with_batch(
        config.replace(distributed=distributed), batch_sizes(config, "train").whole, micro
    )


def _with_small_layout(config: Config) -> Config:
    given, passes = Degrees.of(config), config.engine.accumulate_steps or 1
    degrees = {name: min(getattr(given, name), 2) for name in KEYS}
    if given.virtual > 1:
        degrees["pp"] = min(given.pp, 3)  # the fewest stages that fleet interleaves
        # As many passes as stages take another schedule.
        passes = degrees["pp"] * (1 if passes == given.pp else 2)
    else:
        passes = min(passes, 2 * degrees["pp"])
    micro = min(config.global_.micro_batch_size or 1, 2)
    count = passes * Degrees(**degrees).data_ranks
    if count % 2:  # two data-parallel ranks have to share the batch after the resume
        count, micro = (count, 2) if given.virtual > 1 else (count + 1, micro)
    config = config.updated({KEYS[name]: degree for name, degree in degrees.items()})
    return with_batch(config, count * micro, micro)


def _short_run(engine: EngineConfig) -> EngineConfig:
    return engine.replace(
        max_steps=STEPS,
        num_train_epochs=STEPS if engine.run_mode == "epoch" else engine.num_train_epochs,
        logging_freq=1,
        eval_freq=STEPS if engine.eval_freq and engine.eval_freq > 0 else -1,
        eval_iters=int(bool(engine.eval_iters)),
        test_iters=int(bool(engine.test_iters)),
        save_load=engine.save_load.replace(save_steps=SAVED_STEP, keep_last=-1, ckpt_dir=None),
        max_time=None,
        early_stopping=EarlyStoppingConfig(),
        **{
            x: getattr(engine, x).replace(enable=False) for x in ("tensorboard", "wandb", "swanlab")
        },
    )


def _visible_rate(rate: ScheduleConfig) -> ScheduleConfig:
    return rate.replace(
        decay_steps=None,
        warmup=rate.warmup and min(rate.warmup, 1 / STEPS),
        decay=rate.decay and 2 / STEPS,
        max_lr=rate.max_lr and max(rate.max_lr, _LEAST_RATE),
        learning_rate=rate.learning_rate and max(rate.learning_rate, _LEAST_RATE),
    )
