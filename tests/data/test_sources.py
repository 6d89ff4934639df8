"""Where rows come from, and how several data sets become splits."""

import json
from collections import Counter

import datasets
import pytest

from llm.arguments import DataArgument
from llm.data import load_splits
from llm.errors import InputError
from tests.support import tiny
from tests.support.rows import replies


def rows(name, count=2):
    return [{"src": "q", "tgt": f"{name}{number}"} for number in range(count)]


@pytest.fixture
def load(tmp_path, monkeypatch, tokenizer):
    """Gives each split's replies, and leaves the splits themselves in `load.splits`."""
    monkeypatch.chdir(tmp_path)

    def load(name=None, splits=None, **options):
        args = DataArgument(dataset_name_or_path=name, **options)
        load.splits = load_splits(args, tokenizer, splits)
        return {
            split: [reply.removesuffix("<|im_end|>") for reply in replies(examples, tokenizer)]
            for split, examples in load.splits.items()
        }

    return load


@pytest.fixture
def write(tmp_path):
    return lambda path, name, count=2: tiny.write_rows(tmp_path / path, rows(name, count))


@pytest.mark.parametrize(
    "paths",
    [
        ("d/my_train_1.json", "d/my_train_2.json", "d/val.en.json"),
        ("d/train/1.json", "d/train/2.json", "d/dev/x.json"),
        (
            "d/data/train-00000-of-00002.jsonl",
            "d/data/train-00001-of-00002.jsonl",
            "d/data/validation.json",
        ),
    ],
)
def test_folder_layouts(load, write, paths):
    for path, name in zip(paths, "abv", strict=True):
        write(path, name, 1)
    assert load("d") == {"train": ["a0", "b0"], "dev": ["v0"]}


def test_globs_and_folders_without_splits(load, write):
    write("d/b.json", "b", 1), write("d/a[1].json", "a", 1), write("d/.hidden.json", "h")
    assert load("d") == load("d/*.json") == {"train": ["a0", "b0"]}
    assert load("d/a[1].json", ["test"]) == {"test": ["a0"]}
    write("d/train.json", "t", 1)
    with pytest.raises(InputError, match=r"a\[1\]\.json, b\.json would be left out"):
        load("d")
    write("d/train.jsonl", "t")
    with pytest.raises(InputError, match=r"both train\.json and train\.jsonl"):
        load("d")
    with pytest.raises(InputError, match="no such file"):
        load("d/missing")


def test_saved_data_sets(load):
    tables = {name: datasets.Dataset.from_list(rows(name)) for name in ("train", "validation")}
    datasets.DatasetDict(tables).save_to_disk("saved")
    assert load("saved") == {"train": ["train0", "train1"], "dev": ["validation0", "validation1"]}
    assert load("saved/validation") == {"train": ["validation0", "validation1"]}


def test_splits_that_were_saved_one_by_one_with_typed_columns(load):
    kinds = {"train": datasets.ClassLabel(names=["no", "yes"]), "dev": datasets.Value("float32")}
    for split, value in {"train": 1, "dev": 0.1}.items():
        features = datasets.Features(src=datasets.Value("string"), tgt=kinds[split])
        datasets.Dataset.from_list([{"src": "q", "tgt": value}], features).save_to_disk(
            f"d/{split}"
        )
    assert load("d") == {"train": ["yes"], "dev": ["0.1"]}


def test_task_name_picks_a_subfolder(load, write):
    write("repo/easy/train.jsonl", "easy"), write("repo/hard/train.jsonl", "hard")
    assert load("repo", task_name="easy") == {"train": ["easy0", "easy1"]}


def test_llama_factorys_catalog(load, write, tmp_path):
    write("data/plain.json", "p", 10)
    tiny.write_rows(tmp_path / "data/own.json", [{"q": "x", "a": "mapped", "output": "not this"}])
    turns = [{"who": "A", "says": "x"}, {"who": "B", "says": "tagged"}]
    tiny.write_rows(tmp_path / "data/talk/1.json", [{"dialog": turns}])
    tags = {"role_tag": "who", "content_tag": "says", "user_tag": "A", "assistant_tag": "B"}
    entries = {
        "few": {"file_name": "plain.json", "num_samples": 3},
        "own": {"file_name": "own.json", "columns": {"prompt": "q", "response": "a"}},
        "talk": {
            "file_name": "talk",
            "formatting": "sharegpt",
            "columns": {"messages": "dialog"},
            "tags": tags,
        },
        "ranked": {"file_name": "plain.json", "ranking": True},
    }
    (tmp_path / "data/dataset_info.json").write_text(json.dumps(entries))
    found = load(dataset="own,talk", eval_dataset="few", dataset_dir="data")
    assert found["train"] == ["mapped", "tagged"] and len(set(found["dev"])) == 3
    assert load.splits["dev"].summary()["rows_dropped"] == {"not drawn": 7}
    with pytest.raises(InputError, match="Did you mean talk"):
        load(dataset="tolk")
    with pytest.raises(InputError, match="Set stage to dpo"):
        load(dataset="ranked")


def test_val_size_holds_out_the_same_rows_and_all_their_copies(load, tmp_path):
    tiny.write_rows(tmp_path / "a.json", rows("a", 50) * 2)
    tiny.write_rows(tmp_path / "b.json", rows("a", 50)[::-1] * 2)
    found = load("a.json", val_size=0.1)
    assert (len(found["train"]), len(found["dev"])) == (90, 10)
    assert not set(found["train"]) & set(found["dev"])
    assert [split.summary()["rows_read"] for split in load.splits.values()] == [90, 10]
    assert sorted(load("b.json", ["dev"], val_size=10)["dev"]) == sorted(found["dev"])
    with pytest.raises(InputError, match="nothing of a to train on"):
        load("a.json", val_size=100)
    with pytest.raises(InputError, match=r"no dev split.*val_size"):
        load("a.json", ["train", "dev"])


def test_weights_are_shares_and_no_row_is_lost(load, write):
    write("a.json", "a", 30), write("b.json", "b", 4)
    found = load(dataset="a.json,b.json", dataset_weights="3,1")["train"]
    assert Counter(reply[0] for reply in found) == {"a": 30, "b": 10}
    assert sorted(Counter(reply for reply in found if reply[0] == "b").values()) == [2, 2, 3, 3]


def test_general_data_is_blended_into_train_alone(load, write):
    write("own.json", "o", 12), write("general.json", "g", 100)
    found = load(
        "own.json", val_size=2, train_dataset_mix_ds="general.json", train_dataset_mix_ratio=2
    )
    assert Counter(reply[0] for reply in set(found["train"])) == {"o": 10, "g": 20}
    assert [reply[0] for reply in found["dev"]] == ["o", "o"]
    general = load.splits["train"].summary()["data_sets"]["general"]
    assert (general["rows_read"], general["rows_kept"], general["rows_dropped"]) == (
        100,
        20,
        {"not drawn": 80},
    )


def test_each_data_set_gets_its_own_loss(job, write):
    a, b = write("x/dev.json", "a", 3), write("y/dev.json", "longer", 5)
    keys = {"do_train": False, "do_eval": True, "dataset_name_or_path": None}
    assert "x_dev: loss" in job.run(**keys, eval_dataset=f"{a},{b}")
    both = job.record()["results"]
    job.run(**keys, eval_dataset=b, overwrite_output_dir=True)
    assert both["eval_y_dev_loss"] == job.record()["results"]["eval_loss"]
    low, high = sorted([both["eval_x_dev_loss"], both["eval_y_dev_loss"]])
    assert low < both["eval_loss"] < high and both["eval_samples"] == 8


def test_the_model_card_names_no_data_set(job, write):
    a, b = write("patients.json", "a", 3), write("invoices.json", "longer", 5)
    job.run(do_eval=True, eval_dataset=f"{a},{b}", max_steps=1)
    card = (job.out / "README.md").read_text()
    assert "eval_patients_loss" in job.record()["results"]
    assert "eval_loss" in card and "patients" not in card and "invoices" not in card


def test_what_does_not_apply_is_named(load, write, caplog):
    write("d/train.json", "t"), write("d/dev.json", "t", 1)
    load("d", val_size=1, train_dataset_mix_ds="d", template_date="2027-01-31")
    load("d", ["dev"], eval_dataset="d/train.json")
    for words in ("train_dataset_mix_ds (", "val_size (", "template_date does", "not held out"):
        assert words in caplog.text
