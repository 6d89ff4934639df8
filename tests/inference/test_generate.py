"""`sculler generate`, on everything that the other commands save."""

import io
import itertools
import json
import re
import shutil
import tracemalloc

import pytest
import torch
from tokenizers import decoders

from llm import cli
from llm.arguments import DataArgument, GenerateArgument, InferenceArgument
from llm.arguments.commands.generate import parse_generate
from llm.data import load_splits
from llm.data.chat.prompts import PromptBuilder
from llm.data.schemas.row_schema import RowSchema
from llm.errors import InputError
from llm.inference import Predictor, Reply, load_pretrained
from tests.inference.test_engine import stock_reply, untied
from tests.support import tiny
from tests.support.tuning import METHODS, QLORA_FORMATS, load_stock, save_base, trained

QUESTION = [{"role": "user", "content": "Where is my parcel?"}]
ROWS = [
    {"src": "Where is it?", "tgt": "Here."},
    {"src": ["One", "Two"], "tgt": ["1", "2"]},
    {"instruction": "Sum up", "input": "a text", "output": "ok"},
    {"instruction": "Say", "context": "a passage", "response": "so"},
    {
        "messages": [
            {"role": "system", "content": "Be brief"},
            *QUESTION,
            {"role": "assistant", "content": "No"},
        ]
    },
    {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Ho"}]},
]


@pytest.fixture(scope="module")
def model_dir(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("untied"), tie_word_embeddings=False)


@pytest.fixture
def run(model_dir, capsys):
    def run(*flags, model=model_dir, status=0):
        capsys.readouterr()
        common = [f"--model_name_or_path={model}"] * bool(model)
        found = cli.main(
            ["generate", *common, "--max_new_tokens=8", "--disable_tqdm", *map(str, flags)]
        )
        printed = capsys.readouterr()
        assert found == status, printed
        return printed

    return run


def stock_text(model, tokenizer, chat=QUESTION):
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    return tokenizer.decode(stock_reply(model, prompt, 8))


def lines(text):
    return [json.loads(line) for line in text.split("\n") if line]


def test_one_prompt_is_printed_with_its_speed(run, tokenizer):
    printed = run("--prompt", QUESTION[0]["content"], "--top_k=1", "--temperature=0.5", "--seed=1")
    assert printed.out == stock_text(untied(), tokenizer) + "\n"
    assert "8 tokens in" in printed.err and "cut at 8 tokens" in printed.err
    assert "temperature (top_k is 1); seed (decoding is greedy)" in printed.err


@pytest.mark.parametrize("method", ["full", "lora", "dora", "prefix", "tokens", "longlora", "int4"])
def test_whatever_was_tuned_answers_as_in_stock_loaders(method, run, model_dir, tmp_path):
    keys = {"lora": True} | QLORA_FORMATS["int4"] if method == "int4" else dict(METHODS[method])
    keys |= {"save_strategy": "steps", "save_steps": 3, "learning_rate": 0.05}
    trainer = trained(model_dir, tmp_path, **keys)
    expected = stock_text(load_stock(tmp_path), trainer.processing_class) + "\n"
    assert expected != run("--prompt", QUESTION[0]["content"]).out
    for folder in (tmp_path, tmp_path / "checkpoint-3"):
        assert run("--prompt", QUESTION[0]["content"], model=folder).out == expected


def test_a_moved_base_can_be_named(run, model_dir, tmp_path):
    trained(shutil.copytree(model_dir, tmp_path / "base"), tmp_path / "out", lora=True)
    expected = run("--prompt=Hi", f"--lora_path={tmp_path}/out", model=None).out
    (tmp_path / "base").rename(tmp_path / "moved")
    assert "which is not here" in run("--prompt=Hi", model=tmp_path / "out", status=2).err
    assert (
        run("--prompt=Hi", f"--lora_path={tmp_path}/out", model=tmp_path / "moved").out == expected
    )


def test_the_tunings_system_prompt_goes_with_the_adapter_and_its_merge(run, job, tokenizer):
    job.run(lora=True, default_system="Route tickets.", save_steps=6)
    merged = job.out.with_name("merged")
    assert cli.main(["merge", f"--lora_path={job.out}", f"--output_dir={merged}"]) == 0
    chat = [{"role": "system", "content": "Route tickets."}, *QUESTION]
    for folder in (job.out, job.out / "checkpoint-6", merged):
        model, own = load_pretrained(InferenceArgument(model_name_or_path=folder))
        (reply,) = Predictor(model, own, GenerateArgument(max_new_tokens=8)).generate([QUESTION])
        assert reply.text == stock_text(load_stock(job.out), tokenizer, chat)
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        assert reply.prompt_tokens == len(prompt)
    assert "As in the model's" not in run("--prompt=Hi", "--default_system=", model=merged).err


@pytest.mark.parametrize("template", [tiny.CHATML, None])
def test_a_prompt_is_what_training_puts_before_the_last_reply(template, tmp_path):
    tokenizer, rows = tiny.tokenizer(template), ROWS if template else ROWS[:4]
    args = DataArgument(dataset_name_or_path=tiny.write_rows(tmp_path / "rows.json", rows))
    args.mask_history, args.default_system = True, template and "Be kind"
    examples = load_splits(args, tokenizer)["train"]
    built = PromptBuilder(examples.tokenizer).build(
        [RowSchema(needs_reply=False).read(row) for row in rows]
    )
    for prompt, example in zip(built, map(examples.example, range(len(rows))), strict=True):
        assert prompt.tokens == example.tokens[: example.supervised.argmax()].tolist()
        assert prompt.reference == tokenizer.decode(example.tokens[example.supervised][:-1])


def test_a_file_is_answered_in_order_with_or_without_replies(run, tokenizer, tmp_path):
    ask = QUESTION[0]["content"]
    unanswered = [{"prompt": ask, "id": 7}, {"src": ask}, {"instruction": ask, "output": ""}]
    unanswered += [{"messages": QUESTION}, {"prompt": QUESTION}]
    rows = [*ROWS, *unanswered, {"text": "Once upon"}]
    file, out = tiny.write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "new/replies.jsonl"
    printed = run("--dataset_name_or_path", file, "--batch_size=3")
    found = lines(printed.out)
    assert [line["input"] for line in found] == rows and "not read: id" in printed.err
    assert [line.get("tgt") for line in found[:7]] == ["Here.", "2", "ok", "so", "No", "Ho", None]
    assert {line["output"] for line in found[6:-1]} == {stock_text(untied(), tokenizer)}
    assert found[-1]["prompt_tokens"] == len(tokenizer.encode("Once upon"))

    flags = ["--dataset_name_or_path", file, "--output_file", out, "--batch_size=1"]
    assert not run(*flags).out and lines(out.read_text()) == found
    assert "overwrite_output_file" in run(*flags, status=2).err
    run(*flags, "--overwrite_output_file", "--max_samples=2")
    assert lines(out.read_text()) == found[:2]
    assert (
        "holds rows.jsonl, which Sculler did not write"
        in run(*flags, "--output_file", file, "--overwrite_output_file", status=2).err
    )


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("p.txt", "\ufeffHé, you\r\n\r\nTwo\r\n".encode(), []),
        ("p.txt", "Hé, you\nTwo".encode("cp1252"), ["--encoding=cp1252"]),
        ("p.csv", 'prompt\n"Hé, you"\nTwo\n'.encode(), []),
        ("p.csv", 'n,q\n1,"Hé, you"\n2,Two\n'.encode(), ['--columns={"prompt": "q"}']),
        ("data/test.json", '[{"question": "Hé, you"}, {"question": "Two"}]'.encode(), []),
    ],
)
def test_other_files_of_prompts(name, content, flags, run, tokenizer, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(content)
    found = lines(run("--dataset_name_or_path", tmp_path / name.split("/")[0], *flags).out)
    chats = ([{"role": "user", "content": text}] for text in ("Hé, you", "Two"))
    assert [line["output"] for line in found] == [stock_text(untied(), tokenizer, c) for c in chats]


def test_a_bad_row_fails_the_file_or_keeps_its_line(run, tmp_path):
    file = tmp_path / "rows.jsonl"
    file.write_text(
        '{"prompt": "a"}\n{"nothing": 1}\n{"prompt": "\\ud83d"}\n{"prompt": " "}\n{"src": "b"}'
    )
    printed = run("--dataset_name_or_path", file, status=2)
    assert "line 2" in printed.err and "skip_bad_rows" in printed.err and not printed.out
    printed = run("--dataset_name_or_path", file, "--skip_bad_rows")
    assert ["error" in line for line in lines(printed.out)] == [False, True, True, True, False]
    assert "bad (3)" in printed.err


@pytest.mark.parametrize("template", [tiny.CHATML, None])
def test_a_long_prompt_is_cut_and_flagged(template, caplog):
    args = GenerateArgument(max_new_tokens=10)
    predictor = Predictor(
        tiny.model("gpt2", n_positions=64), tiny.tokenizer(template), args, long_rows="truncate"
    )
    long, text, short = predictor.generate(["word " * 99, {"text": "word " * 99}, "word"])
    assert (long.prompt_tokens, text.prompt_tokens) == (54, 54) and "2 of 3 prompts" in caplog.text
    assert long.prompt_truncated and text.prompt_truncated and not short.prompt_truncated


def test_a_chat_remembers_until_it_is_cleared(run, tokenizer, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n\nMore\n/clear\nHi\n/exit\nNever\n"))
    chat = [{"role": "user", "content": "Hi"}]
    first = stock_text(untied(), tokenizer, chat)
    chat += [{"role": "assistant", "content": first}, {"role": "user", "content": "More"}]
    assert run().out == f"{first}\n{stock_text(untied(), tokenizer, chat)}\n{first}\n"


@pytest.mark.parametrize("room", ["100KB", "150KB"])
@pytest.mark.parametrize("method", ["full", "dora", "prefix", "int4"])
def test_a_model_that_does_not_fit_is_spread_and_answers_alike(
    method, room, run, model_dir, tmp_path
):
    keys = {"lora": True} | QLORA_FORMATS["int4"] if method == "int4" else METHODS[method]
    trained(model_dir, out := tmp_path / "out", **keys)
    flags = ["--dataset_name_or_path", tiny.write_rows(tmp_path / "rows.json", ROWS * 2)]
    flags += ["--default_system", "Route each ticket to its team. " * 4, "--batch_size=5"]
    spread = run(*flags, f"--max_memory={json.dumps({'cpu': room})}", model=out)
    assert "fetched from disk" in spread.err and spread.out == run(*flags, model=out).out
    assert run(*flags, "--device_map=auto", model=out).out == spread.out


def test_dtype_and_packing_reach_the_model(model_dir):
    keys = {"dtype": "bfloat16", "weight_quantize_algo": "weight_only_int8"}
    model, tokenizer = load_pretrained(InferenceArgument(model_name_or_path=model_dir, **keys))
    assert model.lm_head.weight.dtype == torch.bfloat16
    assert model.model.layers[0].mlp.up_proj.levels.dtype == torch.int8
    assert Predictor(model, tokenizer, GenerateArgument(max_new_tokens=3)).generate("Hi")[0].tokens


def test_a_very_long_system_prompt_and_bad_bytes(run):
    assert (
        "longer than the 2,047 tokens"
        in run("--prompt=Hi", "--default_system", "word " * 2500, status=2).err
    )
    assert "not valid text" in run("--prompt=\udcff", status=2).err


def test_a_reply_keeps_special_tokens_and_a_text_its_first_space():
    model, tokenizer = untied(), tiny.tokenizer()
    backend = tokenizer.backend_tokenizer
    backend.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.Strip(" ", 1)])
    tokens = itertools.cycle([*tokenizer.encode(" my"), 1])
    model.lm_head.register_forward_hook(
        lambda _, __, y: y.index_fill(-1, torch.tensor(next(tokens)), 99)
    )
    args = GenerateArgument(max_new_tokens=len(tokenizer.encode(" my")) + 1)
    found = Predictor(model, tokenizer, args).generate([{"text": "Where is"}, "Where is"])
    assert [reply.text for reply in found] == [" my<|im_start|>", "my<|im_start|>"]


def test_arguments():
    sizes = {"0": "20gb", "1": "1.5 GiB", "cpu": "99"}
    assert InferenceArgument(max_memory=sizes).room == {0: 2 * 10**10, 1: 3 * 2**29, "cpu": 99}

    def sampling(*flags):
        return parse_generate(["--model_name_or_path=a/b", *flags])[2]

    assert sampling().is_greedy and sampling("--temperature=0").is_greedy
    assert sampling("--top_p=0.9").top_k == 0 and sampling("--do_sample").top_k == 50
    assert sampling("--stop", ", \n").stop_strings == [", \n"]
    assert sampling("--stop_strings", "a", "b,").stop_strings == ["a", "b,"]
    assert sampling('--stop_strings=["\\n", "x"]').stop_strings == ["\n", "x"]
    faults = {"--stop=": "empty string", "--num_beams=4": "beam search", "--prompt=": "is empty"}
    faults |= {"--output_file=o": "needs a prompt", '--max_memory={"gpu": 1}': "max_memory has"}
    for flag, fault in faults.items():
        with pytest.raises(InputError, match=fault):
            sampling(flag)


def test_only_a_window_of_a_files_rows_is_in_memory(run, tmp_path, monkeypatch):
    """140 more rows of 20 kB each would add 2.8 MB for every copy that is held."""
    monkeypatch.setattr("llm.inference.predictor._WINDOW_BATCHES", 1)
    monkeypatch.setattr("llm.inference.prompt_file._TOKENIZED_TOGETHER", 8)
    monkeypatch.setattr("llm.outputs.spool._BYTES_IN_MEMORY", 1)
    # The model is the same for any number of rows, and tracing it is slow.
    monkeypatch.setattr("llm.inference.predictor.respond", reply_at_once)
    peaks = []
    for count in (60, 200):
        rows = ({"src": f"Is it {n}?", "notes": f"{n:20}" * 1000} for n in range(count))
        data, out = tiny.write_rows(tmp_path / "rows.jsonl", rows), tmp_path / f"{count}.csv"
        tracemalloc.start()
        try:
            run(f"--dataset_name_or_path={data}", f"--output_file={out}")
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert peaks[1] < peaks[0] + 2**20
    assert re.findall(r"reply (\d+)", out.read_text()) == list(map(str, range(200)))


def reply_at_once(engine, requests, on_done, on_text):
    for number, tokens, _ in reversed(requests):
        on_done(number, Reply(f"reply {number}", [0], "end", len(tokens)))
