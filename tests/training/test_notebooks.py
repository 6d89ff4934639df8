"""One process, many runs: nothing leaks between them, and a cell can run again."""

import json
import signal

import pytest
import torch
from transformers import AutoTokenizer, TrainerCallback

from llm.arguments import DataArgument, GenerateArgument, ModelArgument, TrainingArguments
from llm.data import load_splits
from llm.errors import InputError, StoppedError
from llm.inference import Predictor
from llm.modeling import load_model, load_tokenizer
from llm.training import SFTTrainer
from tests.support import tiny


class Notebook:
    """The README's program, with its model and tokenizer kept between the cells."""

    def __init__(self, model_dir, data_dir, folder, lora):
        self.folder, self.data_dir = folder, data_dir
        self.model_args = ModelArgument(model_name_or_path=model_dir, lora=lora)
        self.tokenizer = load_tokenizer(self.model_args)
        self.load_model()

    def load_model(self):
        self.model = load_model(self.model_args, self.arguments("out"))

    def arguments(self, name, **keys):
        keys = {"max_steps": 4, "learning_rate": 0.01, "per_device_train_batch_size": 2} | keys
        return TrainingArguments(output_dir=self.folder / name, device="cpu", **keys)

    def splits(self, **keys):
        return load_splits(DataArgument(dataset_name_or_path=self.data_dir, **keys), self.tokenizer)

    def trainer(self, name="out", splits=None, callbacks=None, **keys):
        return SFTTrainer(
            self.model,
            self.arguments(name, **keys),
            train_dataset=(splits or self.splits())["train"],
            processing_class=self.tokenizer,
            callbacks=callbacks,
        )

    def run(self, *args, **keys):
        trainer = self.trainer(*args, **keys)
        trainer.train()
        trainer.save_model()
        trainer.save_results()
        return trainer

    def weights(self):
        return torch.cat([weight.detach().flatten() for weight in self.model.parameters()])

    def record(self, name="out"):
        return json.loads((self.folder / name / "run.json").read_text())


@pytest.fixture(params=[False, True], ids=["full", "lora"])
def notebook(request, model_dir, data_dir, tmp_path):
    return Notebook(model_dir, data_dir, tmp_path, lora=request.param)


class Interrupt(TrainerCallback):
    """Acts once, after the second step."""

    def __init__(self, action):
        self.actions = [action]

    def on_step_end(self, args, state, control, **_):
        if state.global_step == 2 and self.actions:
            self.actions.pop()()


def test_each_run_saves_its_own_template_and_the_shared_tokenizer_keeps_none(notebook):
    before = dict(notebook.tokenizer.init_kwargs)
    pirate = notebook.splits(default_system="Be a pirate.", columns={"prompt": "src"})
    alpaca = notebook.splits(chat_template="sculler:templates/alpaca.jinja")
    plain = notebook.splits()
    for name, splits in {"pirate": pirate, "alpaca": alpaca, "plain": plain}.items():
        notebook.run(name, splits, max_steps=1)
        saved = AutoTokenizer.from_pretrained(notebook.folder / name)
        row = json.loads((notebook.data_dir / "train.json").read_text().splitlines()[0])
        chat = [{"role": "user", "content": row["src"]}]
        prompt = saved.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        assert saved.decode(splits["train"][0]["input_ids"]).startswith(prompt)
        assert (
            ("pirate" in prompt) == ("sculler_columns" in saved.init_kwargs) == (name == "pirate")
        )
        assert ("### Instruction" in prompt) == (name == "alpaca")
    assert notebook.tokenizer.chat_template == tiny.CHATML
    assert notebook.tokenizer.init_kwargs == before


def test_running_a_finished_run_again_changes_nothing(notebook):
    keys = {"save_strategy": "no"} if notebook.model_args.lora else {}
    trainer = notebook.run(**keys)
    weights, record = notebook.weights(), notebook.record()
    assert trainer.train().training_loss == record["results"]["train_loss"]
    notebook.run(**keys)
    assert torch.equal(notebook.weights(), weights)
    again = notebook.record()
    for key in ("status", "model", "execution", "results", "history", "fallbacks"):
        assert again[key] == record[key], key
    assert list(notebook.folder.glob("out/*.safetensors"))


def test_a_checkpoint_never_replaces_weights_that_were_trained_since(notebook):
    notebook.trainer("first").train()
    first = notebook.weights()
    notebook.trainer("second").train()
    second = notebook.weights()
    assert "an earlier run in this process" in notebook.record("second")["fallbacks"][-1]
    with pytest.raises(InputError, match="would replace the weights in memory"):
        notebook.trainer("first").train()
    assert torch.equal(notebook.weights(), second) and not torch.equal(first, second)
    notebook.load_model()
    notebook.trainer("first").train()
    assert torch.equal(notebook.weights(), first)


@pytest.mark.parametrize("rebuilds", [False, True], ids=["same trainer", "new trainer"])
def test_an_interrupted_cell_goes_on_to_the_unbroken_result(rebuilds, notebook):
    notebook.trainer("unbroken").train()
    expected = notebook.weights()
    notebook.load_model()
    callbacks = [Interrupt(lambda: signal.raise_signal(signal.SIGINT))]
    trainer = notebook.trainer(callbacks=callbacks, overwrite_output_dir=not rebuilds)
    with pytest.raises(StoppedError):
        trainer.train()
    (notebook.trainer() if rebuilds else trainer).train()
    assert torch.equal(notebook.weights(), expected)


def test_a_failed_cell_goes_back_to_its_checkpoint_only_on_request(notebook):
    trainer = notebook.trainer(callbacks=[Interrupt(lambda: 1 / 0)], save_steps=1)
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    with pytest.raises(InputError, match="would replace the weights in memory"):
        trainer.train()
    assert trainer.train(resume_from_checkpoint=True).global_step == 4
    weights = notebook.weights()
    notebook.load_model()
    notebook.trainer("unbroken").train()
    assert torch.equal(notebook.weights(), weights)


def test_a_python_runs_record_equals_the_commands(notebook, job):
    job.keys |= {"gradient_accumulation_steps": None, "logging_steps": None, "disable_tqdm": None}
    job.keys |= {"output_dir": (out := notebook.folder / "command"), "evaluation_strategy": "no"}
    job.run(lora=notebook.model_args.lora, max_steps=4, do_eval=True)
    splits = notebook.splits()
    trainer = notebook.trainer(splits=splits, evaluation_strategy="no")
    trainer.train()
    trainer.evaluate(splits["dev"])
    trainer.save_model()
    trainer.save_results()
    ours, commands = notebook.record(), job.record(out)
    for record in (ours, commands):
        del record["arguments"]["output_dir"]
    for key in ("status", "trained", "arguments", "model", "data", "execution", "progress"):
        assert ours[key] == commands[key], key
    assert ours["results"]["eval_loss"] == commands["results"]["eval_loss"]


def test_a_rebuilt_predictor_draws_anew_unless_it_has_a_seed(tokenizer):
    def sample(**keys):
        args = GenerateArgument(temperature=1.0, max_new_tokens=8, **keys)
        return Predictor(tiny.model(), tokenizer, args).generate(["Hi"])[0].tokens

    assert sample() != sample()
    assert sample(seed=42) == sample(seed=42)
