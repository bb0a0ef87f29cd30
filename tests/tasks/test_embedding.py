"""--task embedding. test_every_task.py has its backends and its resume."""

import json

import pytest
import torch

from tests.tasks.rows import searches

pytestmark = pytest.mark.filterwarnings("ignore")
PROMPTS = {"query": "one: ", "document": "two: "}


@pytest.fixture
def search_model(model_folder, tmp_path):
    from sentence_transformers import SentenceTransformer

    SentenceTransformer(model_folder("bert", chat_template=None), prompts=PROMPTS, device="cpu").save(
        str(tmp_path / "search")
    )
    return str(tmp_path / "search")


def triples(count, seed=0):
    rows = zip(searches(count, seed), searches(count, seed + 9), strict=True)
    return [{"anchor": row["query"], "positive": row["positive"], "negative_1": other["query"]} for row, other in rows]


@pytest.mark.parametrize("rows_at_once", [2, 16])
def test_loss_and_gradient_are_those_of_sentence_transformers(runs, search_model, rows_at_once):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    rows, model = triples(7), SentenceTransformer(search_model, device="cpu").eval()
    settings = {
        "train_path": runs.file("rows.jsonl", rows),
        "test_path": None,
        "global_batch_size": 7,
        "max_grad_norm": 0,
    }
    run = runs.train(task="embedding", model_name=search_model, batch_size_per_device=rows_at_once, **settings)
    prompts = dict(zip(rows[0], [PROMPTS["query"], PROMPTS["document"], PROMPTS["document"]], strict=True))
    columns = [model.preprocess([row[name] for row in rows], prompt=prompt) for name, prompt in prompts.items()]
    loss = MultipleNegativesRankingLoss(model)(columns, None)
    loss.backward()
    assert run.column("train_loss_batch") == pytest.approx([loss.item()], abs=1e-5)
    found = run.tensors(1, "exp_avg")
    for name, weight in model[0].auto_model.named_parameters():
        if weight.grad is not None:
            torch.testing.assert_close(10 * found[f"model.{name}"], weight.grad, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("with_corpus", [False, True])
def test_the_export_ranks_in_sentence_transformers_as_it_was_evaluated(runs, search_model, command, with_corpus):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator

    tests, others = triples(20, seed=1), [row["positive"] + " more" for row in searches(30, seed=2)] * with_corpus
    settings = {"train_path": runs.file("rows.jsonl", triples(8)), "test_path": runs.file("test.jsonl", tests)}
    if with_corpus:
        settings["test_corpus_path"] = runs.file("corpus.jsonl", [{"text": text} for text in others])
    run = runs.train(task="embedding", model_name=search_model, **settings)

    passages = [row[name] for name in ("positive", "negative_1") for row in tests] + others
    queries, corpus = (
        {str(n): text for n, text in enumerate(each)} for each in ([row["anchor"] for row in tests], passages)
    )
    evaluator = InformationRetrievalEvaluator(queries, corpus, {n: {n} for n in queries}, mrr_at_k=[len(corpus)])
    theirs = evaluator(SentenceTransformer(str(run.model), device="cpu"))
    names = {
        "ndcg_at_10": "ndcg@10",
        "recall_at_1": "recall@1",
        "recall_at_10": "recall@10",
        "mrr": f"mrr@{len(corpus)}",
    }
    evaluated = json.loads(command("evaluate", run.path, "--test-path", settings["test_path"]))
    for ours, name in names.items():
        assert run.summary[ours] == pytest.approx(theirs[f"cosine_{name}"]) == evaluated[ours]
