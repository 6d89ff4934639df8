"""Small GRPO and distillation runs on tiny random models."""

from llm.arguments import DataArgument, GenerateArgument, TrainingArguments
from llm.data import load_splits
from llm.training import SFTTrainer
from tests.support import tiny
from tests.support.preference import text

# So many end tokens that a random model's replies have many lengths.
END_TOKENS = list(range(0, tiny.VOCABULARY, 6))


def talker(**changes):
    model = tiny.model(**changes)
    model.generation_config.eos_token_id = END_TOKENS
    return model


def save(model, folder, tokenizer=None):
    model.save_pretrained(folder)
    (tokenizer or tiny.tokenizer()).save_pretrained(folder)
    return str(folder)


def prompts(count=3):
    return [{"prompt": text(n, 12 + 3 * (n % 4)), "number": n} for n in range(count)]


def conversations(count=4):
    turns = ({"user": text(n, 9), "assistant": text(50 + n, 3 + n)} for n in range(count))
    return [{"messages": [{"role": r, "content": c} for r, c in turn.items()]} for turn in turns]


def varied(completion_ids, **_):
    return [sum(tokens) % 7 / 4 for tokens in completion_ids]


class Recorded:
    """A reward that keeps what it was called with."""

    __name__ = "recorded"

    def __init__(self, reward=varied):
        self.reward, self.calls = reward, []

    def __call__(self, **keywords):
        self.calls.append(keywords)
        return self.reward(**keywords)


def trainer_for(model, rows, folder, stage, sampling=None, dev=None, callbacks=(), **keys):
    """By default it takes one step, and leaves the weights as they are."""
    defaults = {"max_steps": 1, "learning_rate": 0, "max_grad_norm": 0, "logging_steps": 1}
    defaults |= {"save_strategy": "no", "device": "cpu", "disable_tqdm": True}
    defaults |= {"per_device_train_batch_size": len(rows)}
    if stage == "grpo":
        defaults |= {"num_generations": 4, "per_device_train_batch_size": 4 * len(rows)}
        defaults |= {"reward_funcs": [varied]}
    if stage == "grpo" or keys.get("lmbda"):
        defaults["max_completion_length"] = 8
    args = TrainingArguments(stage=stage, output_dir=folder, **defaults | keys)
    data = {"train": rows} | ({"dev": dev} if dev else {})
    data_args = DataArgument(plain_text_prompts=stage == "grpo")
    splits = load_splits(data_args, tiny.tokenizer(), data=data, stage=args.data_stage)
    return SFTTrainer(
        model,
        args,
        train_dataset=splits["train"],
        eval_dataset=splits.get("dev"),
        callbacks=callbacks,
        gen_args=GenerateArgument(**sampling or {}),
    )
