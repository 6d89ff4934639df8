"""Where a corpus's dev and test text comes from."""

import pytest

LINES = [f"Line {number} of the book goes on and on." for number in range(200)]


def tokens_of(record):
    return {split: data["tokens"] for split, data in record["data"].items()}


@pytest.mark.parametrize(
    "text", ["\n".join(LINES), "Title\n\n" + " ".join(LINES) + "\n\nThe End"], ids=range(2)
)
def test_a_book_is_split_by_its_tokens(pretrain, text, tmp_path):
    (tmp_path / "book.txt").write_text(text)
    pretrain.run(input_dir=tmp_path / "book.txt", do_eval=True, do_predict=True)
    tokens = tokens_of(pretrain.record())
    shares = [tokens[split] / sum(tokens.values()) for split in ("train", "dev", "test")]
    assert shares == pytest.approx([0.9, 0.05, 0.05], abs=0.001)


def test_each_split_may_have_its_own_path(pretrain, tmp_path):
    for name, lines in {"a": LINES[:120], "b": LINES[120:180], "c": LINES[180:]}.items():
        (tmp_path / f"{name}.txt").write_text("\n\n".join(lines))
    keys = {"input_dir": None, "train_data_path": tmp_path / "a.txt", "do_eval": True}
    assert "takes no input_dir or split" in pretrain.run(2, **keys)
    del pretrain.keys["split"]
    assert "Set valid_data_path" in pretrain.run(2, **keys)
    held_out = {"valid_data_path": tmp_path / "b.txt", "test_data_path": tmp_path / "c.txt"}
    pretrain.run(**keys, **held_out, do_predict=True)
    data = pretrain.record()["data"]
    documents = {s: [each["documents"] for each in data[s]["data_sets"].values()] for s in data}
    assert documents == {"train": [120], "dev": [60], "test": [20]}


def test_each_of_several_text_files_is_one_document(pretrain, tmp_path):
    (tmp_path / "notes").mkdir()
    for number in range(4):
        (tmp_path / f"notes/{number}.txt").write_text("\n\n".join(LINES[number::4]))
    for unit, count in {None: 4, "paragraph": 200}.items():
        keys = {"input_dir": tmp_path / "notes", "split": "1", "text_documents": unit}
        pretrain.run(**keys, overwrite_output_dir=True)
        (source,) = pretrain.record()["data"]["train"]["data_sets"].values()
        assert source["documents"] == count
