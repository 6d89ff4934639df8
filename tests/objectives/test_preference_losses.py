"""Each loss, its gradient and its metrics equal TRL's, or the formula's where TRL has none."""

import copy
import functools

import pytest
import torch
from torch.nn import functional as F
from transformers import AutoModelForSequenceClassification

from llm.arguments.preference import PAIR_LOSSES, WITHOUT_REFERENCE
from llm.objectives.pair_losses import FORMULAS, Pairs
from tests.support import tiny
from tests.support.preference import moved, pairs, preference_trainer, ratings
from tests.support.stock import assert_same_step, gradients, run_step, with_lora

PAIR_METRICS = [f"rewards/{name}" for name in ("chosen", "rejected", "accuracies", "margins")]
PAIR_METRICS += ["logps/chosen", "logps/rejected"]


def trl_trainer(name, model, rows, folder, keys, **options):
    datasets, trl = pytest.importorskip("datasets"), pytest.importorskip("trl")
    if name in ("ORPO", "CPO"):
        trl = pytest.importorskip(f"trl.experimental.{name.lower()}")
    args = getattr(trl, f"{name}Config")(
        output_dir=folder,
        per_device_train_batch_size=len(rows),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
        **keys,
    )
    data, tokenizer = datasets.Dataset.from_list(rows), tiny.tokenizer()
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    trainer = getattr(trl, f"{name}Trainer")
    return trainer(
        model=model, args=args, train_dataset=data, processing_class=tokenizer, **options
    )


def trl_step(trainer):
    trainer.model.train().zero_grad()
    loss = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    metrics = getattr(trainer, "_stored_metrics", None) or trainer._metrics
    return (loss.item(), gradients(trainer.model)), {k: v[-1] for k, v in metrics["train"].items()}


def assert_equals_trl(ours, theirs, names):
    step, metrics = trl_step(theirs)
    assert_same_step(run_step(ours), step)
    logged = ours.state.log_history[0]
    assert {name: logged[name] for name in names} == pytest.approx(
        {n: float(metrics[n]) for n in names}, abs=1e-4
    )


IN_TRL = [
    *({"loss_type": [name]} for name in ("sigmoid", "hinge", "ipo")),
    {"loss_type": ["robust"], "label_smoothing": 0.2, "beta": 0.3},
    {"loss_type": ["sigmoid", "sft"], "loss_weights": [0.7, 0.4], "ld_alpha": 0.3},
    {
        "loss_type": ["sppo_hard", "nca_pair", "bco_pair", "apo_zero", "apo_down", "sigmoid_norm"],
        "loss_weights": [0.01, 2, 3, 4, 5, 6],
    },
]


@pytest.mark.parametrize("keys", IN_TRL, ids=lambda keys: "+".join(keys["loss_type"]))
def test_dpo_equals_trl(keys, tmp_path):
    model = tiny.model()
    theirs = trl_trainer(
        "DPO", moved(model), pairs(), tmp_path, keys, ref_model=copy.deepcopy(model)
    )
    ours = preference_trainer(model, pairs(), tmp_path / "out", "dpo", **keys)
    assert_equals_trl(ours, theirs, PAIR_METRICS)


@pytest.mark.parametrize("loss", ["orpo", "simpo"])
def test_the_losses_without_a_reference_equal_trl(loss, tmp_path):
    model, keys = tiny.model(), {"beta": 0.7}
    cpo = {"loss_type": "simpo", "cpo_alpha": 0, "simpo_gamma": 0.5} if loss == "simpo" else {}
    theirs = trl_trainer("CPO" if cpo else "ORPO", moved(model), pairs(), tmp_path, keys | cpo)
    ours = preference_trainer(model, pairs(), tmp_path / "out", "dpo", loss_type=loss, **keys)
    assert_equals_trl(ours, theirs, PAIR_METRICS + ([] if cpo else ["nll_loss", "log_odds_ratio"]))
    assert not ours.criterion.objective.reference


@pytest.mark.parametrize("loss", ["kto", "apo_zero_unpaired"])
def test_kto_equals_trl(loss, tmp_path):
    # With the two models swapped, the KL estimate has the other sign. One of them is not clamped.
    keys, kls = {"loss_type": loss, "desirable_weight": 1.5, "undesirable_weight": 0.8}, []
    for swaps in (False, True) if loss == "kto" else (False,):
        reference, policy = (
            (moved(tiny.model()), tiny.model()) if swaps else (tiny.model(), moved(tiny.model()))
        )
        theirs = trl_trainer(
            "KTO", policy, ratings(), tmp_path, keys, ref_model=copy.deepcopy(reference)
        )
        rows = theirs.train_dataset.select_columns(["prompt", "completion", "label"]).to_list()
        for row in rows:  # TRL has shuffled them, and added this
            row["completion"] = row["completion"].removesuffix(tiny.tokenizer().eos_token)
        ours = preference_trainer(reference, rows, tmp_path / "out", "kto", moves=False, **keys)
        ours.evaluate(ours.train_dataset)  # scores the reference
        ours.reference.add_run = lambda *run: None
        reference.load_state_dict(policy.state_dict())
        ours.state.log_history.clear()
        assert_equals_trl(
            ours, theirs, ["kl", *(name for name in PAIR_METRICS if "accur" not in name)]
        )
        kls.append(ours.state.log_history[0]["kl"])
    assert loss != "kto" or min(kls) == 0 < max(kls)


def test_the_reward_loss_equals_trl(tmp_path):
    rows = [pair | {"margin": 0.2 * n} for n, pair in enumerate(pairs())]
    config = tiny.model(num_labels=1, pad_token_id=tiny.tokenizer().pad_token_id).config
    model, keys = (
        AutoModelForSequenceClassification.from_config(config),
        {"center_rewards_coefficient": 0.3},
    )
    theirs = trl_trainer("Reward", moved(model), rows, tmp_path, keys)
    model.config.pad_token_id = theirs.model.config.pad_token_id
    ours = preference_trainer(model, rows, tmp_path / "out", "rm", **keys)
    assert_equals_trl(
        ours, theirs, ["accuracy", "margin", "min_reward", "mean_reward", "max_reward"]
    )


def reply_logprobs(model, prompt, reply):
    tokenizer = tiny.tokenizer()
    start, tokens = (
        len(tokenizer.encode(prompt)),
        [*tokenizer.encode(prompt + reply), tokenizer.eos_token_id],
    )
    logits = model(input_ids=torch.tensor([tokens])).logits[0, start - 1 : -1]
    return -F.cross_entropy(logits, torch.tensor(tokens[start:]), reduction="none")


def formula(name, policy, reference, beta=0.1):
    """On lists of each chosen and each rejected reply's token log-probabilities."""

    def sums(sides, reduce=torch.sum):
        return [torch.stack([reduce(reply) for reply in side]) for side in sides]

    def logistic(x):
        return -F.logsigmoid(x)

    (s_w, s_l), (ref_w, ref_l), (mean_w, mean_l) = (
        sums(policy),
        sums(reference),
        sums(policy, torch.mean),
    )
    d_w, d_l = s_w - ref_w, s_l - ref_l
    odds = mean_w - torch.log1p(-mean_w.exp()) - mean_l + torch.log1p(-mean_l.exp())
    if name == "llamafactory":  # LD on the policy alone, and a mean of each reply's mean
        shorter = [min(len(a), len(b)) for a, b in zip(*policy, strict=True)]
        s_w, s_l = (
            torch.stack(
                [r[:n].sum() + 0.3 * r[n:].sum() for r, n in zip(side, shorter, strict=True)]
            )
            for side in policy
        )
        return (logistic(beta * (s_w - ref_w - s_l + ref_l)) - 0.5 * mean_w).mean()
    kl_w, kl_l = d_w.mean().clamp(min=0), d_l.mean().clamp(min=0)
    return {
        "smoothed": 0.8 * logistic(beta * (d_w - d_l)) + 0.2 * logistic(-beta * (d_w - d_l)),
        "dpop": logistic(beta * (d_w - d_l - 5 * F.relu(-d_w))),
        "kto_pair": 1 - torch.sigmoid(beta * torch.cat([d_w - kl_l, kl_w - d_l])),
        "or": logistic(odds) - s_w.sum() / sum(map(len, policy[0])),
        "reference_free": logistic(beta * (s_w - s_l)),
    }[name].mean()


BY_FORMULA = {
    "smoothed": {"label_smoothing": 0.2},
    "dpop": {"loss_type": "dpop", "dpop_lambda": 5},
    "kto_pair": {"loss_type": "kto_pair"},
    "or": {"loss_type": "or", "sft_loss_ratio": 1},
    "reference_free": {"reference_free": True},
    "llamafactory": {
        "ld_alpha": 0.3,
        "ld_reference": False,
        "sft_loss_ratio": 0.5,
        "sft_loss_average": "replies",
    },
}


@pytest.mark.parametrize("name", BY_FORMULA)
def test_the_other_losses_equal_their_formulas_in_any_micro_batches(name, tmp_path):
    model, rows = with_lora(tiny.model()), pairs(6)

    def sides(model):
        return [
            [reply_logprobs(model, row["prompt"], row[key]) for row in rows]
            for key in ("chosen", "rejected")
        ]

    policy = moved(model)
    (loss := formula(name, sides(policy), torch.no_grad()(sides)(model))).backward()
    batching = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}
    ours = preference_trainer(model, rows, tmp_path, "dpo", **BY_FORMULA[name], **batching)
    assert_same_step(run_step(ours), (loss.item(), gradients(policy)))


def test_every_loss_is_compared():
    compared = {name for keys in IN_TRL for name in keys["loss_type"]} | {
        "orpo",
        "simpo",
        *BY_FORMULA,
    }
    assert set(PAIR_LOSSES) <= compared and set(WITHOUT_REFERENCE) <= set(PAIR_LOSSES)


def test_orpo_has_a_finite_gradient_for_a_certain_reply():
    means = torch.tensor([[0.0, -1.0, 0.0], [-1.0, 0.0, 0.0]], requires_grad=True)
    args = type("Args", (), {"beta": 0.1})
    losses = FORMULAS["orpo"](Pairs(means, means, torch.ones(2, 3)), args)
    losses.sum().backward()
    assert losses.isfinite().all() and means.grad.isfinite().all()


@functools.cache
def _rows(stage):
    return ratings(8) if stage == "kto" else pairs(8)


DIVISIONS = [
    {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8},
    {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "fast_path": False},
    {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "recompute": True},
]


@pytest.mark.parametrize("stage", ["dpo", "kto", "rm"])
def test_the_gradient_does_not_depend_on_how_a_step_is_divided(stage, tmp_path):
    keys = {"sft_loss_ratio": 0.5} if stage == "dpo" else {}
    # A system prompt this long is computed once for the whole step.
    data = {"plain_text_prompts": False, "default_system": "Route the ticket, please. " * 12}

    def step(**division):
        model = tiny.model(num_labels=1, pad_token_id=0)
        model = (
            AutoModelForSequenceClassification.from_config(model.config) if stage == "rm" else model
        )
        return run_step(
            preference_trainer(model, _rows(stage), tmp_path, stage, data, **keys, **division)
        )

    whole = step()
    for division in DIVISIONS:
        assert_same_step(step(**division), whole, 3e-5)
