"""Prints what whichever transformers is on the path makes of each folder: token ids, a rendered chat and logits."""

import json
import sys

import torch
import transformers

TEXT = " Hello wörld <A>the cat</s> sat\n" + "on the mat " * 20


def read(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    has_tower = hasattr(transformers.AutoConfig.from_pretrained(folder), "vision_config")
    loader = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    model, report = loader.from_pretrained(folder, output_loading_info=True, attn_implementation="eager")
    inputs = tokenizer(TEXT, return_tensors="pt")
    with torch.no_grad():
        logits = model(**inputs).logits[0, -3:, :50]
    return {
        "inputs": {name: value.tolist() for name, value in inputs.items()},
        "text": tokenizer.decode(inputs["input_ids"][0], skip_special_tokens=True),
        "named": [tokenizer.eos_token, tokenizer.pad_token, getattr(tokenizer, "image_token", None)],
        "chat": tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False),
        "stop": model.generation_config.eos_token_id,
        "missing": sorted(report["missing_keys"]),
        "logits": logits.flatten().tolist(),
    }


if __name__ == "__main__":
    print("\n" + json.dumps([transformers.__version__, [read(folder) for folder in sys.argv[1:]]]))
