"""Runs any of the commands into a given folder, for the tests of their outputs."""

import contextlib
import io
import json
import shutil
from pathlib import Path

from llm import cli
from llm.arguments import DataArgument, ModelArgument, TrainingArguments
from llm.data import load_splits
from llm.errors import InputError
from llm.modeling import load_model, load_tokenizer
from llm.outputs import inventory
from llm.training import SFTTrainer
from tests.support.file_events import visible_files

FOLDERS = ["finetune", "pretrain", "merge", "quant", "convert", "eval", "report", "sweep", "python"]
FILES = ["preprocess", "generate"]
COMMANDS = FOLDERS + FILES
# These may always go on with their own, and have no overwrite flag.
REFRESHING = ("report", "sweep")
FLAGS = {"generate": "overwrite_output_file", "preprocess": "overwrite_output"}
# They hold times, speeds or the job's own number.
RECORDS = ("run.json", "all_results.json", "trainer_state.json", inventory.NAME)


def owner(name):
    return "finetune" if name == "python" else name


class Commands:
    """Each command in two variants, whose results differ. `python` is the Python API's trainer."""

    def __init__(self, folder, model, data, corpus):
        self.folder, self.model, self.data, self.corpus = folder, model, data, corpus
        self.adapter, self.quiz = folder / "runs/adapter", folder / "quiz.csv"
        self.quiz.write_text("Why?,a,b,c,d,A\nHow?,a,b,c,d,B\n")
        self.inputs = [model, data, folder / "runs"]
        for variant, name in enumerate(("adapter", "second")):
            assert self.run("finetune", folder / "runs" / name, variant)[0] == 0

    def keys(self, name, out, variant):
        model = {"model_name_or_path": self.model, "disable_tqdm": True}
        training = {"do_train": True, "max_steps": 1, "learning_rate": 0.01 * (variant + 1)}
        training |= {"device": "cpu", "per_device_train_batch_size": 2, "disable_tqdm": True}
        tuning = model | training | {"dataset_name_or_path": self.data, "lora": True}
        sizes = {"num_layers": 1, "hidden_size": 16, "num_attention_heads": 2, "max_seq_length": 8}
        tokenizer = {"tokenizer_name_or_path": self.model}
        scoring = {"task": "arc", "data_path": str(self.quiz)}
        scored = {
            "base": {"model_name_or_path": str(self.model)},
            "stages": "eval",
            "eval": scoring,
        }
        if name == "generate":
            rows = {"dataset_name_or_path": self.data / "test.json", "max_new_tokens": 2 + variant}
            return model | rows | {"output_file": out / "replies.jsonl"}
        if name == "preprocess":
            text = {"input": self.corpus, "workers": 1, "append_eod": bool(variant)}
            return tokenizer | text | {"output_prefix": out / "corpus", "disable_tqdm": True}
        return {"output_dir": out} | {
            "finetune": tuning,
            "pretrain": tokenizer | training | sizes | {"input_dir": self.corpus},
            "merge": {"lora_path": self.adapter, "max_shard_size": [None, 8e-5][variant]},
            "quant": model | {"do_ptq": True, "quant_type": f"weight_only_int{8 - 4 * variant}"},
            "convert": model | {"pipeline_parallel_degree": 1 + variant},
            # A resumed run has other batches, which would change the scores' last digits.
            "eval": model | scoring | {"limit": 1 + variant, "batch_size": 1},
            "report": {"input_dir": self.folder / ["runs/adapter", "runs"][variant]},
            "sweep": scored | {"variants": {f"variant{variant}": {}}},
        }[name]

    def words(self, name, out, variant=0, overwrite=False, **more):
        keys = self.keys(name, out, variant) | more
        if overwrite and name not in REFRESHING:
            keys[FLAGS.get(name, "overwrite_output_dir")] = True
        values = {k: json.dumps(v) if isinstance(v, dict) else v for k, v in keys.items()}
        return [name, *(f"--{key}={value}" for key, value in values.items() if value is not None)]

    def run(self, name, out, variant=0, overwrite=False, **more):
        """Returns the exit status, and all that it printed."""
        printed = io.StringIO()
        with contextlib.redirect_stderr(printed), contextlib.redirect_stdout(printed):
            if name != "python":
                return cli.main(
                    self.words(name, out, variant, overwrite, **more)
                ), printed.getvalue()
            try:
                self.train(self.trainer(out, variant, overwrite))
            except InputError as error:
                return error.exit_code, str(error)
        return 0, printed.getvalue()

    def trainer(self, out, variant=0, overwrite=False, **keys):
        model_args = ModelArgument(model_name_or_path=self.model, lora=True)
        keys |= {"max_steps": 1, "learning_rate": 0.03 + variant / 100, "device": "cpu"}
        args = TrainingArguments(output_dir=out, overwrite_output_dir=overwrite, **keys)
        tokenizer = load_tokenizer(model_args)
        train = load_splits(DataArgument(dataset_name_or_path=self.data), tokenizer, ["train"])
        model = load_model(model_args, args)
        return SFTTrainer(model, args, train_dataset=train["train"], processing_class=tokenizer)

    def train(self, trainer):
        trainer.train()
        trainer.save_model()
        trainer.save_results()

    def result(self, name, out):
        """Puts the first variant's result into `out`. It is made only once."""
        if not (made := self.folder / "results" / name).exists():
            status, printed = self.run(name, made)
            assert status == 0, printed
        return visible_files(shutil.copytree(made, out))


def payload(files):
    """A result without its checkpoints and records."""
    kept = (name for name in files if "checkpoint-" not in name and Path(name).name not in RECORDS)
    return {name: files[name] for name in kept}
