"""By default a row stays whole, text is windowed, and no question or reply is cut."""

import json
import re
import stat

import pytest
from tokenizers.processors import TemplateProcessing

from llm.arguments import DataArgument, GenerateArgument
from llm.arguments.paths import PACKAGE_DIR
from llm.data import load_splits
from llm.data.batching.batches import Collator
from llm.data.batching.steps import EpochSteps, MicroBatcher
from llm.errors import InputError
from llm.inference import Predictor
from llm.training.memory import check
from tests.support import tiny
from tests.support.rows import chat, load_path, replies, spans

# Under the tiny tokenizer, `?` and `!` are a token each.
SHORT = [chat("q", f"a{number}") for number in range(99)]


@pytest.fixture
def load(tmp_path, tokenizer):
    def load(rows, tokenizer=tokenizer, positions=None, **options):
        path = tiny.write_rows(tmp_path / "train.json", rows)
        args = DataArgument(dataset_name_or_path=path, **options)
        return load_splits(args, tokenizer, positions=positions)["train"]

    return load


def with_model(job, tmp_path, positions, **splits):
    tiny.model(max_position_embeddings=positions).save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    for name, rows in splits.items():
        tiny.write_rows(tmp_path / f"data/{name}.json", rows)
    job.keys |= {"model_name_or_path": tmp_path / "model", "max_steps": 1}
    job.keys |= {"dataset_name_or_path": tmp_path / "data"}


@pytest.mark.parametrize("template", [tiny.CHATML, None], ids=["chat", "plain"])
def test_a_row_stays_whole_up_to_the_models_length(load, template):
    tokenizer, row = tiny.tokenizer(template), {"src": "?" * 4000, "tgt": "!" * 3500}
    (example,) = examples = load([row], tokenizer, positions=8192)
    ((before, reply),) = spans(example, tokenizer)
    assert tokenizer.decode(before).count("?") == 4000 and reply.count("!") == 3500
    assert not examples.account.truncated


@pytest.mark.parametrize("template", [tiny.CHATML, None], ids=["chat", "plain"])
@pytest.mark.parametrize("long_rows", [None, "truncate", "balance"])
def test_a_prompt_over_src_length_is_whole_if_the_example_fits(load, template, long_rows):
    tokenizer, rows = tiny.tokenizer(template), [{"src": "?" * 90, "tgt": "!" * 9}]
    cut = load(rows, tokenizer, src_length=20, max_length=128, long_rows=long_rows)
    assert list(cut) == list(load(rows, tokenizer))


@pytest.mark.parametrize("template", [tiny.CHATML, None], ids=["chat", "plain"])
def test_truncate_cuts_no_more_than_it_must(load, template):
    rows, options = [{"src": "?" * 200, "tgt": "!" * 9}], {"src_length": 20, "max_length": 128}
    examples = load(rows, tokenizer := tiny.tokenizer(template), long_rows="truncate", **options)
    assert examples.lengths.tolist() == [128] and replies(examples, tokenizer)[0].count("!") == 9


@pytest.mark.parametrize("has_bos", [False, True])
@pytest.mark.parametrize("options", [{}, {"max_length": 100, "long_rows": "drop"}], ids=str)
def test_text_is_windowed_and_every_token_is_learned_once(load, tokenizer, has_bos, options):
    if has_bos:
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
            single="<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
        )
    text = " ".join(map(str, range(2000)))
    examples = load([{"text": text}], positions=8192, train_on_prompt=True, **options)
    learned = [label for example in examples for label in example["labels"] if label != -100]
    assert learned == [*tokenizer.encode(text)[1:], tokenizer.eos_token_id]
    assert examples.lengths.max() == options.get("max_length", 2048)
    assert all((example["input_ids"][0] == 1) == has_bos for example in examples)
    assert (examples.account.kept, examples.account.truncated) == (1, 0)


@pytest.mark.parametrize("lazy", [False, True])
def test_a_row_whose_last_exchange_is_too_long_is_left_out_up_to_one_in_100(load, lazy):
    def examples(rows, **options):
        found = load(rows, positions=64, lazy=lazy, **options)
        return found.window() if lazy else found

    summary = examples([*SHORT, chat("?" * 99, "a")]).summary()
    assert (summary["rows_kept"], summary["rows_dropped"]) == (99, {"too long": 1})
    assert [place[-8:] for place in summary["rows_too_long"]] == ["line 100"]
    rows = [*SHORT, *[chat("q", "!" * 99)] * 7]
    with pytest.raises(InputError, match=r"7 of 106 rows .* 64 tokens \(line 100.*long_rows"):
        examples(rows)
    assert len(examples(rows, long_rows="drop").summary()["rows_too_long"]) == 7
    assert examples(rows, long_rows="truncate").account.truncated == 7


@pytest.mark.parametrize("flat", [True, False])
@pytest.mark.parametrize("pads", [True, False])
def test_a_row_that_is_longer_than_a_pack_gets_its_own(load, flat, pads):
    examples = load([*SHORT[:9], chat("?" * 3000, "a")], zero_padding=True, pad_to_max_length=pads)
    steps = EpochSteps(examples, MicroBatcher(Collator(examples.args, flat), 1))
    assert sorted(len(pack.members) for pack in steps.items.packs) == [1, 9]
    assert sum(batch.tokens for step in steps for batch in step.batches) == examples.account.tokens


def test_long_rows_do_not_pile_up_in_one_micro_batch(load):
    examples = load([*SHORT[:2], *[chat("?" * 8000, "a")] * 2])
    (step,) = EpochSteps(examples, MicroBatcher(Collator(examples.args, flat=True), 4))
    assert [batch.examples for batch in step.batches] == [2, 2] and step.largest < 8100


def test_the_command_takes_the_models_length_and_says_what_a_score_covers(job, tmp_path):
    dev = [chat("q", "a"), chat("?" * 3000, "a"), chat("?" * 3000, "a", "q", "b")]
    with_model(job, tmp_path, 2400, train=[chat("?" * 2200, "a")], dev=dev)
    job.run(do_eval=True)
    results = json.loads((job.out / "all_results.json").read_text())
    assert (results["eval_rows_too_long"], results["eval_rows_truncated"]) == (1, 1)
    assert results["eval_samples"] == 2
    assert job.record()["data"]["train"]["tokens"] > 2200


def test_an_example_that_would_not_fit_in_memory_stops_the_run(job, tmp_path, monkeypatch):
    with_model(job, tmp_path, 8192, train=[*SHORT, chat("?" * 8000, "a")])
    build = check.MemoryCheck.__init__

    def with_little_room(self, *args, **options):
        build(self, *args, **options)
        self.fixed, self.room = 0, 2**23

    monkeypatch.setattr(check.MemoryCheck, "__init__", with_little_room)
    printed = job.run(status=2)
    assert "line 100 has 8,0" in printed and not (job.out / "run.json").exists()
    fitting = int(re.search(r"Set max_length to (\d+), which fits", printed)[1])
    assert 256 < fitting < 8000
    with_model(job, tmp_path, 8192, train=[*SHORT, chat("?" * (fitting - 30), "a")])
    job.run(max_length=fitting)
    with_model(job, tmp_path, 8192, train=[*SHORT, *SHORT, chat("?" * 8000, "a")])
    assert "line 199 has 8,0" in job.run(status=2, lazy=True, output_dir=tmp_path / "lazy")
    with_model(job, tmp_path, 2**16, train=SHORT, dev=[chat("?" * 30_000, "a")])
    assert "dev.json, line 1 has 30,0" in job.run(2, do_eval=True, output_dir=tmp_path / "dev")


@pytest.mark.parametrize("template", [tiny.CHATML, None], ids=["chat", "plain"])
def test_a_prompt_that_fits_is_whole_and_its_reply_gets_the_rest(template):
    model, tokenizer = tiny.model("gpt2", n_positions=64), tiny.tokenizer(template)
    predictor = Predictor(model, tokenizer, GenerateArgument(max_new_tokens=30))
    history = {"prompt": "?" * 40, "history": [["!" * 40, "a"]]}
    whole, text, shortened = predictor.generate(["?" * 40, {"text": "?" * 60}, history])
    assert not (whole.prompt_truncated or text.prompt_truncated) and shortened.prompt_truncated
    assert shortened.prompt_tokens == whole.prompt_tokens >= 40
    assert (text.prompt_tokens, len(text.tokens)) == (60, 4)
    for prompt in ("?" * 64, {"text": "?" * 64}):
        with pytest.raises(InputError, match=r"longer than the 63 tokens.*long_rows"):
            predictor.generate([prompt])


def test_the_token_cache_is_as_private_as_its_source(tmp_path, tokenizer, token_cache):
    (path := tiny.write_rows(tmp_path / "train.json", SHORT)).chmod(0o600)
    load_path(path, tokenizer)
    (entry,) = token_cache.glob("*/")
    assert {stat.S_IMODE(file.stat().st_mode) for file in entry.iterdir()} == {0o600}
    assert stat.S_IMODE(entry.stat().st_mode) == 0o700


def test_no_shipped_config_restates_a_default_length():
    for file in (PACKAGE_DIR / "config").glob("*/*.json"):
        keys = json.loads(file.read_text())
        assert "src_length" not in keys and keys.get("max_length") != 2048, file
