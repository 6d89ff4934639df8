"""GRPO as a run: its rows, rewards, files, resuming and layouts."""

import json
import logging
import math
import os
import signal
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification

from llm import cli
from llm.arguments import DataArgument
from llm.data import load_splits
from llm.errors import InputError, StoppedError
from llm.inference.engine import Engine
from llm.training.rollouts.prompts import Prompts
from llm.training.rollouts.rewards import Replies, TaskReward
from llm.training.rollouts.sampler import Rollout
from tests.support import tiny
from tests.support.post_training import (
    Recorded,
    conversations,
    prompts,
    save,
    talker,
    trainer_for,
    varied,
)
from tests.support.preference import moved
from tests.support.processes import run_on_ranks
from tests.support.stock import with_lora

REWARDS = """
import os

def varied(completion_ids, number, trainer_state, **_):
    if trainer_state.global_step and "FAILS" in os.environ and 0 in number:
        raise KeyError("no such order")
    return [sum(tokens) % 7 / 4 * (n > 1) for tokens, n in zip(completion_ids, number)]
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grpo")
    save(talker(), folder / "model")
    (folder / "rewards.py").write_text(REWARDS)
    tiny.write_rows(folder / "data/train.jsonl", prompts(8)[:6])
    tiny.write_rows(folder / "data/dev.jsonl", prompts(9)[6:])
    return folder


def command(files, out, **keys):
    config = {
        "stage": "grpo",
        "model_name_or_path": files / "model",
        "dataset_name_or_path": files / "data",
        "reward_funcs": f"{files}/rewards.py:varied",
        "output_dir": out,
        "do_train": True,
        "num_generations": 4,
        "per_device_train_batch_size": 12,
        "max_completion_length": 8,
        "max_steps": 4,
        "learning_rate": 0.01,
        "logging_steps": 1,
        "device": "cpu",
        "disable_tqdm": True,
    }
    return ["finetune", *(f"--{key}={value}" for key, value in (config | keys).items())]


def outcome(folder):
    weights = {n: w for file in folder.glob("*.safetensors") for n, w in load_file(file).items()}
    logs = json.loads((folder / "trainer_state.json").read_text())["log_history"]
    rewards = [log.get("reward", log.get("eval_reward")) for log in logs]
    return weights, rewards, "".join(file.read_text() for file in folder.glob("rollouts.jsonl"))


def test_a_failing_reward_names_its_row_and_the_run_resumes_exactly(
    files, tmp_path, monkeypatch, capsys
):
    keys = {"beta": 0.1, "num_iterations": 2, "max_steps": 6, "save_steps": 3}
    assert cli.main(command(files, tmp_path / "whole", **keys)) == 0
    whole, words = outcome(tmp_path / "whole"), command(files, tmp_path / "cut", **keys)
    lines = list(map(json.loads, whole[2].splitlines()))
    assert [line["step"] for line in lines] == [1] * 4 + [3] * 4 + [5] * 4
    assert {"prompt", "completion", "reward", "advantage", "source"} < lines[0].keys()

    monkeypatch.setenv("FAILS", "1")
    assert cli.main(words) == 2
    error = capsys.readouterr().err
    assert "varied failed on" in error and "train.jsonl, line 1, with the reply" in error
    assert "KeyError" in error and "checkpoint-2" in error and "Traceback" not in error
    monkeypatch.delenv("FAILS")
    assert cli.main(words) == 0
    # The third step's checkpoint lies in the middle of a round.
    again = {"resume_from_checkpoint": tmp_path / "whole/checkpoint-3"}
    assert cli.main(command(files, tmp_path / "branch", **keys | again)) == 0
    assert outcome(tmp_path / "cut")[1:] == whole[1:]
    for name in ("cut", "branch"):
        torch.testing.assert_close(outcome(tmp_path / name)[0], whole[0], rtol=0, atol=0)


DISTILL = {"stage": "distill", "lmbda": 1, "beta": 0.5, "sharding": "stage3", "learning_rate": 1}
LAYOUTS = [{"beta": 0.1}, {"sharding": "stage2", "lora": True}, DISTILL]


@pytest.mark.parametrize(
    "layout",
    [
        {"sharding": "stage3", "beta": 0.1},
        {"sharding": "stage3", "fast_path": False},
        *(pytest.param(layout, marks=pytest.mark.thorough) for layout in LAYOUTS),
    ],
    ids=str,
)
def test_two_ranks_learn_what_one_does(layout, files, tmp_path):
    """A step has three prompts, so one group is split between the ranks."""
    keys = {"optim": "sgd", "do_eval": True, "eval_steps": 2, "max_steps": 2} | layout
    if "lmbda" in layout:
        keys["teacher_model_name_or_path"] = save(moved(talker()), tmp_path / "teacher")
    halved = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}
    run_on_ranks(2, command(files, tmp_path / "two", **keys | halved))
    assert cli.main(command(files, tmp_path / "one", **keys)) == 0
    two, one = outcome(tmp_path / "two"), outcome(tmp_path / "one")
    assert two[1:] == one[1:]
    torch.testing.assert_close(two[0], one[0], rtol=0, atol=1e-6)


def test_qlora_is_scored_before_and_after(files, tmp_path):
    (tmp_path / "short.py").write_text(
        "def short(completion_ids, **_): return [-len(tokens) for tokens in completion_ids]"
    )
    keys = {"lora": True, "weight_quantize_algo": "nf4", "max_steps": 4, "learning_rate": 0.03}
    keys |= {"reward_funcs": f"{tmp_path}/short.py:short", "do_eval": True, "eval_steps": 4}
    assert cli.main(command(files, tmp_path / "out", num_generations_eval=4, **keys)) == 0
    results = json.loads((tmp_path / "out/all_results.json").read_text())
    assert results["tuned_reward"] == results["eval_reward"] == -results["eval_loss"]
    assert results["tuned_reward"] != results["base_reward"]


def test_a_dry_run_counts_steps_in_prompts(files, tmp_path, capsys):
    assert cli.main(command(files, tmp_path / "out", dry_run=True, num_iterations=2)) == 0
    assert "1 epochs of 4. A step is 3 prompts with 4 replies each" in capsys.readouterr().out


def test_a_signal_during_sampling_saves_the_last_step(tmp_path, monkeypatch):
    trainer = trainer_for(with_lora(talker()), prompts(), tmp_path, "grpo", max_steps=3)
    params = trainer.post_training.sampler._params

    def interrupting(request):
        if trainer.state.global_step == 1 and not trainer.stop.signal:
            os.kill(os.getpid(), signal.SIGTERM)
        return params(request)

    monkeypatch.setattr(trainer.post_training.sampler, "_params", interrupting)
    with pytest.raises(StoppedError, match="checkpoint-1"):
        trainer.train()


def test_a_function_gets_what_trl_gives_it(tmp_path):
    async def logging(completions, log_extra, log_metric):
        log_extra("size", [len(completion[0]["content"]) for completion in completions])
        log_metric("tried", 3)
        return torch.ones(len(completions))

    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "my lamp"}]
    rows = [{"prompt": chat, "tests": [1, 2]}, {"prompt": chat[1:], "answer": {"a": 1}}]
    trainer = trainer_for(
        talker(), rows, tmp_path, "grpo", reward_funcs=[seen := Recorded(), logging]
    )
    trainer.train()
    (call,) = seen.calls
    first = call["prompts"].index(chat)
    assert (call["tests"][first], call["answer"][first]) == ([1, 2], None)
    assert {"a": 1} in call["answer"] and call["trainer_state"] is trainer.state
    text = tiny.tokenizer().decode(call["completion_ids"][0], skip_special_tokens=True)
    (message,) = call["completions"][0]
    assert message["role"] == "assistant" and text.startswith(message["content"])
    logged = trainer.state.log_history[0]
    assert (logged["tried"], logged["rewards/logging/mean"]) == (3, 1)
    assert logged["reward"] == pytest.approx(1 + sum(varied(call["completion_ids"])) / 8)
    saved = json.loads((tmp_path / "rollouts.jsonl").read_text().split("\n")[0])
    assert saved["size"] == len(saved["completion"])


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (
            lambda number: [math.nan if n == 2 else 0 for n in number],
            "returned nan for data.*row 3",
        ),
        (lambda number: ["1"] * len(number), "returned '1' for"),
        (lambda number: [0.0], "for 12 replies. It must return a list"),
        (lambda solution: solution, "cannot be called: missing a required argument: 'solution'"),
        ("exact_match", "row 1 has no answer"),
    ],
)
def test_a_reward_that_cannot_be_used_is_refused(reward, message, tmp_path):
    with pytest.raises(InputError, match=message):
        trainer_for(talker(), prompts(), tmp_path, "grpo", reward_funcs=[reward]).train()


def test_task_scores_compare_a_reply_with_its_rows_answer(tmp_path):
    trainer_for(
        talker(), prompts(1), tmp_path / "a", "grpo", reward_funcs=[seen := Recorded()]
    ).train()
    replies = seen.calls[0]["completions"]
    answer = max(replies, key=len)
    rows, names = [prompts(1)[0] | {"answer": answer}], ["exact_match", "token_f1", "valid_json"]
    (trainer := trainer_for(talker(), rows, tmp_path / "b", "grpo", reward_funcs=names)).train()
    logged = trainer.state.log_history[0]
    assert logged["rewards/exact_match/mean"] == 0.25 <= logged["rewards/token_f1/mean"]
    with pytest.raises(InputError, match="or remove numeric from reward_funcs"):
        rows[0]["answer"] = "none"
        trainer_for(talker(), rows, tmp_path / "c", "grpo", reward_funcs=["numeric"]).train()


def test_a_reply_that_is_cut_off_while_reasoning_has_no_answer():
    tokenizer, rows = tiny.tokenizer(), [{"prompt": "my lamp<think>", "answer": "7"}]
    split = load_splits(DataArgument(plain_text_prompts=True), tokenizer, data=rows, stage="grpo")
    rollouts = [Rollout([1], "7", False, 0, text) for text in ("it is 7", "5, no</think>7")]
    replies = Replies([Prompts(split["train"])[0]] * 2, rollouts, [], None)
    assert TaskReward("numeric", tokenizer)(replies) == [0, 1]


def test_a_reward_model_scores_as_in_transformers(files, tmp_path):
    config = tiny.model(num_labels=1, pad_token_id=0).config
    judge = AutoModelForSequenceClassification.from_config(config).eval()
    keys = {"reward_funcs": [save(judge, tmp_path / "judge"), seen := Recorded()]}
    rows = [{"messages": row["messages"][:1]} for row in conversations(2)]
    (trainer := trainer_for(talker(), rows, tmp_path / "out", "grpo", **keys)).train()
    chats = map(list.__add__, seen.calls[0]["prompts"], seen.calls[0]["completions"])
    inputs = (tiny.tokenizer().apply_chat_template(chat, return_tensors="pt") for chat in chats)
    expected = torch.cat([judge(**each).logits for each in inputs])
    logged = trainer.state.log_history[0]
    found = logged["rewards/judge/mean"], logged["rewards/judge/std"]
    assert found == pytest.approx((expected.mean().item(), expected.std().item()), abs=1e-6)
    with pytest.raises(InputError, match="is not a reward model"):
        trainer_for(talker(), rows, tmp_path / "no", "grpo", reward_funcs=[str(files / "model")])


def test_paddlenlps_config_trains_with_its_server_on_templated_rows(files, tmp_path, capsys):
    posted = []

    class Server(BaseHTTPRequestHandler):
        def do_POST(self):
            posted.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            answer = {
                "error_code": 0,
                "error_msg": "",
                "score": [*map(len, posted[-1]["response"])],
            }
            self.send_response(200)
            self.end_headers()
            failure = {"error_code": 500, "error_msg": "out of order", "score": [0] * 4}
            self.wfile.write(json.dumps(failure if len(posted) == 2 else answer).encode())

    source = "<|im_start|>user\nmy lamp<|im_end|>\n<|im_start|>assistant\n"
    tiny.write_rows(data := tmp_path / "rows.jsonl", [{"src": source, "tgt": "repairs"}])
    with HTTPServer(("127.0.0.1", 0), Server) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        config = {"rl_algorithm": "grpo", "actor_model_name_or_path": str(files / "model")}
        config |= {"use_rm_server": True, "reward_server": f"http://127.0.0.1:{server.server_port}"}
        config |= {"train_datasets": str(data), "rollout_n": 4, "global_batch_size": 1}
        config |= {"per_device_train_batch_size": 2, "max_dec_len": 4, "max_steps": 2}
        config |= {"do_train": True, "output_dir": str(tmp_path / "out"), "device": "cpu"}
        (file := tmp_path / "config.json").write_text(json.dumps(config))
        statuses = [cli.main(["finetune", str(file)]) for _ in range(2)]
        server.shutdown()
    assert statuses == [2, 0] and "out of order" in capsys.readouterr().err
    assert (posted[0]["src"], posted[0]["tgt"]) == ([source] * 4, ["repairs"] * 4)
    assert posted[1] == posted[2]


USER = {"role": "user", "content": "my lamp"}
REPLY = {"role": "assistant", "content": "7"}


@pytest.mark.parametrize(
    ("row", "answer"),
    [
        ({"prompt": "my lamp"}, None),
        ({"question": "my lamp", "answer": 7}, "7"),
        ({"prompt": [USER], "solution": "7"}, "7"),
        ({"prompt": [USER], "ground_truth": "7"}, "7"),
        ({"messages": [USER], "solution": "7"}, "7"),
        ({"messages": [USER, REPLY]}, "7"),
        ({"src": "my lamp", "tgt": "7"}, "7"),
        ({"prompt": "my lamp", "answers": [{"input": 1}]}, None),
    ],
)
def test_each_kind_of_row_gives_the_templates_prompt(row, answer):
    tokenizer = tiny.tokenizer()
    (prompt,) = Prompts(load_splits(DataArgument(), tokenizer, data=[row], stage="grpo")["train"])
    expected = tokenizer.apply_chat_template([USER], add_generation_prompt=True)["input_ids"]
    assert (prompt.tokens.tolist(), prompt.row.answer) == (expected, answer)


def test_a_prompt_with_the_start_of_a_reply_is_refused():
    with pytest.raises(InputError, match="its prompt ends with a reply"):
        load_splits(
            DataArgument(), tiny.tokenizer(), data=[{"prompt": [USER, REPLY]}], stage="grpo"
        )


@pytest.mark.parametrize(("every", "steps"), [(0, set()), (2, {1, 3})])
def test_save_rollouts_steps_chooses_the_saved_steps(every, steps, files, tmp_path):
    assert cli.main(command(files, tmp_path, save_rollouts_steps=every)) == 0
    assert {json.loads(line)["step"] for line in outcome(tmp_path)[2].splitlines()} == steps


def test_the_sampling_batch_and_the_replies_for_evaluation_follow_their_keys(tmp_path, monkeypatch):
    def engine(runner, batch_size, **options):
        sizes.append(batch_size)
        return Engine(runner, batch_size, **options)

    sizes, reward = [], Recorded()
    monkeypatch.setattr("llm.training.rollouts.sampler.Engine", engine)
    keys = {"reward_funcs": [reward], "rollout_batch_size": 5, "num_generations_eval": 2}
    trainer = trainer_for(talker(), prompts(3), tmp_path, "grpo", dev=prompts(6)[3:], **keys)
    trainer.train()
    assert set(sizes) == {5}
    reward.calls.clear()
    trainer.evaluate()
    assert sum(len(call["completion_ids"]) for call in reward.calls) == 2 * 3


def test_the_dev_split_is_read_once(tmp_path, monkeypatch):
    def counted(examples):
        read.append(len(examples))
        return Prompts(examples)

    def its_number(number, **_):
        return number

    read, dev = [], prompts(3)[1:]
    monkeypatch.setattr("llm.training.rollouts.rewards.Prompts", counted)
    trainer = trainer_for(
        talker(), prompts(1), tmp_path, "grpo", dev=dev, reward_funcs=[its_number]
    )
    # These rows have the dev split's tokens, so its fingerprint would not tell them apart.
    others = [row | {"number": 7} for row in dev]
    rewards = [trainer.evaluate(rows)["eval_reward"] for rows in (None, None, others, None)]
    assert (rewards, read) == ([1.5, 1.5, 7, 1.5], [2, 2])


@pytest.mark.parametrize("is_plain", [False, True])
def test_the_data_line_counts_only_the_prompts_tokens(is_plain, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("llm"), "propagate", True)
    tokenizer, rows = tiny.tokenizer(), [{"prompt": "my lamp", "answer": n} for n in "78"]
    with caplog.at_level("INFO", "llm"):
        load_splits(DataArgument(plain_text_prompts=is_plain), tokenizer, data=rows, stage="grpo")
    chat = tokenizer.apply_chat_template([USER], add_generation_prompt=True)["input_ids"]
    count = len(tokenizer.encode("my lamp") if is_plain else chat)
    assert f"0 dropped; {2 * count} prompt tokens\n" in caplog.text


@pytest.mark.parametrize(
    ("sampling", "key"), [({}, "max_completion_length"), ({"max_new_tokens": 2}, "max_new_tokens")]
)
def test_the_warning_about_cut_off_answers_names_the_key_that_cut_them(sampling, key, tmp_path):
    dev, keys = [{"prompt": "my lamp", "answer": "7"}], {"metrics": "exact_match", "do_eval": True}
    trainer = trainer_for(tiny.model(), prompts(1), tmp_path, "grpo", sampling, dev, **keys)
    trainer.evaluate()
    assert trainer.fallbacks[-1].startswith(f"Some answers reached {key}, ")


@pytest.mark.parametrize("name", ["exact_match", "numeric", "json"])
def test_a_task_score_rewards_any_of_a_rows_answers(name):
    tokenizer, rows = tiny.tokenizer(), [{"prompt": "my lamp", "answers": ["seven", "7", "8"]}]
    split = load_splits(DataArgument(), tokenizer, data=rows, stage="grpo")["train"]
    (reward := TaskReward(name, tokenizer)).check(Prompts(split))
    rollouts = [Rollout([1], text, False, 0, text) for text in "789"]
    assert reward(Replies([Prompts(split)[0]] * 3, rollouts, [], None)) == [1, 1, 0]
    assert not split.account.remarks
