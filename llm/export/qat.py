"""`do_qat`: fine-tunes in a subfolder with fake quantization, and then exports the result."""

import dataclasses

from llm.arguments import ModelArgument
from llm.arguments.commands.quantize import SOURCE_FIELDS, qat_arguments
from llm.arguments.quant import GGUF_TYPES
from llm.errors import Faults
from llm.evaluation.heldout_loss import mean_loss
from llm.export.calibration_data import calibration_examples
from llm.export.job import QuantJob
from llm.export.source_model import SourceModel
from llm.modeling import load_model
from llm.modeling.structure import unwrap_peft
from llm.training import SFTTrainer
from llm.training.dry_run import report
from quantization.algorithms.fake_quant import FakeQuantization


def train_and_export(job: QuantJob) -> None:
    (trainer, simulation), outcome = _trainer(job), job.outcome
    if job.plan.recipe.scale_batches:
        # Before any checkpoint is restored, so that a resumed run finds the same scales.
        examples = calibration_examples(job.run, job.splits["train"], outcome.note)
        outcome.count_calibration(examples)
        with simulation.observing():
            mean_loss(trainer.parallel, examples)
    trainer.ranks.on_rank_zero(job.output.begin)
    trainer.train()
    trainer.save_model()
    trainer.optimizer.state.clear()
    if trainer.ranks.rank == 0:
        outcome.fallbacks += [each for each in trainer.fallbacks if each not in outcome.fallbacks]
        outcome.results |= {k: v for k, v in trainer.results.items() if k.startswith("train_")}
        job.export(_trained(job, trainer), scales=simulation.scales, scale_batches=0)
    # The run is finished only now, so that after a failed export it resumes from a checkpoint.
    trainer.save_results()
    trainer.ranks.on_rank_zero(job.output.finish)


def dry_run(job: QuantJob) -> None:
    model_args, args = qat_arguments(job.run.model, job.run.training)
    report(model_args, job.run.data, args, job.tokenizer, job.splits, Faults())


def _trainer(job: QuantJob) -> tuple[SFTTrainer, FakeQuantization]:
    run, recipe = job.run, job.plan.recipe
    model_args, args = qat_arguments(run.model, run.training)
    model = load_model(model_args, args)
    job.source.open()  # static scales are listed by their layers' names in the files
    simulation = FakeQuantization(
        unwrap_peft(model), job.source.plan, recipe, job.plan.exporter.scheme.grid
    )
    settings = ["skip_list_names", "act_quant_method", "ptq_step"]
    if run.quant.quant_type in GGUF_TYPES:  # several have the same bits and groups
        settings.append("quant_type")
    simulated = job.plan.exporter.scheme.summary() | {
        name: getattr(run.quant, name) for name in settings
    }
    model.sculler_origin = dataclasses.replace(model.sculler_origin, simulated=simulated)
    trainer = SFTTrainer(
        model,
        args,
        train_dataset=job.splits["train"],
        eval_dataset=job.splits.get("dev"),
        processing_class=job.tokenizer,
        gen_args=run.sampling,
    )
    # The trainer records on its own copy how replies end, and the export must save that.
    job.tokenizer.init_kwargs = trainer.processing_class.init_kwargs
    return trainer, simulation


def _trained(job: QuantJob, trainer: SFTTrainer) -> SourceModel:
    run, folder = job.run, str(trainer.output.path.absolute())
    given = {name: getattr(run.model, name) for name in SOURCE_FIELDS if run.model.is_set(name)}
    given["lora_path" if run.model.has_adapter else "model_name_or_path"] = folder
    source = SourceModel(
        ModelArgument(**given), run.training.device, run.quant.skip_list_names or ()
    )
    source.plan.follow(job.source.plan)
    return source
