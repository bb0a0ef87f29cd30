import json
import math
import shutil

import pytest
import torch
import transformers

from tests.runs import LORA
from tests.tasks.rows import edges, set_up
from trainloop import UsageError
from trainloop.grading.row_metrics import Answer
from trainloop.tasks.links.contrastive import edge_losses, masked_scores
from trainloop.tasks.links.encoder import TextEncoder, pool
from trainloop.tasks.links.private import tuple_loss
from trainloop.tasks.links.task import METRICS, LinkPrediction, key_ranks


@pytest.fixture(autouse=True)
def linking(runs, model_folder):
    set_up(runs, "link-prediction", model_name=model_folder("bert"))


def test_the_hand_checked_losses():
    assert edge_losses(torch.eye(2)).mean() == pytest.approx(0.3133, abs=1e-4)
    unrelated = masked_scores(torch.ones(64, 3), torch.arange(64).view(32, 2).tolist(), "dot")
    assert edge_losses(unrelated).mean() == pytest.approx(3.4657, abs=1e-4)
    assert tuple_loss(torch.ones(10, 3), "dot") == pytest.approx(2.1972, abs=1e-4)
    assert tuple_loss(torch.tensor([[1.0], [2.0]] + [[0.0]] * 8), "dot") == pytest.approx(0.7337, abs=1e-4)


def test_the_hand_checked_metrics():
    def measured(ranks):
        answers = [Answer(0, "", "", "", "", details={"rank": rank}) for rank in ranks]
        return [metric.over_answers(answers) for metric in METRICS[:4]]

    assert measured([1, 2, 4, 20]) == pytest.approx([0.45, 0.25, 0.5154, 0.5723], abs=1e-4)
    assert measured(range(1, 257)) == pytest.approx([0.0239, 0.0039, 0.0177, 0.0818], abs=1e-4)
    assert key_ranks(torch.ones(4, 4)).tolist() == key_ranks(torch.full((4, 4), math.nan)).tolist() == [4] * 4


def test_pooling_finds_the_real_tokens_on_either_side():
    hidden, mask = torch.tensor([[[1.0], [2], [6]]] * 2), torch.tensor([[1, 1, 0], [0, 1, 1]])
    pooled = [pool(hidden, mask, pooling).flatten().tolist() for pooling in ("cls", "last", "mean")]
    assert pooled == [[1, 2], [2, 6], [1.5, 4]]


def plain_embedder(folder, pooling):
    model, tokenizer = (
        loader.from_pretrained(folder) for loader in (transformers.AutoModel, transformers.AutoTokenizer)
    )

    def embed(text):
        hidden = model(torch.tensor([tokenizer.encode(text)[:32]])).last_hidden_state[0]
        return {"cls": hidden[0], "last": hidden[-1], "mean": hidden.mean(0)}[pooling]

    return model, embed


def plain_scores(embed, rows, similarity):
    """For each row, its own key's score and those of its negatives."""
    vectors = {text: embed(text) for row in rows for text in row.values()}
    score = (lambda a, b: torch.cosine_similarity(a, b, 0) / 0.05) if similarity == "cosine" else torch.dot
    for row in rows:
        negatives = [other["k_text"] for other in rows if other["k_text"] not in row.values()]
        yield torch.stack([score(vectors[row["q_text"]], vectors[key]) for key in [row["k_text"], *negatives]])


@pytest.mark.parametrize(
    ("family", "pooling", "similarity", "rows_at_once"),
    [("bert", "cls", "dot", 3), ("bert", "mean", "cosine", 16), ("llama", "last", "cosine", 2)],
)
def test_loss_gradient_and_ranks_equal_plain_ones(runs, model_folder, family, pooling, similarity, rows_at_once):
    settings = {"model_name": model_folder(family), "similarity": similarity, "batch_size_per_device": rows_at_once}
    settings |= {"pooling": "mean" if pooling == "mean" else "auto", "eval_batch_size_per_device": rows_at_once}
    settings |= {"test_sample": "first"}
    run = runs.train(global_batch_size=11, eval_at_start=True, max_grad_norm=0, train_pools=2, **settings)
    model, embed = plain_embedder(model_folder(family), pooling)
    loss = sum(-scores.log_softmax(0)[0] for scores in plain_scores(embed, edges(11), similarity)) / 11
    loss.backward()
    assert run.column("train_loss_batch") == pytest.approx([loss.item()], abs=1e-4)
    found = run.tensors(1, "exp_avg")
    for name, parameter in model.named_parameters():
        if parameter.grad is not None:
            torch.testing.assert_close(10 * found[f"model.{name}"], parameter.grad, atol=1e-4, rtol=1e-3)

    pools = [edges(9, seed=1)[start : start + 4] for start in (0, 4)]
    ranks = [int((scores >= scores[0]).sum()) for pool in pools for scores in plain_scores(embed, pool, similarity)]
    untuned = run.events("eval")[0]
    assert untuned["mrr"] == pytest.approx(sum(1 / rank for rank in ranks) / 8)
    assert untuned["edges_beyond_last_pool"] == 1 and 0 < untuned["training_edges/mrr"] <= 1


@pytest.mark.parametrize("asked", [{}, {"disable_dropout": False}, {"lora_dropout": 0.3, "lr": 0.1}])
def test_dropout_is_off_unless_asked_for(runs, model_folder, asked):
    folder = model_folder("bert", hidden_dropout_prob=0.3, attention_probs_dropout_prob=0.3)
    settings = {"model_name": folder, "max_steps": 2, "test_path": None} | asked
    whole, in_pieces = (runs.train(f"run{rows}", batch_size_per_device=rows, **settings) for rows in (4, 1))
    assert (whole.column("grad_norm") == pytest.approx(in_pieces.column("grad_norm"), rel=1e-4)) == (not asked)


def test_both_passes_draw_the_same_dropout(runs, model_folder, monkeypatch):
    outputs, embed = [], TextEncoder.embed
    monkeypatch.setattr(TextEncoder, "embed", lambda *given: outputs.append(embed(*given)) or outputs[-1])
    folder = model_folder("bert", hidden_dropout_prob=0.3, attention_probs_dropout_prob=0.3)
    runs.train(model_name=folder, batch_size_per_device=2, as_test=True, test_path=None, disable_dropout=False)
    assert len(outputs) == 4
    torch.testing.assert_close(outputs[:2], outputs[2:])


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("bert", {"lora": True, "similarity": "cosine"}),
        ("bert", {"pooling": "mean"}),
        ("llama", {}),
        ("gpt2", {"lora_config": LORA, "pooling": "mean"}),
    ],
)
def test_sentence_transformers_loads_the_export_and_gives_the_same_embeddings(
    runs, model_folder, monkeypatch, command, family, settings
):
    from sentence_transformers import SentenceTransformer

    tasks, export = [], LinkPrediction.export
    monkeypatch.setattr(LinkPrediction, "export", lambda *given: tasks.append(given[0]) or export(*given))
    run = runs.train(model_name=model_folder(family, adds_bos=True), lr=1e-2, **settings)
    (task,), texts = tasks, ["a cat", "the dog ran " * 20]
    with torch.no_grad():
        ours = task.eval()(task.collate([task.encode(dict(zip(task.columns, texts, strict=True)))]))["embeddings"]
    loaded = SentenceTransformer(str(run.model), device="cpu")
    torch.testing.assert_close(loaded.encode(texts, convert_to_tensor=True), ours, atol=1e-5, rtol=1e-5)
    assert loaded.similarity_fn_name == settings.get("similarity", "dot")
    if settings.get("lora"):
        assert run.summary["trainable_parameters"] == run.summary["expected_lora_parameters"] == 2 * 2 * 8 * 64
        assert json.loads((run.model / "adapter_config.json").read_text())["lora_dropout"] == 0
    assert "a text encoder" in command("generate", run.path, "--prompt", "a", status=2)


def test_a_sentence_transformers_model_keeps_its_own_ways_also_as_the_base(runs, model_folder, tmp_path, command):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    def saved(name, *further):
        plain = shutil.copytree(model_folder("bert"), tmp_path / "plain", dirs_exist_ok=True)
        (plain / "chat_template.jinja").unlink()
        encoder = modules.Transformer(str(plain), max_seq_length=40)
        SentenceTransformer(modules=[encoder, modules.Pooling(32, "mean"), *further]).save(str(tmp_path / name))
        return str(tmp_path / name)

    base, texts = saved("base", modules.Normalize()), ["a cat", "the dog ran " * 20]
    run = runs.train(model_name=base, lr=1e-30)
    theirs, ours = (SentenceTransformer(str(folder), device="cpu") for folder in (base, run.model))
    torch.testing.assert_close(*(model.encode(texts, convert_to_tensor=True) for model in (theirs, ours)))
    assert (ours.similarity_fn_name, ours.max_seq_length) == ("cosine", 40)

    other = runs.train("other", model_name=base, lr=1e-30, pooling="cls", similarity="dot", ctx_len=8)
    found = json.loads(command("compare", other.path, "--json", "--output", tmp_path / "page.html"))
    assert found["base"]["eval_loss"] == pytest.approx(run.summary["eval_loss"])
    assert other.summary["eval_loss"] != pytest.approx(run.summary["eval_loss"])
    with pytest.raises(UsageError, match=r"has a Dense module.*--pooling"):
        runs.train("dense", model_name=saved("dense-base", modules.Dense(32, 8)))


def test_too_few_test_edges_and_a_decoders_first_token_are_refused(runs, model_folder):
    with pytest.raises(UsageError, match="9 edges, fewer than one pool of 256"):
        runs.train(pool_size=256)
    with pytest.raises(UsageError, match="first token sees no other"):
        runs.train(model_name=model_folder(), pooling="cls")
