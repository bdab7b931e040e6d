"""Which kind of rows a user's files hold."""

from pathlib import Path

from fleetx.common.errors import InputError
from fleetx.config import Config
from fleetx.config.data_section import DatasetConfig, RowKind
from fleetx.config.inputs import with_kind_of_rows
from fleetx.config.objective_sections import DISTILLED
from fleetx.config.objectives import FINETUNE
from fleetx.data.pretraining.corpus import choose_corpus, is_text
from fleetx.data.readers import chats
from fleetx.data.readers.delimited import Columns
from fleetx.data.readers.finding import rereadable
from fleetx.data.readers.formats import RECORD_SUFFIXES, Reading, content_suffix
from fleetx.data.readers.prompts import QUESTION_FIELDS, REFERENCE_FIELDS
from fleetx.data.readers.records import open_data


def with_rows_of_data(config: Config, may_be_absent: bool = False) -> Config:
    """For an objective that reads several kinds. `verify` and `plan` need not have the files."""
    if not config.rows_follow_data:
        return config
    dataset, kinds = config.data.train.dataset, list[RowKind]()
    try:
        if dataset.input_dir:
            path, split = dataset.input_dir[0].path, config.data.files_of("train")
            found = choose_corpus(path, dataset, split)
            file = telling_file(found.files)
            kinds = kinds_of_first_row(file, dataset, True) if is_text(found) else ["text"]
    except InputError:
        if not may_be_absent:
            raise
    finetunes = dataset.hold_out or config.model.module == FINETUNE
    usual: RowKind = "chats" if finetunes or kinds else "text"  # whose reader says what is wrong
    return with_kind_of_rows(config, next((x for x in kinds if x in DISTILLED), usual))


def telling_file(files: list[Path]) -> Path:
    return next((x for x in files if content_suffix(x) in RECORD_SUFFIXES), files[0])


def kinds_of_first_row(file: Path, dataset: DatasetConfig, has_rewards: bool) -> list[RowKind]:
    """The most particular first."""
    prompt, text = dataset.prompt_field, dataset.text_field
    columns = Columns(
        one_of=["chosen", *chats.LISTS, "instruction", prompt, text, *QUESTION_FIELDS]
    )
    with open_data(rereadable(file), Reading.of(dataset), columns, may_be_text=True) as opened:
        if opened.format == "text":
            return ["text"]
        if not (first := next(opened.rows(), None)):
            raise InputError(f"{file} has no rows")
    has = chats.Row(*first).find
    is_answered = has(prompt) and has(dataset.response_field, "completion")
    is_asked = has(prompt) or (has(*QUESTION_FIELDS) and not has(text))
    is_checkable = has(*REFERENCE_FIELDS) or dataset.rows == "prompts" or has_rewards
    fits: dict[RowKind, object] = {
        "preferences": has("chosen") and has("rejected"),
        "chats": is_answered or has(*chats.LISTS) or (has("instruction") and not has("chosen")),
        "prompts": is_asked and is_checkable and not (is_answered or has("chosen")),
        "labelled": has(text) and has(dataset.label_field),
        "text": has(text),
    }
    if kinds := [kind for kind, does_fit in fits.items() if does_fit]:
        return kinds
    raise InputError(
        f'{first[0]}: a row has "messages", "{prompt}" and "{dataset.response_field}", "chosen" '
        f'and "rejected", or "{text}", but this one has {", ".join(first[1]) or "no field"}. Name '
        "other fields with -o Data.Train.dataset.prompt_field=NAME, response_field or text_field"
    )
