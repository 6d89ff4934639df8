"""Given our arguments, each hook of `transformers.Trainer` works or is refused by name."""

import json
import math

import pytest
import torch
import transformers
from transformers.loss.loss_utils import ForCausalLMLoss

from llm.arguments import DataArgument, TrainingArguments
from llm.data import load_splits
from llm.errors import InputError
from llm.training import SFTTrainer
from tests.support import stock, tiny
from tests.support.rows import chat

ROWS = tiny.token_rows()


@pytest.fixture
def build(tmp_path):
    def trainer(cls=SFTTrainer, model=None, **keywords):
        keys = {"device": "cpu", "max_steps": 1, "save_strategy": "no", "disable_tqdm": True}
        args = TrainingArguments(output_dir=tmp_path, overwrite_output_dir=True, **keys)
        return cls(model or tiny.model(), args, **{"train_dataset": ROWS} | keywords)

    return trainer


@pytest.mark.parametrize(
    "name", ["data_collator", "compute_metrics", "compute_loss_func", "model_init"]
)
def test_a_hook_that_is_passed_or_assigned_is_refused(name, build):
    with pytest.raises(InputError, match=f"would ignore {name}"):
        build(**{name: print})
    trainer = build(**{name: None})
    setattr(trainer, name, print)
    for call in (trainer.train, lambda: trainer.evaluate(ROWS), lambda: trainer.predict(ROWS)):
        with pytest.raises(InputError, match=f"would ignore {name}"):
            call()


def test_every_override_of_the_parents_methods_is_called_or_refused(build):
    called, accepted = set(), set()

    def recording(name):
        def method(self, *args, **kwargs):
            called.add(name)
            return getattr(super(Recorded, self), name)(*args, **kwargs)

        return method

    for name in vars(transformers.Trainer):
        if callable(getattr(transformers.Trainer, name)) and not name.startswith("__"):
            with pytest.raises(InputError) as caught:  # without a model, if not for the hook
                build(type("Custom", (SFTTrainer,), {name: None}), model="none")
            if f"would ignore {name}." not in str(caught.value):
                accepted.add(name)
    assert not accepted & {"prediction_step", "evaluation_loop", "_get_train_sampler"}

    Recorded = type("Recorded", (SFTTrainer,), {name: recording(name) for name in accepted})
    trainer = build(Recorded)
    trainer.train()
    trainer.save_results()
    only_the_user_calls = {
        *("evaluate", "predict", "push_to_hub", "save_model", "save_metrics", "save_state"),
        *("log_metrics", "metrics_format", "remove_callback", "get_num_trainable_parameters"),
        *("get_learning_rates", "get_optimizer_group"),
    }
    assert accepted - called <= only_the_user_calls


def test_a_method_or_data_set_that_is_assigned_later_is_refused(build):
    (trainer := build()).prediction_step = print
    with pytest.raises(InputError, match="would ignore prediction_step"):
        trainer.evaluate(ROWS)
    (trainer := build()).train_dataset = ROWS[:2]
    with pytest.raises(InputError, match="train_dataset was replaced"):
        trainer.train()
    (trainer := build()).model.loss_function = print
    with pytest.raises(InputError, match="loss_function was replaced"):
        trainer.train()


@pytest.mark.parametrize(
    "loss",
    [
        lambda parent, model, inputs: model(**inputs).loss,
        lambda parent, model, inputs: inputs.pop("labels"),
        lambda parent, model, inputs: inputs["labels"],
        lambda parent, model, inputs: parent(model, inputs, return_outputs=True)[1].logits,
    ],
    ids=["call", "pop", "index", "logits"],
)
def test_a_compute_loss_for_padded_batches_is_told_the_way_out(loss, build):
    class Custom(SFTTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return loss(super().compute_loss, model, inputs)

    with pytest.raises(InputError, match=r"Your compute_loss.*transformers\.TrainingArguments"):
        build(Custom).train()


def test_an_overridden_loss_is_also_the_evaluations(build):
    class Doubled(SFTTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return 2 * super().compute_loss(model, inputs, False, num_items_in_batch)

    plain, doubled = build().evaluate(ROWS), build(Doubled).evaluate(ROWS)
    assert doubled["eval_loss"] == pytest.approx(2 * plain["eval_loss"])
    assert doubled["eval_ppl"] == pytest.approx(plain["eval_ppl"])


def z_loss(logits):
    return 0.5 * logits.logsumexp(-1).square().mean()


def with_own_forward(model):
    class WithZLoss(type(model)):
        def forward(self, input_ids=None, labels=None, **keywords):
            outputs = super().forward(input_ids, labels=labels, **keywords)
            if labels is not None:
                outputs.loss = outputs.loss + z_loss(outputs.logits)
            return outputs

    model.__class__ = WithZLoss


def with_loss_function(model):
    model.loss_function = lambda logits, **rest: ForCausalLMLoss(logits, **rest) + z_loss(logits)


def with_hook(model):
    def add(module, inputs, outputs):
        outputs.loss = outputs.loss + z_loss(outputs.logits)

    model.register_forward_hook(add)


@pytest.mark.parametrize(
    ("customize", "family", "lora"),
    [
        (with_own_forward, "llama", False),
        (with_own_forward, "mixtral", True),
        (with_loss_function, "llama", True),
        (with_hook, "qwen2", False),
    ],
)
def test_a_models_own_loss_is_what_is_trained_and_scored(customize, family, lora, tmp_path):
    changes = {"output_router_logits": True} if family == "mixtral" else {}
    customize(model := tiny.model(family, **changes))
    model = stock.with_lora(model) if lora else model
    expected = stock.stock_step(model, ROWS)
    assert expected[0] > 20
    trainer = stock.one_step_trainer(model, ROWS, tmp_path, per_device_eval_batch_size=8)
    stock.assert_same_step(stock.run_step(trainer), expected)
    scores = trainer.evaluate(ROWS)
    assert scores["eval_loss"] == pytest.approx(expected[0], rel=1e-5)
    assert math.log(scores["eval_ppl"]) < 8 and "the loss that it returns" in str(trainer.fallbacks)


def test_token_weighting_is_refused_beside_a_models_own_loss(tmp_path):
    (model := tiny.model()).register_forward_hook(lambda *_: None)
    with pytest.raises(InputError, match="token_weighting cannot change the loss"):
        stock.one_step_trainer(model, ROWS, tmp_path, token_weighting="dft")


def test_rows_of_the_wrong_type_are_named(tmp_path):
    args = TrainingArguments(output_dir=tmp_path, device="cpu")
    with pytest.raises(InputError, match="row 1"):
        SFTTrainer(tiny.model(), args, train_dataset=[1, 2], processing_class=tiny.tokenizer())


def test_packed_rows_with_position_ids_do_not_attend_to_each_other(tmp_path):
    pack = transformers.DataCollatorWithFlattening(return_tensors="np")
    packed = [{k: v[0] for k, v in pack(part).items()} for part in (ROWS[:3], ROWS[3:])]
    trainer = stock.one_step_trainer(tiny.model(), packed, tmp_path, per_device_train_batch_size=8)
    stock.assert_same_step(stock.run_step(trainer), stock.stock_step(tiny.model(), ROWS))


def test_an_optimizers_class_is_used(build):
    trainer = build(optimizer_cls_and_kwargs=(torch.optim.SGD, {"lr": 0.5, "momentum": 0.3}))
    trainer.train()
    assert type(trainer.optimizer) is torch.optim.SGD
    assert trainer.optimizer.defaults["momentum"] == 0.3


@pytest.mark.parametrize(
    "row",
    [
        chat("Where is it?", "In the depot."),
        {"prompt": "Where is it?", "completion": "In the depot."},
        {"prompt": chat("Why?")["messages"], "completion": chat("", "Rain.")["messages"][1:]},
    ],
    ids=["messages", "texts", "turns"],
)
def test_a_dataset_of_text_is_read_as_a_file_would_be(row, build, tokenizer, tmp_path_factory):
    file = tiny.write_rows(tmp_path_factory.mktemp("rows") / "train.jsonl", [row])
    expected = load_splits(DataArgument(dataset_name_or_path=file), tokenizer)["train"]
    data = pytest.importorskip("datasets").Dataset.from_list([row])
    for rows in (data, [row], iter([row])):
        assert list(build(train_dataset=rows, processing_class=tokenizer).train_dataset) == [
            *expected
        ]
    with pytest.raises(InputError, match="Pass processing_class"):
        build(train_dataset=data)
    with pytest.raises(InputError, match="is an IterableDataset"):
        build(train_dataset=data.to_iterable_dataset(), processing_class=tokenizer)


def test_scoring_the_training_rows_keeps_the_runs_own_record(build, tmp_path):
    trainer = build()
    loss = trainer.train().training_loss
    scores = trainer.evaluate(ROWS[:2], metric_key_prefix="train")
    trainer.save_results()
    record = json.loads((tmp_path / "run.json").read_text())
    assert record["results"]["train_loss"] == loss != scores["train_loss"]
    assert record["results"]["train_eval_loss"] == scores["train_loss"]
    assert record["data"]["train"]["examples"] == len(ROWS)
