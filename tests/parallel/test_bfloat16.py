"""Each mode in bfloat16 against one process in bfloat16."""

from pathlib import Path

import pytest

from fleetx.verification.comparison import gradient_differences, report_differences
from tests.engine.test_bfloat16 import LORA, MIXED
from tests.parallel.jobs import Case, run_cases
from tests.parallel.test_layouts import GROUPED, MODES, OPTIONS, RUN
from tests.peers import random_model

pytestmark = [pytest.mark.layouts, pytest.mark.usefixtures("bfloat16_on_any_cpu")]

MODELS = {
    "gpt2": RUN,
    "qwen3": [*RUN, *GROUPED, *OPTIONS[1]],
    "lora": [RUN[1], RUN[2], "Model.pretrained=hf", LORA],
}


@pytest.mark.parametrize("model", MODELS)
def test_modes_differ_by_no_more_than_rounding(model):
    random_model("llama", tie_word_embeddings=True)
    run = [*MODELS[model], MIXED]
    run_cases(1, [Case("one", run)])
    run_cases(2, [Case(mode, [*run, *overrides]) for mode, overrides in MODES.items()])
    for mode in MODES:
        runs = Path(mode), Path("one")
        # These add up a token's values in another order, after which a few round the other way.
        reorders = mode in ("mp", "mp-sequence")
        first = [x for x in gradient_differences(*runs, 2**-7) if x.step == 1]
        assert max(x.size for x in first) < (2**-7 if reorders else 1e-5), mode
        assert max(x.size for x in report_differences(*runs, "loss")) < 1e-3, mode
