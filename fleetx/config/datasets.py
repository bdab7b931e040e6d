from fleetx.config.data_section import DATASETS, DatasetConfig


def is_glue(dataset: DatasetConfig) -> bool:
    return dataset.name not in DATASETS.values()
