"""Benchmarks --task grouped-preference against a plain padded loop with the same loss, taking turns in one process."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import peft
import torch
import transformers

import trainloop
from benchmarks.against_trl import LORA, spread
from benchmarks.experiments.common import read_rows, write_rows

GROUPS_PER_UPDATE, RATE = 4, 2e-4


def group_loss(model, tokenizer, row):
    """One group is one padded batch."""
    prompt = len(tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"])
    texts = [
        tokenizer.apply_chat_template(row["prompt"] + each, tokenize=False).rstrip() for each in row["completions"]
    ]
    batch = tokenizer(texts, padding=True, padding_side="right", add_special_tokens=False, return_tensors="pt")
    batch = batch.to(model.device)
    logits = model(**batch, use_cache=False).logits[:, prompt - 1 : -1]
    probabilities = logits.log_softmax(-1).gather(2, batch["input_ids"][:, prompt:, None])[..., 0].exp()
    real, rewards = batch["attention_mask"][:, prompt:], torch.tensor(row["rewards"], device=model.device).float()
    advantages = (rewards - rewards.mean()) / (rewards.std(correction=0) + 1e-4)
    return -(advantages * (probabilities * real).sum(1) / real.sum(1)).mean()


def plain(name, rows):
    """Each update's loss and seconds."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_kernels=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    torch.manual_seed(42)
    model = peft.get_peft_model(model, peft.LoraConfig(**LORA)).to("cuda" if torch.cuda.is_available() else "cpu")
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], RATE, weight_decay=0)
    for update in np.random.RandomState([42, 1]).permutation(len(rows)).reshape(-1, GROUPS_PER_UPDATE):
        started, total = time.perf_counter(), 0
        for row in update:
            loss = group_loss(model, tokenizer, rows[row]) / GROUPS_PER_UPDATE
            loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield total, time.perf_counter() - started


def ours(name, rows):
    settings = {"task": "grouped-preference", "model_name": name, "lora_config": LORA, "mx": "no", "lr": RATE}
    settings |= {"global_batch_size": GROUPS_PER_UPDATE, "lr_scheduler": "constant", "warmup_steps": 0}
    with tempfile.TemporaryDirectory() as folder:
        path = write_rows(Path(folder, "rows.jsonl"), rows)
        trainloop.train(**settings, train_path=path, output_dir=Path(folder, "run"))
        events = read_rows(Path(folder, "run", "metrics.jsonl"))
    return [(event["train_loss_batch"], event["step_time"]) for event in events if event["event"] == "step"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="groups of chat messages, as JSON Lines")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--updates", type=int, default=2, help="in each pair, on groups of its own")
    options = parser.parse_args()
    count, rows, totals = options.updates * GROUPS_PER_UPDATE, read_rows(options.data), []
    for start in range(0, options.pairs * count, count):
        chosen = rows[start : start + count]
        fast, slow = np.array(ours(options.model, chosen)), np.array(list(plain(options.model, chosen)))
        np.testing.assert_allclose(fast[:, 0], slow[:, 0], atol=1e-4)
        totals.append((slow[:, 1].sum(), fast[:, 1].sum()))
    flat = sum(len(set(row["rewards"])) == 1 for row in rows[: options.pairs * count])
    slow_total, fast_total = np.sum(totals, axis=0)
    print(f"{slow_total / fast_total:.2f}x in all; by pair {spread(slow / fast for slow, fast in totals)}.")
    print(f"{flat} of the {options.pairs * count} groups are flat.")


if __name__ == "__main__":
    main()
