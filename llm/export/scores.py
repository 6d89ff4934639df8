"""Measures what quantizing cost: perplexity, KL divergence, generation and benchmarks."""

import math
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from llm.arguments import InferenceArgument, QuantArgument
from llm.arguments.commands.finetune import FinetuneConfig
from llm.data.examples import Example
from llm.evaluation.benchmarks.suite import BenchmarkSuite
from llm.evaluation.inference_runner import InferenceRunner
from llm.evaluation.replies import GENERATED_FILE, ReplyEvaluation, generated_lines
from llm.evaluation.report import Report
from llm.inference.engine import Engine
from llm.inference.loading import InferenceLoader
from llm.objectives.sft import CrossEntropy, perplexity_of
from quantization.driver import LayerwiseDriver

METRIC_PREFIXES = {"dev": "eval", "test": "test"}
# The prefix of the scores that decide whether the export is accepted.
CHECK_PREFIX = "check"
_LARGE_RISE = 0.1
# The tokens whose log-probabilities are held at once.
_CHUNK = 128


def compare_with_source(
    driver: LayerwiseDriver, scored: dict[str, list[Example]], replaced_end: tuple[int, int] | None
) -> dict[str, float]:
    """Metrics named as in fine-tuning's evaluation. The float model's start with `float_`.

    `kl` is the mean KL divergence of the export from the float model, in nats for each token.
    """
    results: dict[str, float] = {}
    with closing(driver.logits()) as logits:
        for split, examples in scored.items():
            sums = sum(_row_sums(*next(logits), example, replaced_end) for example in examples)
            targets = sum(int(example.supervised[1:].sum()) for example in examples)
            before, after, (kl, agreed) = torch.as_tensor(sums).tolist()
            prefix = METRIC_PREFIXES.get(split, split)
            for start, (loss, hits) in {"float_": before, "": after}.items():
                metrics = CrossEntropy.summarize({"loss": loss, "accuracy": hits}, targets)
                results |= {f"{start}{prefix}_{name}": value for name, value in metrics.items()}
            results[f"{prefix}_kl"] = max(kl, 0.0) / max(targets, 1)  # rounding can go below 0
            results[f"{prefix}_top_token_agreement"] = agreed / max(targets, 1)
    return results


def perplexity_ratio(results: dict[str, float]) -> float | None:
    """The export's perplexity divided by its source's, on the check's rows or else on dev."""
    for prefix in (CHECK_PREFIX, METRIC_PREFIXES["dev"]):
        if f"{prefix}_loss" in results:
            return perplexity_of(results[f"{prefix}_loss"] - results[f"float_{prefix}_loss"])
    return None


def is_within_limit(ratio: float | None, args: QuantArgument) -> bool:
    limit = args.max_perplexity_ratio
    return not limit or (ratio is not None and ratio <= limit)


def rejection_message(ratio: float, args: QuantArgument, folder: Path) -> str:
    enough = f"{math.floor(ratio * 10 + 1) / 10:g}" if ratio < 1000 else "0"
    return (
        f"The export's perplexity is {ratio:.3g} times its source's, and the limit is "
        f"{args.max_perplexity_ratio:g}. {_advice(args)}. The files are kept in {folder}. To "
        f"accept them without quantizing again, add --max_perplexity_ratio {enough} to the same "
        "command."
    )


def large_rise_warning(results: dict[str, float], args: QuantArgument) -> str | None:
    for prefix in (*METRIC_PREFIXES.values(), CHECK_PREFIX):
        before, after = results.get(f"float_{prefix}_ppl", 1), results.get(f"{prefix}_ppl", 1)
        if not after <= before * (1 + _LARGE_RISE):
            return f"Perplexity rose from {before:.4g} to {after:.4g}. {_advice(args)}."
    return None


def whole_model_scores(
    run: FinetuneConfig,
    splits: dict[str, Any],
    benchmarks: BenchmarkSuite | None,
    export: Path,
    staged: Path,
    note: Callable[[str], None],
) -> tuple[dict[str, float], Report | None]:
    """Loads the export, to generate with it and to score the benchmarks."""
    args = run.training
    loader = InferenceLoader(
        InferenceArgument(
            model_name_or_path=str(export.absolute()),
            device=args.device,
            trust_remote_code=run.model.trust_remote_code,
        )
    )
    engine = Engine.of(loader.load(), args.per_device_eval_batch_size, args.fast_path)
    answers = InferenceRunner(engine, loader.tokenizer, quiet=args.disable_tqdm)
    results: dict[str, float] = {}
    for split in [s for s in METRIC_PREFIXES if s in splits and run.data.eval_with_do_generation]:
        result = ReplyEvaluation(splits[split], loader.tokenizer, run.sampling).run(answers, note)
        scores = result.summary["scores"]
        results |= {f"{METRIC_PREFIXES[split]}_{name}": value for name, value in scores.items()}
        if run.data.save_generation_output:
            (staged / GENERATED_FILE).write_text(generated_lines(result), "utf-8")
    if report := benchmarks.run(answers) if benchmarks else None:
        report.write(staged)
        results |= {f"eval_{name}": value for name, value in report.results.items()}
    for fallback in [*engine.runner.fallbacks, *(report.fallbacks if report else ())]:
        note(fallback)
    return results, report


def _row_sums(
    before: Tensor, after: Tensor, example: Example, replaced_end: tuple[int, int] | None
) -> Tensor:
    """[3, 2]: the loss and hits before, the same after, and the KL and the agreeing top tokens."""
    learned = torch.from_numpy(example.supervised[1:]).nonzero()[:, 0].to(before.device)
    next_tokens = torch.from_numpy(example.tokens[1:]).to(before.device).long()
    if replaced_end:
        next_tokens = next_tokens.masked_fill(next_tokens == replaced_end[0], replaced_end[1])
    sums = torch.zeros(3, 2, dtype=torch.float64)
    for places in learned.split(_CHUNK) if len(learned) else ():
        tokens = next_tokens[places]
        logprobs = [logits[places].float().log_softmax(-1) for logits in (before, after)]
        tops = [each.argmax(-1) for each in logprobs]
        rows = [
            (F.nll_loss(each, tokens, reduction="sum"), (top == tokens).sum())
            for each, top in zip(logprobs, tops, strict=True)
        ]
        # A model may rule a token out altogether, and -inf minus -inf is not a number.
        exact, rounded = (each.clamp_(min=-1e4) for each in logprobs)
        kl = F.kl_div(rounded, exact, reduction="sum", log_target=True)
        sums += torch.tensor([*rows, (kl, (tops[0] == tops[1]).sum())])
    return sums


def _advice(args: QuantArgument) -> str:
    if args.do_qat:
        return "More training, or a smaller group_size, would lose less"
    if args.float_type and args.activations and args.bits == 4:
        return f"Set quant_type to {args.quant_type}a16, which rounds only the weights"
    if args.float_type:
        return "Use do_gptq with auto_clip, or name the worst layers in skip_list_names"
    if args.activations == "static":
        return "Set act_quant_method to dynamic"
    if args.activations and not (args.smoothing and args.do_gptq):
        return "Set smooth, smooth_all_linears and do_gptq, as w8a8.json does"
    if args.activations:
        return "Set quant_type to weight_only_int8"
    if not (args.do_gptq and args.auto_clip and args.gptq_correction):
        return "Use do_gptq with auto_clip and gptq_correction, as gptq.json does"
    if args.export_format == "gguf" and args.bits != 8:
        return "A quant_type with more bits would lose less"
    if args.bits == 4:
        return "A smaller group_size, symmetric: false or weight_only_int8 would lose less"
    return "Name the layers with the largest errors in skip_list_names"
