"""Takes a tiny model of every type in transformers through Sculler, and compares with stock code.

    python -m tests.support.model_sweep RESULTS.jsonl [TYPE ...]

Results are appended to the file as they come, and a type that it already has is skipped, unless
it is named. Once it has every type, the table in docs/models.md is rewritten.
"""

import contextlib
import gc
import io
import json
import re
import sys
import tempfile
import traceback
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from peft import PeftModel
from safetensors import safe_open
from torch.nn import functional as F
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from llm import cli
from llm.modeling.structure import unwrap_peft
from tests.support import tiny
from tests.support.tiny_configs import tiny_model

# Vision wrappers that transformers does not list as causal language models.
WRAPPERS = ("lfm2_vl", "llava", "mistral3", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")
MODEL_TYPES = sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *WRAPPERS})
DOCS = Path(__file__).resolve().parents[2] / "docs/models.md"
EQUAL, REFUSED, WRONG, CRASHED = "equal", "refused", "wrong", "crashed"
NOT_BUILT, UNREADABLE = "not built", "not for transformers, as the run says"

# Of unequal lengths, so that a model that leaks through padding or between rows is found out.
_ROWS = [
    ("Is the order late?", "No."),
    ("My card was charged twice, please help.", "We refund it."),
]
_NEW_TOKENS = 3


class RefusedError(Exception):
    pass


class UnreadableError(Exception):
    pass


class Trial:
    """One model in one folder. Each method asserts that a command's result is the stock one."""

    def __init__(self, model, folder):
        self.folder, self.stock_class = Path(folder), type(model)
        self.base, self.tokenizer = self.folder / "base", tiny.tokenizer()
        model.save_pretrained(self.base)
        self.tokenizer.save_pretrained(self.base)
        self.chats = [
            [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
            for prompt, reply in _ROWS
        ]
        self.data = tiny.write_rows(
            self.folder / "rows.jsonl", ({"messages": c} for c in self.chats)
        )
        self.base_loss = self.loss(base := self.load(self.base))
        self.greedy(base, self.chats[0])  # a model that transformers cannot run is not tried

    def load(self, folder):
        model, report = self.stock_class.from_pretrained(folder, output_loading_info=True)
        assert not report["missing_keys"], f"{folder.name} lacks {min(report['missing_keys'])}"
        return model.eval()

    def tokens(self, chat, **options):
        return self.tokenizer.apply_chat_template(chat, return_dict=False, **options)

    @torch.no_grad()
    def loss(self, model):
        """The mean over the replies' tokens, with each row run by itself."""
        losses = []
        for chat in self.chats:
            start = len(self.tokens(chat[:1], add_generation_prompt=True))
            ids = torch.tensor(self.tokens(chat)[:-1])  # the last newline is not learned
            logits = model(input_ids=ids[None], use_cache=False).logits[0, start - 1 : -1]
            losses.append(F.cross_entropy(logits.float(), ids[start:], reduction="none"))
        return torch.cat(losses).mean().item()

    def run(self, command, **keys):
        keys |= {"device": "cpu", "disable_tqdm": True}
        printed = io.StringIO()
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
            status = cli.main([command, *(f"--{key}={value}" for key, value in keys.items())])
        if status:
            message = printed.getvalue().rpartition("error: ")[2].strip()
            raise (RefusedError if status == 2 else RuntimeError)(f"{command}: {message}")
        if "output_dir" in keys:
            return json.loads((keys["output_dir"] / "run.json").read_text())
        return None

    def tune(self):
        """LoRA, a reload in PEFT, a merge and generation. Returns the record of the tuning."""
        adapter, merged = self.folder / "adapter", self.folder / "merged"
        record = self.run(
            "finetune",
            model_name_or_path=self.base,
            dataset_name_or_path=self.data,
            output_dir=adapter,
            do_train=True,
            lora=True,
            max_steps=2,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=1,
            learning_rate=0.02,
            lr_scheduler_type="constant",
            logging_steps=1,
            save_strategy="no",
        )
        first, second = [line["loss"] for line in record["history"] if "loss" in line]
        assert_close("the first step's loss", first, self.base_loss)
        tuned = PeftModel.from_pretrained(self.load(self.base), adapter).eval()
        loss = self.loss(tuned)
        assert loss < second < first, f"the loss is {first}, {second} and, in PEFT, {loss}"

        self.run("merge", lora_path=adapter, output_dir=merged)
        assert tensor_names(merged) == tensor_names(self.base), "the merged tensors' names differ"
        assert_close("the merged model's loss", self.loss(self.load(merged)), loss)

        replies = self.folder / "replies.jsonl"
        self.run(
            "generate",
            lora_path=adapter,
            dataset_name_or_path=self.data,
            output_file=replies,
            max_new_tokens=_NEW_TOKENS,
            do_sample=False,
        )
        found = [json.loads(line)["output"] for line in replies.read_text().splitlines()]
        wanted = [self.greedy(tuned, chat) for chat in self.chats]
        assert found == wanted, f"it generates {found}, and not {wanted}"
        return record

    @torch.no_grad()
    def greedy(self, model, chat):
        """By transformers' own `generate`, on this row alone."""
        prompt = torch.tensor([self.tokens(chat[:1], add_generation_prompt=True)])
        stops = self.tokenizer.convert_tokens_to_ids(["<|endoftext|>", "<|im_end|>"])
        unwrap_peft(model).generation_config = transformers.GenerationConfig(
            max_new_tokens=_NEW_TOKENS, eos_token_id=stops, pad_token_id=0, use_cache=True
        )
        tokens = model.generate(input_ids=prompt, attention_mask=torch.ones_like(prompt))
        return self.tokenizer.decode(tokens[0, prompt.shape[1] :], skip_special_tokens=True)

    def quantize(self, **keys):
        """An 8-bit export, whose scores before and after are those that transformers gives."""
        export = self.folder / "export"
        record = self.run(
            "quant",
            model_name_or_path=self.base,
            dataset_name_or_path=self.data,
            output_dir=export,
            do_eval=True,
            **{"do_ptq": True, "quant_type": "weight_only_int8"} | keys,
        )
        assert_close("the loss before", record["results"]["float_eval_loss"], self.base_loss)
        if "transformers" not in record["quantization"]["readers"]:
            raise UnreadableError(record["fallbacks"])
        if record["quantization"]["format"] == "compressed-tensors":  # others need a GPU's kernels
            with contextlib.redirect_stderr(io.StringIO()):
                loss = self.loss(self.load(export))
            assert_close("the loss after", record["results"]["eval_loss"], loss)
        return record


def assert_close(what, found, wanted):
    assert abs(found - wanted) < 2e-4, f"{what} is {found:.5f}, and not {wanted:.5f}"


def tensor_names(folder):
    files = [safe_open(file, "pt") for file in folder.glob("*.safetensors")]
    return {name for file in files for name in file.keys()}  # noqa: SIM118


def sweep(model_type, folder):
    """One line of the results."""
    try:
        trial = Trial(tiny_model(model_type), folder)
    except Exception as error:
        return {"type": model_type, "tuning": NOT_BUILT, "tuning_note": _short(error)}
    result = {"type": model_type}
    statuses = {RefusedError: REFUSED, UnreadableError: UNREADABLE, AssertionError: WRONG}
    for name, step in (("tuning", trial.tune), ("quantizing", trial.quantize)):
        try:
            record = step()
        except Exception as error:
            result[name] = statuses.get(type(error), CRASHED)
            result[f"{name}_note"] = _short(error).replace(f"{folder}/", "")
            if result[name] == CRASHED:
                traceback.print_exception(error)
        else:
            result[name] = EQUAL
            result.setdefault("batches", record["execution"].get("batches"))
        if "not causal" in result.get("tuning_note", ""):
            break
    return result


def table(results):
    """The types that have the same results share a row."""
    words = {EQUAL: "yes", NOT_BUILT: "not tested: no tiny model could be built"}
    rows = defaultdict(list)
    for result in sorted(results, key=lambda result: result["type"]):
        statuses = (result["tuning"], result.get("batches"), result.get("quantizing"))
        rows[tuple(words.get(each, each or "") for each in statuses)].append(f"`{result['type']}`")
    built = [result["tuning"] for result in results if result["tuning"] != NOT_BUILT]
    yield (
        f"With transformers {transformers.__version__}, LoRA works for {built.count(EQUAL)} of the "
        f"{len(built)} types that could be built.\n"
    )
    yield "| LoRA | Batches | 8-bit export | `model_type` |\n|---|---|---|---|"
    for cells in sorted(rows, key=lambda cells: [(cell != "yes", cell) for cell in cells]):
        yield f"| {' | '.join(cells)} | {', '.join(rows[cells])} |"


def _short(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:400]


def main(file, *named):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    gc.freeze()  # or each collection walks all that torch and transformers have imported
    file = Path(file)
    file.touch()
    results = {line["type"]: line for line in map(json.loads, file.read_text().splitlines())}
    for model_type in named or [each for each in MODEL_TYPES if each not in results]:
        with tempfile.TemporaryDirectory() as folder:
            results[model_type] = result = sweep(model_type, folder)
        with file.open("a") as stream:
            print(json.dumps(result), file=stream)
        print(*result.values(), flush=True)
    if results.keys() >= set(MODEL_TYPES):
        text = "\n".join(table([results[model_type] for model_type in MODEL_TYPES]))
        pattern = r"(?<=RESULTS.jsonl -->\n).*?(?=<!-- end)"
        DOCS.write_text(re.sub(pattern, lambda _: text + "\n\n", DOCS.read_text(), flags=re.DOTALL))


if __name__ == "__main__":
    main(*sys.argv[1:])
