"""One side of a benchmark, in a process of its own: `python -m benchmarks.contenders TOOL`.

It imports its libraries, reads the path of a spec from its input, runs that, and prints its result.
"""

import gc
import json
import sys
import tempfile
import time
import zlib
from contextlib import suppress
from importlib import import_module
from itertools import pairwise
from pathlib import Path

import torch

from trainloop.monitor.timers import peak_memory

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
LIBRARIES = {
    "trainloop": ["trainloop.training.run"],
    "trl": ["peft", "trl.trainer.sft_trainer"],
    "unsloth": ["unsloth", "trl"],  # it patches the others, so it comes first
    "product": [],
}
VARLEN = "torch_varlen"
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


@torch.no_grad()
def start_adapters_alike(model):
    """Tools draw an adapter in different orders. With the same one, their gradients' norms can be compared."""
    for name, weight in model.named_parameters():
        if "lora_A" in name:
            generator = torch.Generator().manual_seed(zlib.crc32(name.partition("layers.")[2].encode()))
            weight.copy_((2 * torch.rand(weight.shape, generator=generator) - 1) / weight.shape[1] ** 0.5)


def run_trainloop(spec, folder):
    if spec["evaluate"]:
        return evaluate_with_trainloop(spec)
    from trainloop.finetune import training_function
    from trainloop.parallel.launcher import garbage_collection_paused

    with garbage_collection_paused():  # as in the command
        from trainloop.training.loop import Trainer
    train = Trainer.train

    def noting_the_start(trainer):
        if spec.get("same_adapter"):
            start_adapters_alike(trainer.task)
        begin_training()
        return train(trainer)

    Trainer.train = noting_the_start
    summary = training_function(spec["settings"] | spec["options"] | {"output_dir": folder})
    events = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    steps = [event for event in events if event["event"] == "step"]
    busy = sum(event[f"{phase}_time"] for event in steps for phase in ("fwd", "bwd", "optim_step"))
    return {
        "losses": [event["train_loss_batch"] for event in steps],
        "norms": [event["grad_norm"] for event in steps],
        "route": summary.get("route"),
        "seconds": [event["step_time"] for event in steps],
        "overhead": 1 - busy / (summary["loop_time"] - summary["save_time"]),
        "flops": [event["model_flops"] for event in steps],
    }


def evaluate_with_trainloop(spec):
    from trainloop import cli
    from trainloop.training.evaluation import Evaluator

    settings, evaluate, result = spec["settings"], Evaluator.run, {}

    def timed(*arguments, **options):
        begin_training()
        started = clock()
        found = evaluate(*arguments, **options)
        result.update(losses=[found.metrics["eval_loss"]], seconds=[clock() - started])
        return found

    Evaluator.run = timed
    cli.main(["evaluate", settings["model_name"], "--test-path", settings["train_path"], "--mx", settings["mx"]])
    return result


def varlen_attention(module, query, key, value, mask, cu_seq_lens_q, max_length_q, scaling=None, **_):
    """For TRL's padding-free batches. Without flash-attn, transformers would build a mask over the whole pack."""
    from trainloop import compat

    query, key, value = (tensor[0].transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    bounds = cu_seq_lens_q, cu_seq_lens_q, int(max_length_q), int(max_length_q)
    return compat.varlen_attention(query, key, value, *bounds, scale=scaling, window_size=(-1, 0))[None], None


def run_trl(spec, folder):
    import peft
    import transformers

    settings, options = spec["settings"], dict(spec["options"])
    # Frozen weights in bf16, as in trainloop.
    frozen_in_bf16 = settings["mx"] == "bf16" and settings["lora_config"]
    loading = {"dtype": torch.bfloat16 if frozen_in_bf16 else torch.float32, "use_kernels": False}
    if settings.get("load_in_4bit"):
        loading["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=loading["dtype"],
        )
    model = transformers.AutoModelForCausalLM.from_pretrained(settings["model_name"], device_map=DEVICE, **loading)
    if options.pop("varlen", False):
        import_module("trainloop.models.fast.attention")  # it brings that kernel for a trial on a CPU
        transformers.AttentionInterface.register(VARLEN, varlen_attention)
        model.set_attn_implementation(VARLEN)
    if settings["lora_config"]:
        model = peft.get_peft_model(model, peft.LoraConfig(**settings["lora_config"], task_type="CAUSAL_LM"))
    return run_sft_trainer(model, spec, options, folder)


def run_unsloth(spec, folder):
    from unsloth import FastLanguageModel

    settings, lora = spec["settings"], spec["settings"]["lora_config"]
    model, _ = FastLanguageModel.from_pretrained(
        settings["model_name"],
        max_seq_length=settings["ctx_len"],
        dtype=torch.bfloat16,
        load_in_4bit=bool(settings.get("load_in_4bit")),
        full_finetuning=not lora,
        use_gradient_checkpointing=False,
    )
    if lora:  # its default targets are all linear layers
        model = FastLanguageModel.get_peft_model(
            model, r=lora["r"], lora_alpha=lora["lora_alpha"], use_gradient_checkpointing=False
        )
    return run_sft_trainer(model, spec, dict(spec["options"]), folder)


def run_sft_trainer(model, spec, options, folder):
    import datasets
    import transformers
    import trl

    settings, ends, losses, norms = spec["settings"], [], [], []
    start_adapters_alike(model)

    class Stopwatch(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            begin_training()
            ends.append(clock())

        def on_step_end(self, *_, **__):
            ends.append(clock())

        def on_log(self, *_, logs, **__):
            losses.extend([logs["loss"]] if "loss" in logs else [])
            norms.extend([logs["grad_norm"]] if "grad_norm" in logs else [])

    rows_at_once = min(options.pop("rows_at_once"), settings["global_batch_size"])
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
    return {"losses": losses, "norms": norms, "seconds": [end - start for start, end in pairwise(ends)]}


def fastest_product(spec, _folder):
    """FLOP/s of the best kernel on a product of the size that the model's MLP has."""
    from trainloop.models.fast.linear import onednn_works, product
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
    tool = sys.argv[1]
    gc.disable()  # for every tool, as trainloop's command does while it imports
    for library in LIBRARIES[tool]:
        import_module(library)
    gc.enable()
    spec = json.loads(Path(input()).read_text())
    contender = {"trainloop": run_trainloop, "trl": run_trl, "unsloth": run_unsloth, "product": fastest_product}[tool]
    with tempfile.TemporaryDirectory() as folder:
        result = contender(spec, folder)
    peak = peak_memory(DEVICE)
    result |= {"training_peak_gb": peak / 1e9, "peak_gb": max(peak, begun.get("loading_peak", 0)) / 1e9}
    print("\n" + json.dumps(result | {"began_at": begun.get("at")}))
