"""One side of a race, in a process of its own: `python -m benchmarks.contenders SPEC.json`. Prints its result."""

import json
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import torch

from trainloop.monitor.timers import peak_memory

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
begun = {}


def clock():
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def begin_training():
    """Notes the time and, where Linux can, forgets the peak of loading."""
    begun.update(at=time.time(), loading_peak=peak_memory(DEVICE))
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def run_trainloop(spec, folder):
    if spec["evaluate"]:
        return evaluate_with_trainloop(spec)
    from trainloop.finetune import training_function
    from trainloop.parallel.launcher import garbage_collection_paused

    with garbage_collection_paused():  # as in the command
        from trainloop.training.loop import Trainer
    train = Trainer.train

    def noting_the_start(trainer):
        begin_training()
        return train(trainer)

    Trainer.train = noting_the_start
    summary = training_function(spec["settings"] | spec["options"] | {"output_dir": folder})
    events = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    steps = [event for event in events if event["event"] == "step"]
    busy = sum(event[f"{phase}_time"] for event in steps for phase in ("fwd", "bwd", "optim_step"))
    return {
        "losses": [event["train_loss_batch"] for event in steps],
        "seconds": [event["step_time"] for event in steps],
        "overhead": 1 - busy / (summary["loop_time"] - summary["save_time"]),
        "flops": [event["model_flops"] for event in steps],
    }


def evaluate_with_trainloop(spec):
    from trainloop import cli
    from trainloop.training import evaluation

    settings, evaluate, result = spec["settings"], evaluation.evaluate, {}

    def timed(*arguments):
        begin_training()
        started = clock()
        found = evaluate(*arguments)
        result.update(losses=[found.metrics["eval_loss"]], seconds=[clock() - started])
        return found

    evaluation.evaluate = timed
    cli.main(["evaluate", settings["model_name"], "--test-path", settings["train_path"], "--mx", settings["mx"]])
    return result


def run_trl(spec, folder):
    import datasets
    import peft
    import transformers
    import trl

    settings, options, ends, losses = spec["settings"], dict(spec["options"]), [], []

    class Stopwatch(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            begin_training()
            ends.append(clock())

        def on_step_end(self, *_, **__):
            ends.append(clock())

        def on_log(self, *_, logs, **__):
            losses.extend([logs["loss"]] if "loss" in logs else [])

    rows_at_once = min(options.pop("rows_at_once"), settings["global_batch_size"])
    # Frozen weights in bf16, as in trainloop.
    frozen_in_bf16 = settings["mx"] == "bf16" and settings["lora_config"]
    model = transformers.AutoModelForCausalLM.from_pretrained(
        settings["model_name"], dtype=torch.bfloat16 if frozen_in_bf16 else torch.float32, use_kernels=False
    )
    if settings["lora_config"]:
        torch.manual_seed(42)
        model = peft.get_peft_model(model, peft.LoraConfig(**settings["lora_config"], task_type="CAUSAL_LM"))
    arguments = trl.SFTConfig(
        output_dir=folder,
        per_device_train_batch_size=rows_at_once,
        per_device_eval_batch_size=rows_at_once,
        gradient_accumulation_steps=settings["global_batch_size"] // rows_at_once,
        train_sampling_strategy="sequential",  # the rows come in trainloop's order
        max_steps=settings["max_steps"],
        learning_rate=settings["lr"],
        lr_scheduler_type="constant",
        max_length=None if options.get("padding_free") else settings["ctx_len"],
        bf16=settings["mx"] == "bf16",
        use_cpu=DEVICE.type == "cpu",
        logging_steps=1,
        save_strategy="steps",  # only after the last, as trainloop does
        save_steps=10**6,
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    rows = datasets.Dataset.from_list(spec["rows"])
    trainer = trl.SFTTrainer(model, arguments, train_dataset=rows, eval_dataset=rows, callbacks=[Stopwatch()])
    if spec["evaluate"]:
        begin_training()
        started = clock()
        trainer.evaluate()
        seconds = clock() - started
        # Its eval_loss is a mean of batch means, so it is not compared.
        return {"losses": None, "seconds": [seconds]}
    trainer.train()
    trainer.save_model()
    return {"losses": losses, "seconds": [end - start for start, end in zip(ends, ends[1:], strict=False)]}  # noqa: RUF007


def fastest_product(spec, _folder):
    """FLOP/s of the best kernel on a product of the size that the model's MLP has."""
    from trainloop.models.fast.matmul import onednn_works, product
    from trainloop.models.memory.allocator import keep_freed_memory

    keep_freed_memory()
    dtype = torch.bfloat16 if spec["settings"]["mx"] == "bf16" else torch.float32
    shape = (8192, 8192, 8192) if DEVICE.type == "cuda" else (1024, 576, 1536)
    left, right = (torch.randn(size, dtype=dtype, device=DEVICE) for size in (shape[:2], shape[1:]))
    timings = []
    for onednn in [False, onednn_works()] * 3:
        started = clock()
        for _ in range(20):
            product(left, right, onednn)
        timings.append((clock() - started) / 20)
    return {"flops_per_second": 2 * shape[0] * shape[1] * shape[2] / min(timings)}


if __name__ == "__main__":
    spec = json.loads(Path(sys.argv[1]).read_text())
    contender = {"trainloop": run_trainloop, "trl": run_trl, "product": fastest_product}[spec["tool"]]
    with tempfile.TemporaryDirectory() as folder:
        result = contender(spec, folder)
    peak = peak_memory(DEVICE)
    result |= {"training_peak_gb": peak / 1e9, "peak_gb": max(peak, begun.get("loading_peak", 0)) / 1e9}
    print("\n" + json.dumps(result | {"began_at": begun.get("at")}))
