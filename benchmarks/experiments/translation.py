"""French to English on short news sentences, against copying the source and the untuned model."""

import sacrebleu
import torch
import transformers

import trainloop
from benchmarks.experiments.common import arguments, print_row, read_rows, write_rows

NEW_TOKENS = 48


def with_plain_prompt(name, rows):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    inputs = tokenizer([f"French: {row['src_segm']}\nEnglish:" for row in rows], padding=True, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False, pad_token_id=tokenizer.pad_token_id)
    texts = tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return [text.partition("\n")[0].strip() for text in texts]


def main():
    parser = arguments(__doc__, "HuggingFaceTB/SmolLM2-135M", "NTREX rows as train.json and test.json")
    parser.add_argument("--validation", action="store_true", help="score held-out training rows, to adjust the recipe")
    options = parser.parse_args()
    train, test = (
        [row for row in read_rows(options.data / name) if row["src_lang"] == "French" and len(row["src_segm"]) <= 120]
        for name in ("train.json", "test.json")
    )
    if options.validation:
        held_out = {row["tgt_segm"] for row in train[:60]}
        train, test = ([row for row in train if (row["tgt_segm"] in held_out) == side] for side in (False, True))
    folder = options.output_dir / "translation"
    recipe = {"task": "translation", "model_name": options.model, "mx": "no", "lr": 1e-4, "num_epochs": 1}
    recipe |= {"global_batch_size": 8, "batch_size_per_device": 8, "num_beams": 1, "max_new_tokens": NEW_TOKENS}
    recipe |= {
        "train_path": write_rows(folder / "train.jsonl", train),
        "test_path": write_rows(folder / "test.jsonl", test),
    }
    trainloop.train(**recipe | options.settings, output_dir=folder / "run", overwrite=True, eval_at_start=True)

    print_row(f"{len(train)} training and {len(test)} test rows", "chrF", "BLEU", "Loss", "Stops", "Language named")
    references = [[row["tgt_segm"] for row in test]]
    controls = {"copy the source": [row["src_segm"] for row in test]}
    controls["untuned, plain prompt"] = with_plain_prompt(options.model, test)
    for name, texts in controls.items():
        print_row(name, sacrebleu.corpus_chrf(texts, references).score, sacrebleu.corpus_bleu(texts, references).score)
    evaluations = [event for event in read_rows(folder / "run" / "metrics.jsonl") if event["event"] == "eval"]
    for name, event in [("untuned, markers", evaluations[0]), ("tuned", evaluations[-1])]:
        print_row(name, *(event[key] for key in ("chrf", "bleu", "eval_loss", "share_stopped", "language_accuracy")))


if __name__ == "__main__":
    main()
