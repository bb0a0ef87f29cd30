"""--task distill. test_every_task.py has its backends and its resume."""

import json

import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy, kl_div

from tests import tiny
from tests.export import vocabularies
from tests.runs import LORA, assert_same_run
from tests.tasks.rows import set_up
from tests.tasks.test_grpo import sampled  # noqa: F401 (a fixture)
from tests.test_evaluation import LargestTensor
from trainloop import UsageError
from trainloop.tasks.distill.task import Distillation

ROWS = [row | {"prompt": "the cat sat on a mat " * 3 + row["prompt"]} for row in tiny.rows(4)]


def encoded(rows):
    encode = tiny.tokenizer().encode
    return [(encode(row["prompt"]), [*encode(row["completion"]), 1]) for row in rows]


def logits_and_labels(folders, pairs):
    student, teacher = (transformers.AutoModelForCausalLM.from_pretrained(folder) for folder in folders)

    def logits(model):
        rows = [
            model(input_ids=torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1] for prompt, answer in pairs
        ]
        return torch.cat(rows)

    return student, logits(student), logits(teacher).detach(), torch.tensor([t for _, answer in pairs for t in answer])


def assert_first_update(run, student, loss):
    loss.backward()
    assert run.column("train_loss_batch") == pytest.approx([loss.item()], abs=1e-5)
    found = {name.removeprefix("model."): 10 * moment for name, moment in run.tensors(1, "exp_avg").items()}
    expected = {name: weight.grad for name, weight in student.named_parameters()}
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=1e-3)


@pytest.fixture
def distill(runs, monkeypatch):
    monkeypatch.setattr("trainloop.models.fast.scoring.LOGITS_PER_CHUNK", {"cpu": 1})  # 64 labels at a time
    settings = {"train_path": runs.file("rows.jsonl", ROWS), "test_path": None, "max_steps": 1, "max_grad_norm": 0}
    return set_up(runs, "distill", **settings)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("reverse", "temperature"), [(False, 1.0), (True, 1.0), (False, 2.0)])
def test_loss_and_gradient_are_trls(distill, model_folder, reverse, temperature):
    from trl.trainer.distillation_trainer import _chunked_divergence_loss

    folders = model_folder(), model_folder("mistral", hidden_size=48)
    run = distill.train(teacher=folders[1], reverse_kl=reverse, distill_temperature=temperature)
    student, teacher = (transformers.AutoModelForCausalLM.from_pretrained(folder) for folder in folders)

    def hidden(model):
        pairs = encoded(ROWS)
        rows = [model.model(torch.tensor([p + a])).last_hidden_state[:, len(p) - 1 : -1] for p, a in pairs]
        return torch.cat(rows, dim=1)

    ours, theirs = hidden(student), hidden(teacher).detach()
    heads = student.lm_head.weight, teacher.lm_head.weight.detach()
    loss, *_ = _chunked_divergence_loss(
        ours, theirs, *heads, torch.ones(ours.shape[:2]), float(reverse), temperature=temperature
    )
    assert_first_update(run, student, temperature**2 * loss)  # TRL leaves that factor out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("student", "teacher", "settings"),
    [
        ("gemma2", "padded", {}),
        ("padded", "cohere", {}),
        ("phi", "mamba", {}),
        ("llama", "padded", {"no_fast_path": True}),
    ],
)
def test_the_mix_with_labels_between_other_families_and_padded_vocabularies(
    distill, model_folder, student, teacher, settings
):
    folders = [model_folder(vocab_size=384) if name == "padded" else model_folder(name) for name in (student, teacher)]
    run = distill.train(
        model_name=folders[0], teacher=folders[1], label_weight=0.25, distill_temperature=2.0, **settings
    )
    model, ours, theirs, labels = logits_and_labels(folders, encoded(ROWS))
    softened = [(logits[:, : tiny.VOCAB] / 2).log_softmax(1) for logits in (ours, theirs)]
    kl = kl_div(*softened, log_target=True, reduction="batchmean")
    assert_first_update(run, model, 0.75 * 4 * kl + 0.25 * cross_entropy(ours, labels))
    assert run.column("kl") == pytest.approx([kl.item()], abs=1e-5)


@pytest.mark.slow
def test_on_policy_scores_the_students_own_samples(distill, sampled):  # noqa: F811
    run = distill.train(on_policy=True, reverse_kl=True, max_completion_length=9)
    pairs = [(prompt, sample.ids) for prompt, (sample,) in sampled]
    assert sorted(prompt for prompt, _ in pairs) == sorted(prompt for prompt, _ in encoded(ROWS))
    model, ours, theirs, _ = logits_and_labels([distill.common["model_name"], distill.common["teacher"]], pairs)
    softened = [logits[:, : tiny.VOCAB].log_softmax(1) for logits in (theirs, ours)]
    assert_first_update(run, model, kl_div(*softened, log_target=True, reduction="batchmean"))


def test_an_adapter_on_the_head_and_shared_labels_give_the_plain_run(distill):
    rows = [{"text": "the cat sat on a mat " * 4 + row["completion"]} for row in ROWS]
    settings = {"lora_config": LORA | {"target_modules": ["lm_head", "q_proj"]}, "max_steps": 3}
    settings |= {"train_path": distill.file("text.jsonl", rows)}
    assert_same_run(distill.train(**settings), distill.train("plain", no_fast_path=True, **settings))


def test_no_tensor_holds_all_logits(distill, model_folder, monkeypatch):
    vocabulary, watcher, forward = 20000, LargestTensor(), Distillation.forward

    def watched(*arguments):
        with watcher:
            return forward(*arguments)

    monkeypatch.setattr(Distillation, "forward", watched)
    folders = {
        "model_name": model_folder(vocab_size=vocabulary),
        "teacher": model_folder("qwen3", vocab_size=vocabulary),
    }
    distill.train(train_path=distill.file("many.jsonl", tiny.rows(16)), global_batch_size=16, **folders)
    assert 32 * vocabulary < watcher.elements <= 64 * vocabulary


def test_the_teacher_counts_in_the_plan_and_stays_out_of_the_export(distill, model_folder, command):
    large = model_folder(hidden_size=256, intermediate_size=8192)

    def peak(teacher):
        return json.loads(command("check", "--json", *distill.flags(teacher=teacher)))["plan"]["single"]["peak_gb"]

    weights = 4 * sum(
        weight.numel() for weight in transformers.AutoModelForCausalLM.from_pretrained(large).parameters()
    )
    assert weights < 1e9 * (peak(large) - peak(model_folder())) < 1.5 * weights  # with its activations
    assert distill.train().weights.keys() == tiny.model().state_dict().keys()


def test_mistakes_are_refused(distill, runs, tmp_path):
    other = tiny.save(tmp_path / "other", vocab_size=vocabularies.SIZE)
    vocabularies.byte_level("qwen").save_pretrained(other)
    for settings, message in [
        ({"teacher": other}, "tokenizers of --teacher .* differ"),
        ({"teacher": None}, "needs a --teacher"),
        ({"teacher": distill.train("adapter", lora_config=LORA).path}, "trainloop merge"),
        ({"temperature": 2.0}, "--distill-temperature is that of the loss"),
        ({"on_policy": True, "train_path": runs.file("text.jsonl", [{"text": "a cat"}])}, "plain text has none"),
    ]:
        with pytest.raises(UsageError, match=message):
            distill.train(**settings)
