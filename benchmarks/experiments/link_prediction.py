"""MRR on citations, against the untuned model at its best, shuffled edges, TF-IDF and a strong pretrained encoder."""

import random

import numpy as np
from sentence_transformers import SentenceTransformer
from sklearn.feature_extraction.text import TfidfVectorizer

import trainloop
from benchmarks.experiments.common import arguments, interval, print_row, read_rows, write_rows

STRONG_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
POOL = 256


def ranks(vectors, ends, cosine=True):
    """Written apart from trainloop's own ranking, which it thereby checks."""
    vectors = np.asarray(vectors, dtype=float)
    if cosine:
        vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    scores, found = vectors @ vectors.T, []
    for pool in ends.reshape(-1, POOL, 2):
        for query, key in pool:
            others = pool[(pool[:, 1] != key) & (pool[:, 1] != query), 1]
            found.append(1 + (scores[query, others] >= scores[query, key]).sum())
    return np.array(found)


def untuned(name, titles, ends):
    """The ranks under the best pooling and similarity, by name."""
    model = SentenceTransformer(name)
    model.max_seq_length = 32
    tokens = [each.numpy() for each in model.encode(titles, output_value="token_embeddings")]
    pooled = {"cls": [t[0] for t in tokens], "last": [t[-1] for t in tokens], "mean": [t.mean(0) for t in tokens]}
    options = {
        f"untuned {name}, {pooling}, {similarity}": ranks(vectors, ends, similarity == "cosine")
        for pooling, vectors in pooled.items()
        for similarity in ("dot", "cosine")
    }
    return dict([max(options.items(), key=lambda option: (1 / option[1]).mean())])


def pooled_edges(rows):
    """The distinct titles, and each edge's two among them. Edges beyond the last whole pool are left out."""
    rows = rows[: len(rows) // POOL * POOL]
    titles, ends = np.unique([[row["q_text"], row["k_text"]] for row in rows], return_inverse=True)
    return titles.tolist(), ends.reshape(-1, 2)


def main():
    parser = arguments(__doc__, "distilbert/distilbert-base-uncased", "train.jsonl, test.jsonl and corpus.tsv")
    options = parser.parse_args()
    folder, (train, test) = (
        options.output_dir / "links",
        (read_rows(options.data / f"{n}.jsonl") for n in ("train", "test")),
    )
    titles, ends = pooled_edges(test)
    keys = random.Random(0).sample([row["k_text"] for row in train], len(train))
    shuffled = [row | {"k_text": key} for row, key in zip(train, keys, strict=True)]

    common = {"task": "link-prediction", "mx": "no", "pooling": "mean", "similarity": "cosine", "overwrite": True}
    recipe = common | {"model_name": options.model, "lr": 5e-5, "max_steps": 60, "global_batch_size": 32}
    results = {}
    for name, rows in [("tuned", train), ("shuffled edges", shuffled)]:
        paths = {"train_path": write_rows(folder / "train.jsonl", rows), "output_dir": folder / name}
        paths["test_path"] = options.data / "test.jsonl" if name == "tuned" else None
        summary = trainloop.train(**recipe | paths | options.settings)
        results[name] = ranks(SentenceTransformer(str(folder / name / "model")).encode(titles), ends)
        if "mrr" in summary:
            print(f"MRR by trainloop: {summary['mrr']:.4f}; from the export: {(1 / results[name]).mean():.4f}")
    results |= untuned(options.model, titles, ends) | untuned(STRONG_MODEL, titles, ends)
    results["TF-IDF"] = ranks(TfidfVectorizer().fit_transform(titles).toarray(), ends)

    _, queries, counts = np.unique(ends[:, 0], return_inverse=True, return_counts=True)
    print_row("Model", "P@1", "MRR", "NDCG@10", "Tuned MRR minus this")
    for name, found in results.items():
        gain = interval(np.bincount(queries, 1 / results["tuned"] - 1 / found), counts)
        print_row(name, (found == 1).mean(), (1 / found).mean(), ((found <= 10) / np.log2(found + 1)).mean(), gain)


if __name__ == "__main__":
    main()
