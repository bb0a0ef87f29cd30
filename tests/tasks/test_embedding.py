"""--task embedding. test_every_task.py has its backends and its resume."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import trainloop
from tests.runs import assert_same_run, first_are_quick, planned
from tests.tasks.rows import searches
from tests.tasks.test_links import plain_embedder
from trainloop import UsageError
from trainloop.config.flags import config_from_dict
from trainloop.config.resolve import Surroundings, resolve

pytestmark = pytest.mark.filterwarnings("ignore")
PROMPTS = {"query": "one: ", "document": "two: "}


@pytest.fixture
def search_model(model_folder, tmp_path):
    from sentence_transformers import SentenceTransformer

    SentenceTransformer(model_folder("bert", chat_template=None), prompts=PROMPTS, device="cpu").save(
        str(tmp_path / "search")
    )
    return str(tmp_path / "search")


@pytest.fixture(autouse=True)
def searching(runs, model_folder):
    runs.common |= {"task": "embedding", "model_name": model_folder("bert"), "test_path": None}


@pytest.fixture
def prepare(runs):
    """The task and its data, from rows or a file, without any training."""

    def prepared(rows, **settings):
        path = runs.file("rows.jsonl", rows) if isinstance(rows, list) else str(rows)
        return planned(resolve(config_from_dict(runs.settings(train_path=path, **settings)), Surroundings()))

    return prepared


def texts_of(task, examples):
    decode = task.encoder.tokenizer.decode
    pairs = examples.fetch(range(len(examples)))
    return [[decode(text.ids, skip_special_tokens=True) for text in pair.sequences] for pair in pairs]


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
        "global_batch_size": 7,
        "max_grad_norm": 0,
    }
    run = runs.train(model_name=search_model, batch_size_per_device=rows_at_once, **settings)
    prompts = dict(zip(rows[0], [PROMPTS["query"], PROMPTS["document"], PROMPTS["document"]], strict=True))
    columns = [model.preprocess([row[name] for row in rows], prompt=prompt) for name, prompt in prompts.items()]
    loss = MultipleNegativesRankingLoss(model)(columns, None)
    loss.backward()
    assert run.column("train_loss_batch") == pytest.approx([loss.item()], abs=1e-5)
    found = run.tensors(1, "exp_avg")
    for name, weight in model[0].auto_model.named_parameters():
        if weight.grad is not None:
            torch.testing.assert_close(10 * found[f"model.{name}"], weight.grad, atol=1e-4, rtol=1e-3)


# Each passage is a positive of two queries, and a hard negative of a third. The last row contradicts an earlier one.
SHARED = [
    {"query": "a cat", "pos": ["on the mat", "under a tree"], "neg": ["red"]},
    {"query": "the dog", "pos": ["under a tree", "red"], "neg": ["blue world"]},
    {"query": "Hello", "pos": ["red", "blue world"], "neg": ["on the mat"]},
    {"query": "yes no", "pos": ["blue world"], "neg": []},
    {"query": "yes no", "pos": ["on the mat"], "neg": ["under a tree", "blue world"]},
]


def as_pairs(rows):
    return [{"query": row["query"], "positive": text, "negatives": row["neg"]} for row in rows for text in row["pos"]]


def plain_loss(embed, update, all_pairs):
    passages = [text for pair in update for text in (pair["positive"], *pair["negatives"])]
    losses = []
    for pair in update:
        positives = [other["positive"] for other in all_pairs if other["query"] == pair["query"]]
        candidates = [pair["positive"], *(text for text in passages if text not in positives)]
        cosines = torch.cosine_similarity(embed(pair["query"]), torch.stack([embed(text) for text in candidates]))
        losses.append(-(20 * cosines).log_softmax(0)[0])
    return torch.stack(losses).mean()


@pytest.mark.parametrize(("rows", "rows_at_once"), [(SHARED, 1), (as_pairs(SHARED), 16)], ids=["lists", "rows"])
def test_no_positive_of_a_query_is_its_negative_in_any_update(runs, prepare, model_folder, rows, rows_at_once):
    pairs = as_pairs(SHARED)
    task, data = prepare(rows)
    updates = [[pairs[row] for row in task.make_schedule(data).rows(step)] for step in (1, 2)]
    settings = {"batch_size_per_device": rows_at_once, "lr": 1e-30, "max_grad_norm": 0, "save_steps": 1}
    run = runs.train(train_path=runs.file("rows.jsonl", rows), **settings)

    model, embed = plain_embedder(model_folder("bert"), "mean")
    losses = [plain_loss(embed, update, pairs) for update in updates]
    assert run.column("train_loss_batch") == pytest.approx([loss.item() for loss in losses], abs=1e-5)
    assert plain_loss(embed, updates[0], updates[0]) > losses[0] + 0.01  # so the other update's rows do matter
    losses[0].backward()
    found = run.tensors(1, "exp_avg")
    for name, weight in model.named_parameters():
        if weight.grad is not None:
            torch.testing.assert_close(10 * found[f"model.{name}"], weight.grad, atol=1e-4, rtol=1e-3)


def test_two_ranks_know_the_positives_of_each_others_rows(runs, two_ranks):
    runs.common |= {"train_path": runs.file("rows.jsonl", SHARED), "lr": 1e-4}
    assert_same_run(two_ranks.train(runs, "run", batch_size_per_device=1), runs.train("alone"))


def test_rows_without_any_negative_have_no_loss(runs, prepare, caplog):
    rows = [{"query": "a cat", "positive": text} for text in ("red", "blue", "on the mat")]
    prepare([*rows, {"query": "the dog", "positive": "red"}])
    prepare([*rows, rows[0] | {"negative": "a tree"}])
    assert "nothing is learned" not in caplog.text
    prepare([*rows, rows[0] | {"negative": "blue"}])
    assert "nothing is learned" in caplog.text
    run = runs.train(train_path=runs.file("rows.jsonl", rows))
    assert run.column("train_loss_batch") == run.column("grad_norm") == [0]


FIELDS = {"prompt_field": "Question", "completion_field": "answers.good", "negative_field": ["answers.bad", "worse"]}
LISTS = {"query": "a cat", "pos": ["red", "blue"], "neg": ["[1] no", "yes"]}


@pytest.mark.parametrize(
    ("rows", "settings", "unused"),
    [
        ([LISTS | {"pos_scores": [9, 8], "neg_scores": [1, 0], "prompt": "one"}], {}, "pos_scores neg_scores prompt"),
        ([{"anchor": "a cat", "positive": ["red", "blue"], "negative_1": "[1] no", "negative_2": "yes"}], {}, ""),
        ([pair | {"label": True, "score": 1.0, "scores": [0.9, 0.2, 0.1]} for pair in as_pairs([LISTS])], {}, "scores"),
        (
            [
                {
                    "question": "a cat",
                    "answers": {"good": ["red", "blue"], "bad": ["[1] no"]},
                    "worse": "yes",
                    "neg": "a",
                }
            ],
            FIELDS,
            "neg",
        ),
    ],
)
def test_each_form_gives_the_same_pairs_and_reports_its_other_columns(prepare, rows, settings, unused):
    task, data = prepare(rows, **settings)
    assert texts_of(task, data.train) == [["a cat", "red", "[1] no", "yes"], ["a cat", "blue", "[1] no", "yes"]]
    assert list(data.train.parts[0].statistics.unused) == unused.split()


def test_a_table_has_its_lists_as_json_and_no_empty_label(prepare, tmp_path):
    def table(last_label):
        with (tmp_path / "rows.csv").open("w", newline="") as file:
            rows = [["a cat", '["red", "blue"]', '["no"]', "1"], ["the dog", "[1] yes", "", last_label]]
            csv.writer(file).writerows([["query", "pos", "neg", "label"], *rows])
        return file.name

    task, data = prepare(table("TRUE"))
    assert texts_of(task, data.train) == [["a cat", "red", "no"], ["a cat", "blue", "no"], ["the dog", "[1] yes"]]
    with pytest.raises(UsageError, match=r"rows.csv:3: its 'label' is not 1"):
        prepare(table(""))
    task, data = prepare(table("0.9"), where=["label>=0.8"])
    assert len(data.train) == 3


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        ({"label": 0}, {}, "--where label=1"),
        ({"label": False}, {}, "--where label=1"),
        ({"label": "contradiction"}, {}, "--where label=1"),
        ({"score": 0.9}, {}, "--where 'score>=0.8'"),
        ({"score": 5}, {}, "--where 'score>=0.8'"),
        ({"labels": [1, 0]}, {}, "its 'labels' are not all 1"),
        ({"pos": []}, {}, "'pos' is empty"),
        ({"pos": ["red", {"text": "blue"}]}, {}, r"'pos\[1\]' is .*not text"),
        ({"neg": "['no', 'yes']"}, {}, "not valid JSON"),
        ({}, {"prompt_field": "question"}, "no column 'question'.*--prompt-field"),
        ({}, {"negative_field": ["wrong"]}, "no column 'wrong'.*--negative-field"),
    ],
)
def test_a_row_that_would_train_wrongly_is_refused(prepare, change, settings, message):
    with pytest.raises(UsageError, match=message):
        prepare([LISTS, LISTS | change], **settings)


@pytest.mark.parametrize("seed", range(3))
def test_a_split_keeps_the_pairs_of_a_query_together(prepare, seed):
    task, data = prepare([*SHARED[:2], *as_pairs(SHARED[1:]), SHARED[4]], test_size=0.4, seed=seed)
    train, test = (texts_of(task, examples) for examples in (data.train, *data.tests.values()))
    assert len(train) + len(test) == 11
    assert not {texts[0] for texts in train} & {texts[0] for texts in test}


@pytest.mark.parametrize("rows", [[LISTS], as_pairs([LISTS])])
def test_a_single_query_cannot_be_split(prepare, rows):
    with pytest.raises(UsageError, match="--test-size cannot split"):
        prepare(rows, test_size=0.5)


def test_a_test_query_that_has_been_trained_on_is_left_out_with_all_its_positives(runs, prepare):
    task, data = prepare([{"query": "a cat", "positive": "yes"}], test_path=runs.file("test.jsonl", SHARED[:2]))
    assert [texts[0] for texts in texts_of(task, data.tests["test"])] == ["the dog"] * 2


def test_a_cross_encoder_is_refused_unless_its_transformer_is_asked_for(runs, prepare, model_folder, tmp_path):
    from sentence_transformers import CrossEncoder, SentenceTransformer

    plain, by_library, causal, converted = (str(tmp_path / name) for name in ("a", "b", "c", "d"))
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(model_folder("bert"), num_labels=1)
    classifier.save_pretrained(shutil.copytree(model_folder("bert", chat_template=None), plain))
    CrossEncoder(plain, device="cpu").save(by_library)
    CrossEncoder(model_folder("llama", chat_template=None), device="cpu").save(causal)
    for folder in (plain, by_library, causal):
        with pytest.raises(UsageError, match=r"is a cross-encoder.*--pooling"):
            prepare(SHARED, model_name=folder)
    with pytest.raises(UsageError, match="is a cross-encoder"):
        trainloop.train(model=classifier, **runs.settings(train_path=runs.file("rows.jsonl", SHARED), model_name=None))
    assert prepare(SHARED, model_name=plain, pooling="cls")[0].encoder.pooling == "cls"

    SentenceTransformer(plain, device="cpu").save(converted)
    shutil.copy(f"{plain}/config.json", converted)
    assert prepare(SHARED, model_name=converted)[0].encoder.pooling == "mean"


MODEL, TEXT, POOLING = "config_sentence_transformers.json", "sentence_bert_config.json", "1_Pooling/config.json"
OTHER_PROMPTS = {"prompts": {"search": "yes ", "passage": "no "}, "default_prompt_name": "search"}
ALL_SETTINGS = {
    MODEL: OTHER_PROMPTS | {"prompts": OTHER_PROMPTS["prompts"] | PROMPTS, "truncate_dim": 12, "of_a_later_version": 1},
    TEXT: {"max_seq_length": 14, "query_length": 9, "document_length": 20, "unpad_inputs": False},
}
SPACED = [" a cat ", "the dog\n", "  red", "the cat sat on the mat " * 8]


def edited(folder, changes):
    for name, settings in changes.items():
        file = Path(folder, name)
        file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    return folder


def loaded(folder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu")


def all_vectors(model):
    calls = {name: getattr(model, name)(SPACED) for name in ("encode", "encode_query", "encode_document")}
    return calls | {f"prompt {name}": model.encode(SPACED, prompt_name=name) for name in model.prompts}


@pytest.mark.parametrize(
    ("changes", "settings"),
    first_are_quick(
        1,
        [
            (ALL_SETTINGS, {}),
            (ALL_SETTINGS, {"lora": True}),
            ({MODEL: OTHER_PROMPTS}, {}),
            ({MODEL: OTHER_PROMPTS, POOLING: {"include_prompt": False, "pooling_mode": "mean"}}, {}),
        ],
    ),
)
def test_training_and_the_export_embed_as_the_base_does(runs, search_model, command, changes, settings):
    base = loaded(edited(search_model, changes))
    rows = [{"query": query, "positive": f" yes {query}"} for query in SPACED]
    path = runs.file("rows.jsonl", rows)
    settings = settings | {"train_path": path, "test_path": path, "keep_seen_test_rows": True}
    run = runs.train(model_name=search_model, lr=1e-30, max_steps=1, **settings)

    torch.testing.assert_close(all_vectors(loaded(run.model)), all_vectors(base))
    assert json.loads((run.model / MODEL).read_text()) == json.loads(Path(search_model, MODEL).read_text())
    scores = 20 * base.similarity(base.encode_query(SPACED), base.encode_document([row["positive"] for row in rows]))
    loss = pytest.approx(torch.nn.functional.cross_entropy(scores, torch.arange(4)).item(), abs=1e-4)
    assert run.column("train_loss_batch") == [loss]
    assert run.summary["eval_loss"] == loss
    assert json.loads(command("evaluate", run.path, "--test-path", path, "--keep-seen-test-rows"))["eval_loss"] == loss


@pytest.mark.parametrize("truncate_dim", first_are_quick(1, [12, None]))
def test_a_checkpoint_that_names_no_truncation_was_trained_on_whole_vectors(runs, search_model, truncate_dim):
    base = edited(search_model, {MODEL: {"truncate_dim": truncate_dim}})
    runs.common |= {"model_name": base, "train_path": runs.file("rows.jsonl", triples(4))}
    runs.train(max_steps=1).remove_from_manifests("identity", "truncation_of_vectors")
    if truncate_dim:
        with pytest.raises(UsageError, match="the truncation of vectors changed"):
            runs.train(max_steps=2, resume=True)
    assert runs.train(max_steps=2, resume=True, allow_changes=bool(truncate_dim)).summary["steps"] == 2


def test_a_flag_changes_only_its_own_setting(runs, search_model):
    base = loaded(edited(search_model, ALL_SETTINGS))
    settings = {"train_path": runs.file("rows.jsonl", triples(4)), "query_prompt": "red ", "ctx_len": 30}
    run = runs.train(model_name=search_model, lr=1e-30, max_steps=1, **settings)
    base.prompts["query"] = "red "
    base.max_seq_length = base[0].query_length = base[0].document_length = 30
    torch.testing.assert_close(all_vectors(loaded(run.model)), all_vectors(base))


def test_the_passages_of_a_corpus_are_those_of_encode_document(runs, prepare, search_model):
    base = loaded(edited(search_model, ALL_SETTINGS))
    files = {"test_path": runs.file("test.jsonl", triples(2))}
    files["test_corpus_path"] = runs.file("corpus.jsonl", [{"text": text} for text in SPACED])
    task, _ = prepare(SHARED, model_name=search_model, **files)
    expected = [base.preprocess([text], PROMPTS["document"], task="document")["input_ids"][0] for text in SPACED]
    assert task._corpus == [tuple(ids.tolist()) for ids in expected]


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({TEXT: {"processing_kwargs": {"text": {"add_special_tokens": False}}}}, {}, "processing_kwargs in its"),
        ({TEXT: {"do_lower_case": True}}, {}, "do_lower_case in its"),
        ({POOLING: {"include_prompt": False}}, {}, "leaves out the prompt"),
        ({POOLING: {"include_prompt": False}, MODEL: {"prompts": {}}}, {"query_prompt": "a"}, "leaves out the prompt"),
    ],
)
def test_a_setting_that_training_cannot_follow_is_refused_or_left_out(
    runs, prepare, search_model, changes, settings, message
):
    settings = settings | {"model_name": edited(search_model, changes)}
    with pytest.raises(UsageError, match=f"{message}.*--pooling"):
        prepare(SHARED, **settings)
    chosen = prepare(SHARED, pooling="mean", **settings)[0].encoder.sentence_config
    assert chosen.of_text == chosen.of_pooling == {}
    assert chosen.prompt("query") == settings.get("query_prompt", PROMPTS["query"])


@pytest.fixture
def mine(search_model, tmp_path):
    """Its rows and their file. The first query has two positives."""
    from datasets import Dataset
    from sentence_transformers.util import mine_hard_negatives

    def mined(**options):
        pairs = [{"query": row["query"], "positive": row["positive"]} for row in searches(6)]
        pairs.append(pairs[0] | {"positive": "under a tree"})
        rows = mine_hard_negatives(Dataset.from_list(pairs), loaded(search_model), num_negatives=2, **options)
        rows.to_json(tmp_path / "mined.jsonl")
        return rows.to_list(), str(tmp_path / "mined.jsonl")

    return mined


@pytest.mark.parametrize(
    "options",
    first_are_quick(
        1,
        [
            {"output_format": form, "output_scores": scores}
            for scores in (True, False)
            for form in ("n-tuple", "triplet")
        ]
        + [{"output_format": "n-tuple", "include_positives": True}],
    ),
    ids=str,
)
def test_mined_negatives_train_as_they_are(runs, mine, model_folder, options):
    rows, path = mine(**options)
    run = runs.train(train_path=path, global_batch_size=len(rows), max_steps=1)
    pairs = [row | {"negatives": [text for name, text in row.items() if "negative" in name]} for row in rows]
    assert sum(len(pair["negatives"]) for pair in pairs) == 14
    loss = plain_loss(plain_embedder(model_folder("bert"), "mean")[1], pairs, pairs)
    assert run.column("train_loss_batch") == pytest.approx([loss.item()], abs=1e-5)


@pytest.mark.parametrize("output_scores", [False, True])
@pytest.mark.parametrize("output_format", ["labeled-pair", "labeled-list"])
def test_mined_negatives_among_the_positives_are_refused(prepare, mine, output_format, output_scores):
    _, path = mine(output_format=output_format, output_scores=output_scores)
    with pytest.raises(UsageError, match=r'would train as (a )?positive.*output_format="n-tuple"'):
        prepare(path)


def with_several_positives():
    """With 1 to 13 positives. Every other query has them as a list, and the others as rows that lie far apart."""
    texts = iter(row["positive"] for row in searches(60, seed=3))
    rows = [
        {"query": row["query"], "pos": [next(texts) for _ in range(1 + 2 * index)], "neg": [next(texts)]}
        for index, row in enumerate(searches(7, seed=1))
    ]
    rows[1]["pos"].append(rows[0]["pos"][0])
    return rows, [*rows[::2], *sorted(as_pairs(rows[1::2]), key=lambda pair: pair["positive"])]


@pytest.mark.parametrize("with_corpus", [False, True])
def test_the_export_ranks_in_sentence_transformers_as_it_was_evaluated(runs, search_model, command, with_corpus):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator

    tests, as_written = with_several_positives()
    others = [row["positive"] + " more" for row in searches(30, seed=2)] * with_corpus
    settings = {"train_path": runs.file("rows.jsonl", triples(8)), "test_path": runs.file("test.jsonl", as_written)}
    if with_corpus:
        settings["test_corpus_path"] = runs.file("corpus.jsonl", [{"text": text} for text in others])
    run = runs.train(model_name=search_model, **settings)

    queries = {row["query"]: row["query"] for row in tests}
    corpus = {text: text for row in tests for text in row["pos"] + row["neg"] + others}
    relevant = {row["query"]: set(row["pos"]) for row in tests}
    evaluator = InformationRetrievalEvaluator(queries, corpus, relevant, mrr_at_k=[10, len(corpus)])
    theirs = evaluator(SentenceTransformer(str(run.model), device="cpu"))
    names = {
        "ndcg_at_10": "ndcg@10",
        "recall_at_1": "recall@1",
        "recall_at_10": "recall@10",
        "mrr_at_10": "mrr@10",
        "mrr": f"mrr@{len(corpus)}",
    }
    evaluated = json.loads(command("evaluate", run.path, "--test-path", settings["test_path"]))
    for ours, name in names.items():
        assert run.summary[ours] == pytest.approx(theirs[f"cosine_{name}"]) == evaluated[ours]
    assert run.summary["mrr_at_10"] < run.summary["mrr"] and run.summary["ranked_passages"] == len(corpus)


def test_each_test_set_says_how_many_passages_were_ranked(runs):
    sets = [runs.file("a.jsonl", SHARED[:1]), runs.file("b.jsonl", SHARED[1:])]
    corpus = runs.file("corpus.jsonl", [{"text": "red"}, {"text": "two"}])
    run = runs.train(train_path=runs.file("rows.jsonl", triples(4)), test_path=sets, test_corpus_path=corpus)
    assert [run.summary[f"{prefix}ranked_passages"] for prefix in ("a/", "b/", "")] == [4, 5, 5]
