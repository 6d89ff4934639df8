"""LoRA-tunes SmolLM2-135M-Instruct to route support tickets, and shows before and after."""

import json
import tempfile
from pathlib import Path
from typing import Any

import llm
from llm.arguments import DataArgument, GenerateArgument, ModelArgument, TrainingArguments
from llm.data import load_splits
from llm.inference import Predictor
from llm.modeling import load_model, load_tokenizer
from llm.training import SFTTrainer

SAMPLES = Path(llm.__file__).parent / "samples/tickets"


def answer(model: Any, tokenizer: Any, ticket: str) -> str:
    (reply,) = Predictor(model, tokenizer, GenerateArgument(max_new_tokens=30)).generate([ticket])
    return " ".join(reply.text.split())


def main(output_dir: str) -> None:
    model_args = ModelArgument(model_name_or_path="HuggingFaceTB/SmolLM2-135M-Instruct", lora=True)
    args = TrainingArguments(
        output_dir=output_dir,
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

    print(f"\nA held-out ticket: {held_out['src']}\nThe right answer:  {held_out['tgt']}")
    for moment, (scores, reply) in {"Before": before, "After": after}.items():
        loss, accuracy = scores["eval_loss"], scores["eval_accuracy"]
        print(f"\n{moment}: held-out loss {loss:.3f}, token accuracy {accuracy:.1%}\n  {reply}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
