"""A fixed sample of the sweep over transformers' model types. `--thorough` runs all of it."""

import pytest

from tests.support.model_sweep import DOCS, EQUAL, MODEL_TYPES, NOT_BUILT, REFUSED, sweep

# The families that people tune most, then one for each odd thing that a family may do.
NAMED = ["qwen3_5", "gemma4", "gpt_oss", "glm4_moe_lite", "nemotron_h", "lfm2", "mistral3"]
ODD = [
    "bert",  # a tied bias
    "bart",  # no position ids, so left padding changes its replies
    "glm_moe_dsa",  # each layer hands the next its choice of keys
]


@pytest.mark.parametrize("model_type", NAMED + ODD)
def test_it_equals_stock(model_type, tmp_path):
    if model_type not in MODEL_TYPES:
        pytest.skip("this version of transformers lacks it")
    result = sweep(model_type, tmp_path)
    assert (result["tuning"], result["quantizing"]) == (EQUAL, EQUAL), result


def test_a_model_that_is_not_causal_is_refused(tmp_path):
    result = sweep("cpmant", tmp_path)
    assert result["tuning"] == REFUSED and "not causal" in result["tuning_note"]


def test_the_docs_list_the_sample():
    assert all(f"`{model_type}`" in DOCS.read_text() for model_type in NAMED + ODD)


@pytest.mark.thorough
@pytest.mark.parametrize("model_type", sorted(set(MODEL_TYPES) - {*NAMED, *ODD}))
def test_it_equals_stock_or_is_refused(model_type, tmp_path):
    result = sweep(model_type, tmp_path)
    assert result["tuning"] in (EQUAL, REFUSED, NOT_BUILT), result
