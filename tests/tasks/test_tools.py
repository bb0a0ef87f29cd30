"""Tools, end to end: grading calls, generating with them, and GRPO over several turns."""

import asyncio
import json
import random
import threading
from functools import wraps

import numpy as np
import pydantic
import pytest
import torch
import transformers

import trainloop
from tests import tool_chats
from tests.faults import injected
from tests.runs import BACKENDS, MAIN_BACKENDS, assert_same_run, first_are_quick
from tests.tool_chats import CLEAR, TOOLS, calling, chat, look, said
from trainloop import TrainingError, UsageError
from trainloop.config.objects import Objects, take_objects
from trainloop.config.tasks.grpo import ToolSettings
from trainloop.data.text.conversation import Call, Turn
from trainloop.evaluation.bootstrap import resampled
from trainloop.grading.row_metrics import Answer, CountTable
from trainloop.grading.tool_calls import TOOL_CALL_METRICS, CallTurn
from trainloop.models.sampling.decode_loop import DecodeLoop
from trainloop.tasks.grpo.task import Grpo
from trainloop.tasks.tools import NO_ENVIRONMENT, Toolbox

LOOK = "tests.tool_chats:look"
ROWS = [{"prompt": [{"role": "user", "content": text}]} for text in ("one", "the cat", "one ", "a dog")]


def by_length(completions, **_):
    return [len(messages) + len(messages[-1]["content"]) / 10 for messages in completions]


class Farm:
    def reset(self, seed, Animal=None, **row):
        self.colour, self.looks = random.Random(seed).choice(["red", "blue"]), 0
        return Animal

    def look(self, at: str) -> str:
        """Looks.

        Args:
            at: What.
        """
        self.looks += 1
        return self.colour

    def get_reward(self):
        return self.looks * len(self.colour)


@pytest.fixture
def taught(baselines):
    return tool_chats.taught(baselines)


@pytest.fixture
def agent(runs, taught):
    runs.common |= {"task": "grpo", "model_name": str(taught.model), "tools": [LOOK], "test_path": None}
    runs.common |= {"train_path": runs.file("rows.jsonl", ROWS), "reward": [f"{__name__}:by_length"], "lr": 1e-4}
    runs.common |= {"num_generations": 4, "max_completion_length": 90, "max_steps": 3}
    return runs


@pytest.fixture
def played(monkeypatch):
    """The episodes of each group."""
    groups, scored = [], Grpo._scored

    def noting(self, rows, episodes, progress, **options):
        groups.extend(episodes)
        return scored(self, rows, episodes, progress, **options)

    monkeypatch.setattr(Grpo, "_scored", noting)
    return groups


# Grading and generating


def test_calls_are_graded_at_every_turn(runs, taught, command, tmp_path):
    """The model knows CLEAR by heart, so each row below differs from what it does in a known way."""
    rows = [*CLEAR, chat("the cat", ("dog", "red"), answer="red"), chat("a dog", answer="no")]
    rows.append(chat("Hello", ("cat", "red"), answer="red"))
    flags = ["--test-path", runs.file("test.jsonl", rows), "--keep-seen-test-rows"]
    found = json.loads(command("evaluate", taught.path, *flags, "--metrics", "tool_call"))
    assert found["tool_call_name"] == 3 / 4 and found["tool_call_arguments"] == 2 / 4
    assert found["tool_call_unwanted"] == pytest.approx(1 / 6)
    assert found["tool_call"] == pytest.approx((2 / 4 + 5 / 6) / 2)

    printed = command("compare", taught.path, *flags, "--max-new-tokens", 30, "--output", tmp_path / "page.html")
    assert "tool_call_arguments" in printed and "→ look(at=&#34;dog&#34;)" in (tmp_path / "page.html").read_text()
    assert "tool_call needs chats with tools" in command("finetune", *runs.flags(metrics=["tool_call"]), status=2)


def test_the_export_keeps_shared_tools_and_generate_runs_them(runs, taught, command):
    assert json.loads((taught.model / "trainloop.json").read_text())["tools"] == TOOLS
    assert command("generate", taught.path, "--prompt", "a dog") == '→ look(at="dog")\n'
    assert command("generate", taught.path, "--prompt", "a dog", "--tools", LOOK) == "blue\n"
    lines = command("generate", taught.path, "--file", runs.file("rows.jsonl", ROWS[1:2]), "--tools", LOOK)
    assert [message["content"] for message in json.loads(lines)["messages"]] == ["", "red", "red"]

    mixed = runs.file("mixed.jsonl", [*CLEAR, {"messages": CLEAR[2]["messages"]}])
    run = runs.train(model_name=str(taught.model), train_path=mixed, test_path=None, max_steps=1)
    assert (run.summary["uses_tools"], run.summary["tools"]) == (True, [])


def test_a_template_without_tools_is_refused_and_ours_is_named(runs, model_folder):
    with pytest.raises(UsageError, match="--chat-template default"):
        runs.train(task="grpo", tools=[LOOK], reward=["pattern:a"], train_path=runs.file("rows.jsonl", ROWS))
    settings = {"train_path": runs.file("chats.jsonl", CLEAR[:1]), "test_path": None, "ctx_len": 0}
    with pytest.raises(UsageError, match="--chat-template default"):
        runs.train(**settings)
    roomy = model_folder(max_position_embeddings=1024)
    assert runs.train(model_name=roomy, chat_template="default", **settings).summary["tools"] == TOOLS


# Episodes


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("loss_type", first_are_quick(1, ["dapo", "dr_grpo"]))
def test_loss_and_gradient_are_trls_on_the_same_episodes(agent, taught, played, tmp_path, monkeypatch, loss_type):
    import datasets
    import trl

    run = agent.train(max_steps=1, max_grad_norm=0, loss_type=loss_type)
    assert run.column("turns")[0] > 1.5 and run.column("tool_errors")[0] >= 0
    options = {"per_device_train_batch_size": 16, "num_generations": 4, "max_completion_length": 90, "use_cpu": True}
    options |= {"bf16": False, "report_to": "none", "gradient_checkpointing": False, "loss_type": loss_type}
    trainer = trl.GRPOTrainer(
        str(taught.model), by_length, trl.GRPOConfig(str(tmp_path / "trl"), **options), datasets.Dataset.from_list(ROWS)
    )
    episodes, generate = [episode for group in played for episode in group], trainer._generate

    def replayed(prompts):
        result = list(generate(prompts))
        result[:3] = [[getattr(each, name) for each in episodes] for name in ("prompt_ids", "ids", "is_sampled")]
        result[3] = [[turn.as_message() for turn in each.turns] for each in episodes]
        return tuple(result)

    monkeypatch.setattr(trainer, "_generate", replayed)
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    loss = trainer.compute_loss(trainer.model, trainer._generate_and_score_completions(ROWS * 4))
    loss.backward()
    assert run.column("train_loss_batch") == pytest.approx([loss.item()], abs=1e-5) and abs(loss.item()) > 1e-3
    found = {name.removeprefix("model."): 10 * moment for name, moment in run.tensors(1, "exp_avg").items()}
    expected = {name: weight.grad for name, weight in trainer.model.named_parameters()}
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-3)


def test_an_episode_is_the_templates_text_and_only_what_was_sampled_is_scored(agent, taught, played):
    run = agent.train(max_steps=1, num_generations=24)
    tokenizer = transformers.AutoTokenizer.from_pretrained(taught.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(taught.model)
    episodes = [episode for group in played for episode in group]
    for episode in episodes:
        ids = torch.tensor(episode.tokens.ids)
        logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        assert logprobs[episode.tokens.scored[1:]].tolist() == pytest.approx(episode.logprobs, abs=1e-4)
    for episode in played[[group[0].prompt.messages() for group in played].index(ROWS[1]["prompt"])][:1]:
        whole = tokenizer.apply_chat_template(CLEAR[0]["messages"], tools=TOOLS, tokenize=False)
        assert tokenizer.decode(episode.tokens.ids) == whole
        scored = [token for token, is_sampled in zip(episode.ids, episode.is_sampled, strict=True) if is_sampled]
        assert tokenizer.decode(scored) == '[look]{"at": "cat"}<|im_end|>red<|im_end|>'
    results = [turn.text for each in episodes for turn in each.turns if turn.role == "tool"]
    errors = sum("error" in result for result in results)
    assert run.column("tool_errors") == [errors / len(episodes)] and errors
    assert "→ look" in json.dumps(run.events("training_samples"), ensure_ascii=False)


@pytest.mark.parametrize(
    ("limit", "turns"), first_are_quick(1, [({"max_turns": 1}, 1), ({"max_completion_length": 25}, 1)])
)
def test_an_episode_that_a_limit_ends_counts_as_cut(agent, played, limit, turns):
    run = agent.train(train_path=agent.file("cat.jsonl", ROWS[1:2]), max_steps=1, temperature=0.1, **limit)
    assert (run.column("cut_off"), run.column("turns")) == ([1], [turns])
    assert all(all(episode.is_sampled) for episode in played[0])


FARM = {"tools": None, "reward": None, "environment": [f"{__name__}:Farm"]}
ANIMALS = [{"Animal": text, "n": index} for index, text in enumerate(["one", "one", "the cat", "one", "one"])]


def test_an_environment_gives_prompt_tools_and_reward_and_a_resume_is_exact(agent, played):
    agent.common |= FARM | {
        "train_path": agent.file("farm.jsonl", ANIMALS),
        "test_path": agent.file("t.jsonl", [{"Animal": "a dog"}]),
    }
    with injected("stop", [1]):
        agent.train()
    assert_same_run(agent.train(resume=True), agent.train("unbroken"), tolerance=0)
    assert agent["run"].column("reward_Farm") == agent["run"].column("reward")
    assert played[0][0].prompt.turns[0].text in ("one", "the cat")
    colours = [{turn.text for each in group for turn in each.turns if turn.role == "tool"} for group in played]
    colours = [each & {"red", "blue"} for each in colours]
    assert max(map(len, colours)) == 1 and set.union(*colours) == {"red", "blue"}  # one seed for each group


def test_running_out_of_memory_in_a_later_turn_runs_none_of_the_users_code_twice(agent, played, monkeypatch):
    calls, turns_that_failed = [], []

    def counted(method):
        return wraps(method)(lambda *given, **named: calls.append(method.__name__) or method(*given, **named))

    for name in ("reset", "look", "get_reward"):
        monkeypatch.setattr(Farm, name, counted(getattr(Farm, name)))
    agent.common |= FARM | {"train_path": agent.file("farm.jsonl", ANIMALS[:4]), "max_steps": 1}
    plain, plain_calls = agent.train("plain"), sorted(calls)
    calls.clear()
    take_turn = DecodeLoop.take_turn

    def with_room_for_one_group(loop, decoder, turns, choose):
        if "look" in calls and len(decoder.written) > 4:
            turns_that_failed.append(turns)
            raise torch.OutOfMemoryError
        return take_turn(loop, decoder, turns, choose)

    monkeypatch.setattr(DecodeLoop, "take_turn", with_room_for_one_group)
    assert_same_run(agent.train(), plain)
    assert len(turns_that_failed) > 1 and sorted(calls) == plain_calls
    tokens = [[episode.tokens for episode in group] for group in played]
    assert tokens[4:] == tokens[:4]


@pytest.mark.slow
@pytest.mark.parametrize("backend", MAIN_BACKENDS)
def test_two_ranks_play_the_same_episodes(agent, two_ranks, backend):
    agent.common |= FARM | {
        "train_path": agent.file("farm.jsonl", ANIMALS),
        "test_path": agent.file("t.jsonl", [{"Animal": "a dog"}]),
    }
    run, plain = two_ranks.train(agent, "run", **BACKENDS[backend]), agent.baseline()
    assert run.column("turns") == plain.column("turns")
    assert_same_run(run, plain)


def test_from_python_they_are_objects_and_rewards_get_conversations_and_environments(agent, command):
    seen = []

    def reward(prompts, completions, environments, **_):
        seen.extend(zip(prompts, completions, [each.looks for each in environments], strict=True))
        return [0.0] * len(prompts)

    rows = [{"prompt": "the ", "animal": "cat", "environment": name} for name in ("near", "far")]
    settings = agent.settings(
        tools=None, reward=[reward], max_steps=1, temperature=0.1, train_path=agent.file("r.jsonl", rows)
    )
    trainloop.train(**settings, environment_factory={"near": Farm, "far": lambda: Farm()})
    prompt, messages, looks = seen[0]
    assert prompt == ROWS[1]["prompt"] and looks == 1
    assert messages[0]["tool_calls"] == [{"type": "function", "function": {"name": "look", "arguments": {"at": "cat"}}}]
    assert [message["role"] for message in messages] == ["assistant", "tool", "assistant"]
    flags = ["--test-path", settings["train_path"], "--reward", "pattern:a"]
    assert "--environment. No export brings code" in command("evaluate", agent["run"].path, *flags, status=2)

    trainloop.train(**agent.settings("functions", tools=[look], max_steps=1))
    assert agent["functions"].column("tool_calls")[0] > 0


def test_an_environment_that_fails_stops_the_run_with_its_row(agent, monkeypatch):
    monkeypatch.setattr(Farm, "reset", lambda self, **row: 1 / 0)
    with pytest.raises(TrainingError, match=r"reset, for .*rows.jsonl:\d, fails with ZeroDivisionError"):
        agent.train(**FARM)


@pytest.mark.slow
def test_check_plays_an_episode_and_notices_a_tool_that_does_not_repeat(agent, command, capsys, monkeypatch):
    flags = agent.flags(train_path=agent.file("cat.jsonl", ROWS[1:2]), temperature=0.1)
    trainloop.cli.main(["check", *flags])
    output = capsys.readouterr()
    assert '[[[look]{"at": "cat"}<|im_end|>]]<|im_start|>tool\nred' in output.out and "differs" not in output.err
    counter = iter(range(9))
    monkeypatch.setattr(Farm, "reset", lambda self, **row: vars(self).update(looks=0, colour=str(next(counter))))
    trainloop.cli.main(["check", *agent.flags(train_path=agent.file("cat.jsonl", ROWS[1:2]), temperature=0.1, **FARM)])
    assert "A repeat of the episode differs" in capsys.readouterr().err


@pytest.mark.slow
def test_in_16_bits_each_token_is_weighted_by_its_truncated_ratio(agent, played, monkeypatch):
    assert "sampler_mismatch" not in agent.baseline(max_steps=1).events("step")[0]
    plain = agent.train("plain", mx="bf16", max_steps=1)
    assert 0 < plain.column("sampler_mismatch")[0] < 0.1
    collate = Grpo.collate
    for shift, weight in [(0.5, 0.6065), (-9, 3)]:

        def shifted(self, examples, shift=shift):
            batch = collate(self, examples)
            return batch | {"sampler_logprobs": batch["sampler_logprobs"] + shift}

        monkeypatch.setattr(Grpo, "collate", shifted)
        run = agent.train(str(shift), mx="bf16", max_steps=1)
        assert run.column("grad_norm")[0] == pytest.approx(weight * plain.column("grad_norm")[0], rel=0.1)


# Running tools


def toolbox_of(*functions, **settings):
    names = [f"<function>:{function.__name__}" for function in functions]
    return Toolbox(ToolSettings(tools=names, **settings), Objects(functions={f.__name__: f for f in functions}))


def run_calls(toolbox, *names_by_episode):
    calls = [[Call(name, {}) for name in names] for names in names_by_episode]
    results = toolbox.run(toolbox.open([NO_ENVIRONMENT] * len(calls)), calls)
    return [[result.content for result in of_episode] for of_episode in results]


def test_episodes_run_side_by_side_and_every_fault_becomes_a_message():
    barrier, never = threading.Barrier(2), threading.Event()

    def meet():
        """Ends only if another call runs meanwhile."""
        return barrier.wait(5) * 0

    async def later():
        """Is async."""
        return [{"type": "text", "text": "soon"}]

    def hang():
        """Never ends."""
        never.wait()

    def leave():
        """Exits."""
        raise SystemExit("bye")

    toolbox = toolbox_of(meet, later, hang, leave, tool_timeout=1)
    first, second = run_calls(toolbox, ["meet", "hang", "later"], ["meet", "leave", "other"])
    never.set()
    assert first == ["0", "{'error': 'Tool hang gave no result within 1 seconds.'}", "soon"]
    assert second == ["0", "{'error': 'bye'}", "{'error': 'Tool other not found.'}"]


def test_episodes_may_not_share_an_environment():
    farm = Farm()
    objects, settings = take_objects({"environment_factory": lambda: farm})
    toolbox = Toolbox(ToolSettings(**settings), objects)
    with pytest.raises(UsageError, match="share one environment"):
        toolbox.open(2 * list(toolbox.schemas))


def test_async_tools_share_one_loop():
    async def loop():
        """Names its loop."""
        return id(asyncio.get_running_loop())

    assert len({name for (name,) in run_calls(toolbox_of(loop), *[["loop"]] * 16)}) == 1


def test_an_environment_that_hangs_or_says_too_much_does_not_end_the_run(agent, monkeypatch):
    never = threading.Event()
    monkeypatch.setattr(Farm, "get_reward", lambda self: never.wait() if self.looks else 1.0)
    monkeypatch.setattr(Farm, "look", wraps(Farm.look)(lambda self, at: vars(self).update(looks=1) or never.wait()))
    rows = agent.file("farm.jsonl", [{"Animal": "the cat"}, {"Animal": "cat " * 300}])
    run = agent.train(**FARM, train_path=rows, tool_timeout=0.05, max_steps=1, temperature=0.1, num_generations=2)
    never.set()
    assert run.column("cut_off")[0] >= 0.5 and run.column("tool_errors")[0] >= 0.5 and run.column("reward") == [1]


def test_tools_may_run_in_the_main_thread_and_need_a_docstring():
    def where():
        """Names its thread."""
        return threading.current_thread().name

    assert run_calls(toolbox_of(where, parallel_tools=False), ["where"]) == [[threading.current_thread().name]]
    where.__doc__ = None
    with pytest.raises(UsageError, match="The tool where cannot be described"):
        toolbox_of(where)


def test_users_functions_get_columns_under_their_own_names(runs, tmp_path, command):
    (tmp_path / "echo.py").write_text(
        "class Echo:\n"
        "    def reset(self, max_len, **row):\n"
        "        return f\"Say {row['targetWord']} {row['A']}{row['a']} {max_len}.\"\n"
        "def reward(targetWord, **columns):\n"
        "    return [len(word) + float(a) for word, a in zip(targetWord, columns['A'])]\n"
    )
    (tmp_path / "rows.csv").write_text("targetWord,A,a,Max Len\nheron,1,2,7\nwren,1,2,8\n")
    given = {"environment": [f"{tmp_path}/echo.py:Echo"], "reward": [f"{tmp_path}/echo.py:reward"], "task": "grpo"}
    given |= {"train_path": tmp_path / "rows.csv", "test_path": None, "chat_template": "default", "ctx_len": 256}
    output = command("check", *runs.flags(**given, max_completion_length=4))
    assert "Say heron 12 7." in output and "reward 6.0" in output


@pytest.mark.parametrize("as_text", [False, True])
def test_a_built_in_reward_refuses_a_call_as_its_reference(runs, as_text):
    call = {"name": "look", "arguments": {}}
    answer = {"content": f"<tool_call>{json.dumps(call)}</tool_call>"} if as_text else {"tool_calls": [call]}
    messages = [{"role": "user", "content": "a"}, {"role": "assistant"} | answer]
    path = runs.file("a.jsonl", [{"messages": messages, "tools": [{"name": "look"}]}])
    with pytest.raises(UsageError, match="Grade it with --reward tool_call"):
        runs.train(task="grpo", train_path=path, test_path=None, reward=["exact_match"])


def test_a_model_that_never_ends_its_answer_gets_no_credit_for_making_no_call():
    text = Turn("assistant", ())
    assert [CallTurn([], [], "", text, "", text, stopped).is_right for stopped in (True, False)] == [True, False]


def test_an_argument_that_is_left_out_equals_its_default():
    tools = [{"name": "look", "parameters": {"properties": {"unit": {"type": "string", "default": "m"}}}}]
    bare, metres, feet = (Turn("assistant", (), (Call("look", each),)) for each in ({}, {"unit": "m"}, {"unit": "ft"}))
    for wanted, generated, is_right in [(metres, bare, True), (bare, metres, True), (feet, bare, False)]:
        assert CallTurn([], tools, "", wanted, "", generated).is_right == is_right


class Place(pydantic.BaseModel):
    pier: str
    unit: str = "m"
    exact: bool = True


class Survey(pydantic.BaseModel):
    start: Place = Place(pier="north")
    end: Place | None = None
    stops: list[Place] = []
    notes: dict = {}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"start": {"pier": "south", "unit": "m"}}, {"start": {"pier": "south"}}),
        ({"start": {"pier": "north"}}, {}),
        ({"start": {"pier": "north", "unit": "ft"}}, {}),
        ({"end": {"pier": "south", "exact": True}}, {"end": {"pier": "south"}}),
        ({"end": {"pier": "south", "exact": False}}, {"end": {"pier": "south"}}),
        ({"stops": [{"pier": "a", "unit": "m"}], "end": None}, {"stops": [{"pier": "a"}]}),
        ({"stops": [{"pier": "a"}, {"pier": "b"}]}, {"stops": [{"pier": "b"}, {"pier": "a"}]}),
        ({"notes": {"unit": None}}, {}),
    ],
)
def test_nested_arguments_are_equal_if_the_tool_would_get_the_same(first, second):
    tools = [{"name": "survey", "parameters": Survey.model_json_schema()}]
    wanted, generated = (Turn("assistant", (), (Call("survey", each),)) for each in (first, second))
    assert CallTurn([], tools, "", wanted, "", generated).is_right == (Survey(**first) == Survey(**second))


def test_a_turn_that_was_trained_on_is_not_graded_in_a_new_chat(runs, taught, command):
    path = runs.file("again.jsonl", [chat("the cat", ("cat", "green"), answer="green")])
    flags = ["evaluate", taught.path, "--test-path", path, "--metrics", "tool_call"]
    assert "tool_call_name" not in json.loads(command(*flags))
    assert json.loads(command(*flags, "--keep-seen-test-rows"))["tool_call_name"] == 1


def test_a_reward_for_calls_needs_a_row_that_has_one(runs, taught, command):
    path = runs.file("silent.jsonl", [chat("the cat", answer="[look(at='cat')]")])
    flags = ["--model-name", taught.model, "--task", "grpo", "--reward", "tool_call", "--train-path", path]
    assert "would pay for never making one" in command("check", *flags, status=2)


def test_never_calling_gets_half_however_few_turns_want_a_call():
    metric, silence, call = TOOL_CALL_METRICS[0], Turn("assistant", ()), Turn("assistant", (), (Call("look", {}),))
    turns = [CallTurn([], [], "", wanted, "", silence) for wanted in [call, *[silence] * 9]]
    counts = [metric.count(Answer(0, "", "", "", "", details={"call_turns": [turn]})) for turn in turns]
    assert (metric.over(counts), metric.over(counts[:1]), metric.over(counts[1:])) == (0.5, 0, 1)
    assert set(np.unique(resampled(metric, CountTable(counts), range(10)))) == {0.5, 1}  # some draws lack the call


def asking(question, answer):
    return {"tools": TOOLS, "messages": [said("user", question), answer]}


# The model looks at the cat and at the dog, and greets. Each row comes with what that deserves.
GRADED = [
    (asking("the cat", calling(at="cat")), 1),
    (asking("a dog", said("assistant", '<tool_call>{"name": "look", "arguments": {"at": "dog"}}</tool_call>')), 1),
    ({"tools": TOOLS, "prompt": "a dog", "completion": [calling(at="dog"), *CLEAR[1]["messages"][2:]]}, 1),
    (asking("the cat", calling(at="dog")), 0),
    (asking("Hello", calling(at="cat")), 0),
    (asking("Hello", said("assistant", "Hello world")), 1),
    (asking("a dog", said("assistant", "blue")), 0),
    ({"prompt": "Hello", "answer": "no such thing"}, None),
]


@pytest.mark.parametrize("runs_tools", [False, True])
def test_the_reward_and_the_metric_grade_a_reference_call(agent, taught, command, monkeypatch, runs_tools):
    rewards, count = {}, Grpo._count

    def noting(self, name, answer):
        rewards[answer.row] = answer.details["values"]["tool_call"][0]
        return count(self, name, answer)

    monkeypatch.setattr(Grpo, "_count", noting)
    path = agent.file("graded.jsonl", [row for row, _ in GRADED])
    agent.common |= {"train_path": path, "test_path": path, "reward": ["tool_call", "exact_match"], "lr": 1e-12}
    agent.common |= {"tools": [LOOK] if runs_tools else None, "max_steps": 1, "num_generations": 2}
    run = agent.train(metrics=["tool_call", "exact_match"])
    expected = [reward for _, reward in GRADED]
    if runs_tools:  # a text is then the episode's last answer, whatever calls lead to it
        assert list(rewards.values()) == [*expected[:5], None, None, None]
        assert (run.summary["tool_call"], run.summary["exact_match"]) == (3 / 5, 3 / 4)
    else:
        assert list(rewards.values()) == expected
        assert (run.summary["tool_call"], run.summary["exact_match"]) == ((3 / 5 + 1 / 2) / 2, 1 / 4)
        output = command("check", *agent.flags("other"))
        assert """'→ look(at="cat")': tool_call 1.0""" in output and "'': tool_call 0.0" in output
    assert run.summary["reward_exact_match"] == run.summary["exact_match"]


def test_a_preference_task_grades_the_calls_of_its_good_answers(runs, taught, command):
    rows = [
        {"tools": TOOLS, "prompt": "the cat", "chosen": [calling(at=at)], "rejected": [said("assistant", "no")]}
        for at in ("cat", "dog", "mat")
    ]
    flags = ["--task", "dpo", "--test-path", runs.file("pairs.jsonl", rows), "--reference-model", taught.model]
    assert json.loads(command("evaluate", taught.path, *flags, "--metrics", "tool_call"))["tool_call"] == 1 / 3
