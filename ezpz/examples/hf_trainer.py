"""Fine-tunes a Hugging Face language model with Trainer. It takes all of TrainingArguments."""

from typing import Any

import ezpz
from ezpz.examples.common.flags import default_dtype
from ezpz.examples.common.language_models import add_finetuning_flags, load_token_data
from ezpz.examples.common.pretrained import (
    check_context_length,
    load_language_model,
    load_tokenizer,
    require_packages,
)
from ezpz.examples.common.training import (
    make_history,
    report_and_cleanup,
    run_example,
    speed_metrics,
    synchronized_time,
)

logger = ezpz.get_logger(__name__)


def parse_arguments() -> Any:
    """Parse Trainer's `TrainingArguments` and this example's own flags, and return both."""
    from transformers import HfArgumentParser, TrainingArguments

    kinds: Any = [TrainingArguments]
    parser = HfArgumentParser(
        kinds, prog="ezpz.examples.hf_trainer", description=__doc__, allow_abbrev=False
    )
    add_finetuning_flags(parser.add_argument)
    parser.add_argument("--outdir", dest="output_dir", help="the same as --output_dir")
    parser.set_defaults(
        do_train=True,
        do_eval=True,
        logging_steps=1,
        disable_tqdm=True,
        use_cpu=ezpz.get_torch_device_type() == "cpu",  # Or each rank would train alone there.
    )
    given = parser.parse_args()
    parser.set_defaults(bf16=default_dtype() == "bf16" and not given.fp16)
    # TrainingArguments joins the process group as it is made, so this comes first.
    ezpz.setup_torch()
    if not given.output_dir:
        parser.set_defaults(output_dir=str(ezpz.get_example_outdir("ezpz.examples.hf_trainer")))
    return parser.parse_args_into_dataclasses(look_for_args_file=False)


def make_metrics_callback(history: ezpz.History, flops: int) -> Any:
    """Return a Trainer callback that records each step's loss and speed in `history`."""
    from transformers import TrainerCallback

    class Recorder(TrainerCallback):  # type: ignore[misc]
        """Gives History what Trainer logs, with the speed of the last step."""

        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.started = synchronized_time()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            self.speed = speed_metrics(flops, synchronized_time() - self.started)

        def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
            if "loss" in (logs := given["logs"]):
                metrics = {"iter": state.global_step - 1, "loss": logs["loss"], **self.speed}
                logger.info(history.update(metrics))
            else:
                logger.info(ezpz.format_compact_summary(logs))

    return Recorder()


def main() -> None:
    """Fine-tune the model with Trainer, and report its held-out loss."""
    require_packages("hf", "accelerate", "transformers")
    from transformers import PrinterCallback, Trainer, default_data_collator

    training, args = parse_arguments()
    if training.do_predict:
        raise ezpz.EzpzError("there is no test set for --do_predict; use ezpz.examples.inference")
    tokenizer = load_tokenizer(args.tokenizer_name or args.model_name_or_path)
    per_rank = training.per_device_train_batch_size * training.gradient_accumulation_steps
    needed = max(0, training.max_steps) * per_rank * training.world_size
    train, held_out = (
        [{"input_ids": row, "labels": row} for row in rows]
        for rows in load_token_data(args, tokenizer, needed)
    )

    model = load_language_model(args.model_name_or_path)
    check_context_length(model, args.block_size, "--block_size")
    flops = per_rank * ezpz.try_estimate(model, (1, args.block_size))
    history, outdir = make_history(
        "hf_trainer", training.output_dir, training.to_dict() | vars(args)
    )
    trainer: Any = Trainer(
        model,
        training,
        data_collator=default_data_collator,
        train_dataset=train,
        eval_dataset=held_out,
        processing_class=tokenizer,
        callbacks=[make_metrics_callback(history, flops)],
    )
    trainer.remove_callback(PrinterCallback)

    result = {}
    if training.do_train:
        trained = trainer.train(resume_from_checkpoint=training.resume_from_checkpoint)
        result["mean_loss"] = trained.training_loss
        trainer.save_model(str(outdir / "model"))
    if training.do_eval:
        result["held_out_loss"] = trainer.evaluate()["eval_loss"]
    report_and_cleanup(history, outdir, result)


if __name__ == "__main__":
    run_example(main)
