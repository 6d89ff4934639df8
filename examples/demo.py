"""Tunes SmolLM2 with LoRA to route support tickets, shows before and after, and exports it."""

import json
import sys
from pathlib import Path
from typing import Any

import llm
from llm import run_quant
from llm.arguments import DataArgument, GenerateArgument, ModelArgument, TrainingArguments
from llm.data import load_splits
from llm.inference import Predictor
from llm.modeling import load_model, load_tokenizer
from llm.training import SFTTrainer

SAMPLES = Path(llm.__file__).parent / "samples/tickets"
ADAPTER, EXPORT = "checkpoints/demo", "checkpoints/demo_gguf"


def answer(model: Any, tokenizer: Any, ticket: str) -> str:
    (reply,) = Predictor(model, tokenizer, GenerateArgument(max_new_tokens=30)).generate([ticket])
    return " ".join(reply.text.split())


def tune() -> str:
    """Saves the adapter, and returns a summary of what it changed."""
    model_args = ModelArgument(model_name_or_path="HuggingFaceTB/SmolLM2-135M-Instruct", lora=True)
    args = TrainingArguments(
        output_dir=ADAPTER,
        overwrite_output_dir=True,
        num_train_epochs=2,
        learning_rate=2e-3,
        warmup_ratio=0.05,
        logging_steps=8,
        save_strategy="no",
    )
    tokenizer = load_tokenizer(model_args)
    splits = load_splits(DataArgument(dataset_name_or_path=str(SAMPLES)), tokenizer)
    model = load_model(model_args, args)
    trainer = SFTTrainer(model, args, train_dataset=splits["train"], processing_class=tokenizer)
    tokenizer = trainer.processing_class
    held_out = json.loads((SAMPLES / "dev.json").read_text().splitlines()[0])

    before = trainer.evaluate(splits["dev"]), answer(model, tokenizer, held_out["src"])
    trainer.train()
    after = trainer.evaluate(splits["dev"]), answer(model, tokenizer, held_out["src"])
    trainer.save_model()
    trainer.save_results()

    summary = f"\nA held-out ticket: {held_out['src']}\nThe right answer:  {held_out['tgt']}\n"
    for moment, (scores, reply) in {"Before": before, "After": after}.items():
        loss, accuracy = scores["eval_loss"], scores["eval_accuracy"]
        summary += f"\n{moment}: held-out loss {loss:.3f}, token accuracy {accuracy:.1%}\n"
        summary += f"  {reply}\n"
    return summary


def main() -> None:
    summary = tune()
    flags = f"--lora_path {ADAPTER} --quant_type Q8_0 --output_dir {EXPORT} --overwrite_output_dir"
    if status := run_quant.main([*flags.split(), "--dataset_name_or_path", str(SAMPLES)]):
        sys.exit(status)
    print(summary)
    print("To chat with the tuned model and its base side by side in a browser:")
    print(f"  .venv/bin/sculler serve --model_name_or_path {ADAPTER}")
    print("To run its GGUF export in Ollama:")
    print(f"  ollama create tickets -f {EXPORT}/Modelfile && ollama run tickets")


if __name__ == "__main__":
    main()
