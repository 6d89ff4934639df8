"""What a command does with its trainer: train, save, score, and record."""

from typing import Any

from llm.errors import ScullerError
from llm.modeling.devices import explaining_memory_errors
from llm.training.records.output import RunOutput
from llm.training.trainer import SFTTrainer


def run_workflow(trainer: SFTTrainer, test: Any, output: RunOutput) -> None:
    """`output` is the output folder, which the command has locked. `test` is the test split."""
    args, trainer.output = trainer.settings, output
    with explaining_memory_errors():
        if args.do_train:
            if args.do_predict:  # while the weights are still the reference's
                trainer.reference.expect(test)
            speed = trainer.train().metrics["train_tokens_per_second"]
            if args.benchmark or args.autotuner_benchmark:
                trainer.accelerator.print(f"Effective_Tokens_per_second: {speed:.2f}")
                trainer.accelerator.print("Benchmark done.")
            else:
                trainer.save_model()
        if args.do_eval and "eval_loss" not in trainer.results:
            trainer.evaluate()
        if args.do_predict:
            trainer.predict(test, generate=False)
    try:
        if args.eval_tasks:
            with explaining_memory_errors("Score the saved model with `sculler eval`"):
                trainer.accelerator.print(trainer.evaluate_tasks())
    except ScullerError as error:  # the run's own results must not be lost with it
        trainer.note(f"eval_tasks failed: {error}")
        trainer.save_results()
        raise
    trainer.save_results()
