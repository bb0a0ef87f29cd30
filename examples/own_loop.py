"""Your own accelerate loop, from trainloop's parts. It gives the loss curve of `trainloop finetune`.

accelerate launch examples/own_loop.py MODEL TRAIN_FILE TEST_FILE OUTPUT_FOLDER
"""

import sys

import torch
from accelerate import Accelerator

import trainloop

LORA = {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"}
GLOBAL_BATCH_SIZE = 8
LR = 1e-3
WARMUP_STEPS = 2

model_name, train_path, test_path, output_dir = sys.argv[1:]
accelerator = Accelerator(cpu=not torch.cuda.is_available())
model = trainloop.load_model(model_name, lora_config=LORA, device=accelerator.device)
train_rows = trainloop.encode_rows(model, train_path)
test_rows = trainloop.encode_rows(model, test_path)
schedule = trainloop.Schedule(len(train_rows), GLOBAL_BATCH_SIZE, num_epochs=1)
timer = trainloop.PhaseTimer(accelerator.device)

trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
optimizer = torch.optim.AdamW(trained, weight_decay=0.0)
model, optimizer = accelerator.prepare(model, optimizer)

for step in range(1, schedule.total_steps + 1):
    examples = train_rows.fetch(schedule.rows(step))  # the same on every rank
    global_num_targets = sum(example.units for example in examples)
    local_loss = torch.zeros((), device=accelerator.device)

    for micro_batch in trainloop.pack_rows(model, examples, accelerator):
        with timer("fwd_time"):
            loss = trainloop.summed_loss(model, micro_batch) / global_num_targets
        with timer("bwd_time"):
            accelerator.backward(loss * accelerator.num_processes)  # DDP averages over ranks, and we want the sum
        local_loss += loss.detach()

    with timer("optim_step_time"):
        accelerator.clip_grad_norm_(trained, 1.0)
        for group in optimizer.param_groups:
            group["lr"] = trainloop.learning_rate(step, schedule.total_steps, LR, warmup_steps=WARMUP_STEPS)
        optimizer.step()
        optimizer.zero_grad()

    global_loss = accelerator.reduce(local_loss, "sum").item()
    accelerator.print(f"step {step}: loss {global_loss:.6f}, {sum(timer.collect().values()):.2f} s")

accelerator.print(f"perplexity {trainloop.perplexity(model, test_rows, accelerator):.6f}")
if accelerator.is_main_process:
    trainloop.export_model(model, output_dir)
accelerator.end_training()
