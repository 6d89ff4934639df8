"""However a file was saved, it gives the rows of a clean one, or an error that says why not."""

import csv
import gzip
import io
import json
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm.data.formats import json_text, read_lines, read_rows, read_text
from llm.data.formats.rows import MAX_CHARACTERS, SkippedLine
from llm.data.schemas.row_schema import RowSchema
from llm.data.sources.source import Source
from llm.errors import InputError
from tests.support import tiny
from tests.support.resource_limits import run_with_limits
from tests.support.rows import load_path, replies

ROWS = [
    {"prompt": 'Say "hi", twice;\tok?', "completion": "007"},
    {"prompt": "第一行\n第二行, 请回答问题", "completion": "None"},
    {"prompt": "[1] {x}", "completion": "1.50"},
]
GOOD = b'{"src": "a", "tgt": "b"}\n'


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(rows, header=("prompt", "completion"), **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows(
        [header, *(r.values() for r in rows)]
    )
    return text.getvalue()


def parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


TEXTS = {
    "lines.jsonl": lines,
    "lines.csv": lambda rows: "\n \n" + lines(rows).replace("\n", "\n\n\ufeff"),
    "array.txt": lambda rows: json.dumps(rows),
    "array.jsonl": lambda rows: json.dumps(rows, indent=2, ensure_ascii=False),
    "indented.json": lambda rows: "\n".join(json.dumps(row, indent=1) for row in rows),
    "plain.csv": table,
    "tabs.tsv": lambda rows: table(rows, delimiter="\t"),
    "excel.csv": lambda rows: "sep=;\n" + table(rows, delimiter=";", quoting=csv.QUOTE_ALL) + ";\n",
    "titled.csv": lambda rows: "Messages,\n\n" + table(rows, (" Prompt", "COMPLETION ")),
}
SAVES = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "windows": lambda text: text.replace("\n", "\r\n").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.fixture
def load(tmp_path, tokenizer):
    def load(content, name="train.json", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load_path(tmp_path / name, tokenizer, **options)

    return load


@pytest.mark.parametrize("name", TEXTS)
def test_every_way_of_saving_gives_the_same_tokens(load, tokenizer, name):
    clean = load(lines(ROWS))
    assert replies(clean, tokenizer) == [row["completion"] + "<|im_end|>" for row in ROWS]
    for save in SAVES.values():
        assert list(load(save(TEXTS[name](ROWS)), name)) == list(clean)
    assert list(load(SAVES["bom"](TEXTS[name](ROWS)), name, encoding="utf-8")) == list(clean)
    for encoding in ("utf-16", "utf-16-le"):
        content = TEXTS[name](ROWS).encode(encoding)
        assert list(load(content, name, encoding=encoding)) == list(clean)
        with pytest.raises(InputError, match="Set `encoding` to utf-16"):
            load(content, name)


def test_parquet(load):
    assert list(load(parquet(ROWS), "shard.bin")) == list(load(lines(ROWS)))
    with pytest.raises(InputError, match=r"cut.parquet.*Fetch it again"):
        load(parquet(ROWS)[:-9], "cut.parquet")
    with pytest.raises(InputError, match="row 2: `completion` is missing"):
        load(parquet([{"prompt": "a", "completion": x} for x in (1.5, float("nan"))]), "x.parquet")


cells = st.text(
    st.characters(codec="utf-8", exclude_characters="\r\0\ufeff") | st.sampled_from('",;\n\\ [{')
)
rows = st.lists(st.fixed_dictionaries({"prompt": cells, "completion": cells}), min_size=1)


@given(rows, st.sampled_from(list(TEXTS)), st.sampled_from(list(SAVES)), st.integers(1, 40))
def test_any_text_comes_back_as_it_was(tmp_path_factory, rows, name, save, block):
    rows = [{"prompt": f"{r['prompt']}?", "completion": f"{r['completion']}."} for r in rows]
    path = tmp_path_factory.getbasetemp() / name
    path.write_bytes(SAVES[save](TEXTS[name](rows)))
    with mock.patch.object(json_text, "_BLOCK", block):
        found = [row.content for row in Source("", (path,)).rows(None)]
    found = [json_text.parse_json(c) if isinstance(c, str) else c for c in found]
    read = [RowSchema().read(record) for record in found if not isinstance(record, SkippedLine)]
    assert [[m["content"] for m in row.messages] for row in read] == [
        [row["prompt"], row["completion"]] for row in rows
    ]


@given(st.sampled_from(list(TEXTS)), st.integers(0, 200), st.integers(0, 9), st.binary(max_size=3))
def test_a_damaged_file_never_crashes(tmp_path_factory, name, at, lost, noise):
    data, path = TEXTS[name](ROWS).encode(), tmp_path_factory.getbasetemp() / name
    path.write_bytes(data[:at] + noise + data[at + lost :])
    try:
        account = load_path(path, TOKENIZER, skip_bad_rows=True).account
    except InputError as error:
        assert name in str(error)
    else:
        assert account.read == account.kept + sum(account.dropped.values())


TOKENIZER = tiny.tokenizer()


def test_rows_do_not_affect_each_other(load, tokenizer):
    answers = ["1.50", "7", '"007"', "true", "1e3"]
    text = "[" + ",".join(f'{{"Question": "q", "answer": {a}}}' for a in answers) + ","
    text += '{"messages": [{"role": "user", "content": 5}, {"role": "assistant", "content": "z"}]}]'
    found = [reply.removesuffix("<|im_end|>") for reply in replies(load(text), tokenizer)]
    assert found == ["1.50", "7", "007", "true", "1e3", "z"]


@pytest.mark.parametrize("name", ["lines.jsonl", "array.jsonl", "plain.csv"])
def test_gbk_needs_its_name_and_the_error_says_so(load, name):
    with pytest.raises(InputError, match=r"line \d+.*`encoding`.*gbk"):
        load(TEXTS[name](ROWS).encode("gbk"), name)
    clean = list(load(lines(ROWS)))
    assert list(load(TEXTS[name](ROWS).encode("gbk"), name, encoding="gbk")) == clean


def read_in_gbk(path):
    row = next(read_rows(path, "gbk", lambda names: "text" in names)).content
    return row["text"], read_text(path, "gbk"), "".join(read_lines(path, "gbk"))


def test_the_given_encoding_holds_even_if_the_bytes_are_valid_utf8(tmp_path):
    (tmp_path / "a.csv").write_bytes(content := "text\n学校 123".encode("gbk"))
    assert content.decode() == "text\nѧУ 123"  # noqa: RUF001
    found, _ = run_with_limits(read_in_gbk, tmp_path / "a.csv")
    assert found == ("学校 123", "text\n学校 123", "text\n学校 123")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"src": "a", "tgt": ', "not valid JSON"),
        (b'"text"', "JSON object"),
        (b'{"q": "a"}', "no known keys.*It has q.*columns"),
        (b'{"src": "a", "tgt": null, "text": "a"}', "`tgt` is missing"),
        (b'{"src": "a", "tgt": NaN}', "`tgt` is missing"),
        (b'{"src": "a", "tgt": "b", "tgt": "c"}', "'tgt' twice"),
        (b'{"src": "a", "tgt": "b", "TGT": "c"}', "two keys"),
        (b'{"src": ["a"], "tgt": ["b", "c"]}', "1 turns"),
        (b'{"question": ["a", "b"], "answer": ["c", "d"]}', "its own row"),
        (b'{"src": {"b": 1}, "tgt": "a"}', "must be text"),
        (b'{"src": "a", "tgt": "b", "images": ["c.png"]}', "only text"),
        (b'{"src": "\\ud800", "tgt": "b"}', "half of a character"),
        (b'{"messages": [{"role": "user", "content": "a"}]}', "no assistant message"),
        (b'{"messages": [{"role": "judge", "content": "a"}]}', "role 'judge'"),
        (b'{"messages": []}', "no assistant message"),
        (b'{"a":' * 100_000, "nested more than 64"),
        (b'{"src": "a", "tgt": "b", "c": ' + b"[" * 64 + b"]" * 64 + b"}", "nested more than 64"),
        (b'{"src": "' + b"a" * MAX_CHARACTERS, "more than 16,000,000 characters"),
    ],
    ids=range(18),
)
def test_a_bad_row_is_named_or_skipped_and_counted(load, line, message, caplog):
    content = (GOOD + b"\n") * 18 + line + b"\n" + GOOD
    with pytest.raises(InputError, match=rf"(?s)train.json, line 37: .*{message}.*skip_bad_rows"):
        load(content)
    summary = load(content, skip_bad_rows=True).summary()
    assert (summary["rows_read"], summary["rows_kept"], summary["rows_dropped"]) == (
        20,
        19,
        {"bad": 1},
    )
    assert "line 37" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '[\n{"src": "a", "tgt": "b"},\n{"src": "a" "tgt"}]', "line 3: not valid JSON"),
        ("a.json", '[{"src": "a", "tgt": "b"}, {"src": "a"}]', "line 1, row 2: `tgt`"),
        ("a.json", '[{"src": "a", "tgt": "b"},', "cut short"),
        ("a.json", "[" * 100_000, "nested more than"),
        ("a.json", '[{"src": "' + "a" * 2 * MAX_CHARACTERS, "more than 16,000,000"),
        ("a.json", "", "has no rows"),
        ("a.json", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("a.json", gzip.compress(GOOD * 99)[:-12], "damaged"),
        ("a.xlsx", b"PK\x03\x04", "as an Excel workbook.*as CSV"),
        ("a.csv", "q,a\n1,2\n", "no header .*'q,a'.*--columns"),
        ("a.csv", 'src,tgt\n"two\nlines",b\na,b,c\n', "line 4: it has 3 cells"),
        ("a.csv", "src,tgt\na,\n", "line 2: `tgt` is missing or empty"),
        ("a.csv", 'src,tgt\na,"open\nc,d\n', "line 2: a cell opens a quote"),
        ("a.csv", "src,tgt,tgt\na,b,c\n", "two columns"),
        ("a.tsv", 'src\ttgt\na\t"b\nc\td\ne\t15"\n', "joins 3 lines that each look like a row"),
    ],
    ids=range(15),
)
def test_a_file_that_cannot_be_read_says_why(load, name, content, message):
    with pytest.raises(InputError, match=message):
        load(content, name)


@pytest.mark.parametrize(
    ("content", "options", "warning"),
    [
        ('src\ttgt\na\t"b\nc\ne\t15"\n', {}, "may hide other rows"),
        ("src,tgt\n['a'],['b']\n", {}, "look like lists"),
        ("src,,tgt\na,note,b\n", {}, "not read: column_2"),
        ("src,tgt\na,b\n", {"columns": {"system": "sytsem"}}, "no row has: sytsem"),
    ],
)
def test_a_doubtful_reading_is_named(load, caplog, content, options, warning):
    load(content, "a.csv", **options)
    assert warning in caplog.text


def test_tables_as_scripts_write_them(load, tokenizer):
    raw = load('src\ttgt\nq\t"Hello," she said\n', "raw.tsv")
    assert replies(raw, tokenizer) == ['"Hello," she said<|im_end|>']
    assert list(load('src, tgt\na, "b, c"\n', "spaced.csv")) == list(
        load('{"src":"a","tgt":"b, c"}')
    )
    pandas = ",instruction,output,history\n0,c,d,\"[['a', 'b']]\"\n"
    with pytest.raises(InputError, match="`history` is text"):
        load(pandas.replace("', '", "' '"), "numpy.csv")
    assert "a' '" in tokenizer.decode(
        load(pandas.replace("'a'", r"'a\' \''"), "q.csv")[0]["input_ids"]
    )
    assert list(load(pandas, "frame.csv")) == list(load('{"src":["a","c"],"tgt":["b","d"]}'))
    assert list(load('text\na, "b"\n', "one.csv")) == list(load('{"text": "a, \\"b\\""},'))
    assert load("src,tgt\na," + "b" * 200_000, "wide.csv").summary()["tokens"] > 50_000
