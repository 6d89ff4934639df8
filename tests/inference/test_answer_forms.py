"""Labels, JSON schemas, log-probabilities, several samples, and the formats of the output file."""

import csv
import json

import jsonschema
import numpy as np
import openpyxl
import pandas as pd
import pyarrow
import pytest
import torch
from pyarrow import parquet
from transformers import LlamaTokenizer

from llm.arguments import DataArgument, GenerateArgument
from llm.arguments.paths import resolve_path
from llm.data.schemas.row_schema import RowSchema
from llm.data.schemas.saved_columns import save_columns
from llm.errors import InputError
from llm.inference import Predictor
from tests.inference.test_engine import untied
from tests.inference.test_generate import lines, model_dir, run  # noqa: F401
from tests.support import tiny

QUESTIONS = ["Where is my parcel?", "I paid twice", "Hi"]
SCHEMA = {
    "type": "object",
    "properties": {
        "team": {"enum": ["billing", "répairs"]},
        "order": {"type": "integer", "minimum": 100, "maximum": 999},
        "tags": {"type": "array", "items": {"type": "string", "maxLength": 3}, "maxItems": 2},
    },
    "required": ["team", "order", "tags"],
    "additionalProperties": False,
}
THINKING = tiny.CHATML.replace(
    "{{ m.content }}",
    "{% if m.role == 'assistant' %}<think>\n\n</think>\n\n{% endif %}{{ m.content }}",
)


def prompt_of(tokenizer, question):
    chat = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


@torch.no_grad()
def stock_logprobs(model, prompt, reply):
    logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize("template", [tiny.CHATML, THINKING], ids=["plain", "thinking"])
def test_a_labels_probability_is_that_of_the_whole_reply(template, fast_path):
    model, tokenizer, labels = untied(), tiny.tokenizer(template), ["1", "10", "team: billing"]
    predictor = Predictor(model, tokenizer, GenerateArgument(labels=labels), fast_path=fast_path)
    start = "<think>\n\n</think>\n\n" if template == THINKING else ""
    for question, reply in zip(QUESTIONS, predictor.generate(QUESTIONS), strict=True):
        totals = []
        for label in labels:
            tokens = tokenizer.encode(f"{start}{label}<|im_end|>")
            logprobs = stock_logprobs(model, prompt_of(tokenizer, question), tokens)
            totals.append(logprobs[range(len(tokens)), tokens].sum())
        expected = torch.stack(totals).double().log_softmax(0)
        found = torch.tensor(list(reply.label_probabilities.values()), dtype=torch.float64).log()
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
        assert reply.text == labels[expected.argmax()]


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize("sampling", [{}, {"temperature": 2.0, "num_return_sequences": 3}])
def test_even_a_random_model_follows_a_schema(sampling, fast_path, tokenizer):
    args = GenerateArgument(json_schema=SCHEMA, **sampling)
    replies = Predictor(untied(), tokenizer, args, batch_size=4, fast_path=fast_path).generate(
        QUESTIONS
    )
    assert len(replies) == 3 * args.num_return_sequences == len({r.text for r in replies})
    for reply in replies:
        jsonschema.validate(json.loads(reply.text), SCHEMA)
        assert reply.finish_reason == "end"


def test_a_schema_in_a_file_or_in_yaml_and_a_reply_that_is_cut(run, tmp_path):  # noqa: F811
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA), "utf-8-sig")
    printed = run("--prompt=Hi", "--json_schema", tmp_path / "schema.json")
    assert printed.out.lstrip().startswith("{") and "may be incomplete" in printed.err
    (tmp_path / "schema.yaml").write_text("type: integer\nminimum: 5\nmaximum: 5\n")
    assert run("--prompt=Hi", "--json_schema", tmp_path / "schema.yaml").out.strip() == "5"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (['--json_schema={"type": "strin"}'], "not a valid schema at $.type"),
        (['--json_schema={"name": "string"}'], 'has no "type"'),
        (["--json_schema={type"], "not valid JSON"),
        (["--json_schema=absent.json"], "no such file"),
        (['--json_schema={"type": "array", "uniqueItems": true}'], "cannot be enforced"),
        (['--json_schema={"$ref": "other.json"}'], "cannot be enforced"),
        (["--labels=yes"], "two or more"),
        (["--labels=a,b", "--json_schema={}"], "Keep one"),
        (["--num_return_sequences=2"], "Set temperature"),
        (["--output_file=replies.xls"], "does not write that format"),
    ],
)
def test_what_cannot_work_is_refused(flags, message, run):  # noqa: F811
    assert message in run("--prompt=Hi", *flags, status=2).err


def test_log_probabilities_are_the_models_own(tokenizer):
    args = GenerateArgument(top_logprobs=2, temperature=0.5, repetition_penalty=2, max_new_tokens=5)
    replies = Predictor(model := untied(), tokenizer, args).generate(QUESTIONS)
    for question, reply in zip(QUESTIONS, replies, strict=True):
        expected = stock_logprobs(model, prompt_of(tokenizer, question), reply.tokens)
        for entry, token, row in zip(reply.logprobs, reply.tokens, expected, strict=True):
            assert entry["token"] == tokenizer.decode([token])
            assert entry["logprob"] == pytest.approx(row[token].item(), abs=1e-4)
            top = [each["logprob"] for each in entry["top_logprobs"]]
            assert top == pytest.approx(row.topk(2).values.tolist(), abs=1e-4)


def test_each_sample_is_a_row(run, tmp_path):  # noqa: F811
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"src": "a"}, {"oops": 1}, {"src": "b"}])
    flags = ["--num_return_sequences=2", "--temperature=1", "--logprobs"]
    rows = lines(run(f"--dataset_name_or_path={data}", "--skip_bad_rows", *flags).out)
    assert [row.get("sample") for row in rows] == [1, 2, None, 1, 2]
    assert rows[3]["input"] == {"src": "b"} and rows[3]["output"] != rows[4]["output"]
    alone = lines(run("--prompt=a", *flags).out)
    assert [row["logprob"] for row in alone] == pytest.approx([r["logprob"] for r in rows[:2]])


def read_table(file):
    if file.suffix == ".parquet":
        return parquet.read_table(file).to_pylist()
    if file.suffix == ".xlsx":
        sheet = openpyxl.load_workbook(file).active
        assert all(cell.data_type != "f" for row in sheet for cell in row)
        header, *rows = sheet.values
        return [dict(zip(header, row, strict=True)) for row in rows]
    with file.open(encoding="utf-8-sig", newline="") as text:
        return list(csv.DictReader(text, delimiter="\t" if file.suffix == ".tsv" else ","))


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx", ".parquet"])
def test_a_table_has_the_datas_columns_and_its_cells_stay_text(suffix, run, tmp_path):  # noqa: F811
    rows = [
        {"id": "007", "src": "=1+1", "output": "mine", "more": [1]},
        {"id": 10**17 + 1, "src": 'a,"b"\n你好', "more": "\x1b"},
    ]
    data, file = tiny.write_rows(tmp_path / "rows.jsonl", rows), tmp_path / f"out{suffix}"
    flags = [f"--dataset_name_or_path={data}", f"--output_file={file}", "--labels=yes,no"]
    run(*flags)
    first, second = read_table(file)
    assert list(first)[:6] == ["id", "src", "input_output", "more", "output", "probability"]
    assert first["src"] == ("'=1+1" if suffix.endswith("sv") else "=1+1")
    assert (first["id"], second["id"], second["src"]) == ("007", str(10**17 + 1), rows[1]["src"])
    assert float(first["p(yes)"]) + float(first["p(no)"]) == pytest.approx(1)
    assert first[f"p({first['output']})"] == first["probability"] and first["more"] == "[1]"

    assert "overwrite_output_file" in run(*flags, status=2).err
    run(*flags, "--overwrite_output_file")
    file.write_bytes(b"output,error\n1,my own\n")
    assert "did not write" in run(*flags, "--overwrite_output_file", status=2).err


def test_a_json_file_is_one_strict_list(run, tmp_path):  # noqa: F811
    table = pyarrow.table({"src": ["a", "b"], "score": [float("inf"), 1.0]})
    parquet.write_table(table, tmp_path / "rows.parquet")
    flags = [f"--dataset_name_or_path={tmp_path}/rows.parquet", f"--output_file={tmp_path}/o.json"]
    run(*flags)
    run(*flags, "--overwrite_output_file")
    rows = json.loads((tmp_path / "o.json").read_text(), parse_constant=pytest.fail)
    assert [row["input"]["score"] for row in rows] == [None, 1.0]


def test_python_reads_rows_with_the_tuned_columns(tokenizer):
    save_columns(tokenizer, [RowSchema(DataArgument(columns={"prompt": "Body"}).columns)])
    predictor = Predictor(untied(), tokenizer, GenerateArgument(max_new_tokens=3))
    by_column, plain = predictor.generate([{"Body": "Hi", "id": 1}, "Hi"])
    assert by_column == plain
    with pytest.raises(InputError, match="Prompt 1"):
        predictor.generate([{"Other": "Hi"}])


def test_a_schema_with_sentencepieces_spaces_and_with_a_reasoning_template():
    words = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), "▁", "{", "▁{", '"']
    llama = LlamaTokenizer(vocab={word: n for n, word in enumerate(words)}, merges=[("▁", "{")])
    llama.chat_template = resolve_path("sculler:templates/llama2.jinja").read_text()
    for tokenizer, added in ((llama, ""), (tiny.tokenizer(THINKING), "<think>\n\n</think>\n\n")):
        predictor = Predictor(untied(), tokenizer, GenerateArgument(json_schema=SCHEMA))
        (reply,) = predictor.generate(["Hi"])
        jsonschema.validate(json.loads(reply.text), SCHEMA)
        extra = tokenizer.encode(added, add_special_tokens=False)
        assert reply.prompt_tokens == len(prompt_of(tokenizer, "Hi") + extra)


def test_a_predictor_reads_tables_as_training_does():
    predictor = Predictor(tiny.model(), tiny.tokenizer(), GenerateArgument(max_new_tokens=2))
    expected = predictor.generate(["Hi"])
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]
    assert predictor.generate(pd.DataFrame({"messages": [np.array(turns)], 2027: [1]})) == expected
    assert predictor.generate([{"instruction": "Hi", "input": float("nan")}]) == expected
