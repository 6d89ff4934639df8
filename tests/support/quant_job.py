"""Runs `quant` on tiny models, and loads what it writes."""

import json

import torch

from llm.arguments import InferenceArgument
from llm.inference import load_pretrained
from tests.conftest import Job
from tests.support import tiny

TOKENS = torch.randint(3, tiny.VOCABULARY, (2, 24), generator=torch.Generator().manual_seed(0))
# Widths that every format's readers take.
WIDE = {"hidden_size": 64, "intermediate_size": 96}
INT4 = {"do_ptq": True, "quant_type": "weight_only_int4"}
INT8 = {"do_ptq": True, "quant_type": "weight_only_int8"}
W8A8 = {"do_ptq": True, "act_quant_method": "dynamic"}
BALANCED = dict.fromkeys(("shift", "shift_all_linears", "smooth", "smooth_all_linears"), True)


class QuantJob(Job):
    verb = "quant"

    def __init__(self, model_dir, data_dir, folder, capsys):
        super().__init__(model_dir, data_dir, folder / "out", capsys)
        self.folder, self.count = folder, 0
        training = ("do_train", "gradient_accumulation_steps", "learning_rate", "logging_steps")
        self.keys = {key: value for key, value in self.keys.items() if key not in training}
        self.keys["max_samples"] = 6

    def use(self, model):
        """Makes this the model of the runs that follow."""
        self.keys["model_name_or_path"] = base = self._fresh()
        model.save_pretrained(base)
        tiny.tokenizer().save_pretrained(base)
        return model.eval()

    def export(self, **keys):
        """Runs into a folder of its own, which `out` then is."""
        self.keys["output_dir"] = self.out = self._fresh()
        self.printed = self.run(**keys)
        return self.out

    def config(self):
        return json.loads((self.out / "config.json").read_text())["quantization_config"]

    def _fresh(self):
        self.count += 1
        return self.folder / f"model{self.count}"


def load(folder, **keys):
    args = InferenceArgument(model_name_or_path=str(folder), device="cpu", **keys)
    return load_pretrained(args)[0]


@torch.no_grad()
def logits(model):
    return model(TOKENS).logits.float()


def distance(ours, theirs):
    """The relative error of two models' logits."""
    ours, theirs = (each if torch.is_tensor(each) else logits(each) for each in (ours, theirs))
    return ((ours - theirs).norm() / theirs.norm()).item()


def with_outliers(model):
    """Gives the norms a few large channels, as real models have."""
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "layernorm" in name:
                weight[[3, 17]] *= 30
            elif name.split(".")[-2] in ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"):
                weight[:, [3, 17]] /= 30
    return model
