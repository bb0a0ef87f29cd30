"""Plain PyTorch and transformers, one unpadded row at a time. It shares no code with trainloop."""

import json
from pathlib import Path

import numpy as np
import peft
import torch
import transformers


def load(folder):
    adapter = (Path(folder) / "adapter_config.json").exists()
    loader = peft.AutoPeftModelForCausalLM if adapter else transformers.AutoModelForCausalLM
    return loader.from_pretrained(folder, dtype=torch.float32).eval(), transformers.AutoTokenizer.from_pretrained(
        folder
    )


def encode(tokenizer, path):
    examples = []
    for row in map(json.loads, Path(path).read_text().splitlines()):
        prompt = tokenizer.encode(row["prompt"])
        answer = [*tokenizer.encode(row["completion"], add_special_tokens=False), tokenizer.eos_token_id]
        examples.append((torch.tensor([prompt + answer]), torch.tensor([[-100] * len(prompt) + answer]), len(answer)))
    return examples


@torch.no_grad()
def eval_loss(folder, path):
    model, tokenizer = load(folder)
    examples = encode(tokenizer, path)
    total = sum(model(input_ids=ids, labels=labels).loss.item() * count for ids, labels, count in examples)
    return total / sum(count for *_, count in examples)


def train(
    folder, path, steps, batch_size=4, lr=1e-3, warmup=2, lora=None, weight_decay=0.0, gamma=0, **forward_options
):
    """Returns the losses, the gradient norms and the model. With a `gamma`, the loss is the focal one."""
    model, tokenizer = load(folder)
    if lora:
        torch.manual_seed(42)
        model = peft.get_peft_model(model, peft.LoraConfig(**lora))
    examples = encode(tokenizer, path)
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [{"params": [p], "weight_decay": weight_decay if p.dim() > 1 else 0} for p in trained]
    optimizer = torch.optim.AdamW(groups)
    orders = [np.random.RandomState([42, epoch]).permutation(len(examples)) for epoch in range(1, steps + 1)]
    updates = [order[start : start + batch_size] for order in orders for start in range(0, len(order), batch_size)]
    losses, norms = [], []
    for step, rows in enumerate(updates[:steps], 1):
        labels_in_update = sum(examples[row][2] for row in rows)
        losses.append(0.0)
        for ids, labels, count in (examples[row] for row in rows):
            output = model(input_ids=ids, labels=labels, use_cache=False, **forward_options)
            loss = output.loss * count / labels_in_update
            if gamma:
                each = torch.nn.functional.cross_entropy(output.logits[0, :-1], labels[0, 1:], reduction="none")
                loss = ((1 - (-each).exp()) ** gamma * each).sum() / labels_in_update
            loss.backward()
            losses[-1] += loss.item()
        norms.append(torch.nn.utils.clip_grad_norm_(trained, 1.0).item())
        for group in optimizer.param_groups:
            group["lr"] = lr * min(step / warmup, (steps + 1 - step) / (steps + 1 - warmup))
        optimizer.step()
        optimizer.zero_grad()
    return losses, norms, model
