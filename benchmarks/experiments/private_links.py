"""MRR on citations under differential privacy, beside the untuned model and the same adapter without privacy."""

import numpy as np
from sentence_transformers import SentenceTransformer

import trainloop
from benchmarks.experiments.common import arguments, interval, print_row, read_rows
from benchmarks.experiments.link_prediction import pooled_edges, ranks, untuned

RECIPE = {
    "task": "link-prediction",
    "pooling": "mean",
    "similarity": "cosine",
    "lora": True,
    "lora_dropout": 0.0,
    "lr": 3e-3,
    "lr_scheduler": "linear",
    "global_batch_size": 128,
    "max_steps": 50,
    "overwrite": True,
}


def main():
    parser = arguments(__doc__, "distilbert/distilbert-base-uncased", "train.jsonl, test.jsonl and corpus.tsv")
    options = parser.parse_args()
    titles, ends = pooled_edges(read_rows(options.data / "test.jsonl"))
    ((name, before),) = untuned(options.model, titles, ends).items()
    _, queries, counts = np.unique(ends[:, 0], return_inverse=True, return_counts=True)
    print_row("Model", "Sigma", "MRR", "Minus the untuned model's")
    print_row(name, "", (1 / before).mean(), "")

    recipe = RECIPE | {"model_name": options.model, "train_path": options.data / "train.jsonl"} | options.settings
    private = {"private": True, "corpus_path": options.data / "corpus.tsv"}
    runs = {"not private": {}, "epsilon 4": private | {"epsilon": 4}, "epsilon 10": private | {"epsilon": 10}}
    for name, settings in runs.items():
        folder = options.output_dir / "private-links" / name
        summary = trainloop.train(**recipe | settings, output_dir=folder)
        found = ranks(SentenceTransformer(str(folder / "model")).encode(titles), ends)
        gain = interval(np.bincount(queries, 1 / found - 1 / before), counts)
        print_row(name, summary.get("privacy", {}).get("noise_multiplier", ""), (1 / found).mean(), gain)


if __name__ == "__main__":
    main()
