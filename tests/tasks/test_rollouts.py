"""OUT/rollouts/, and replaying a row."""

import gzip
import json
import statistics

import pytest

import trainloop
from tests.faults import injected
from tests.runs import BACKENDS, MAIN_BACKENDS
from tests.tasks.test_tools import ANIMALS, FARM, agent, taught  # noqa: F401 (fixtures)

pytestmark = pytest.mark.usefixtures("agent")


def rollouts(run):
    files = sorted((run.path / "rollouts").glob("step-*.jsonl.gz"))
    return [json.loads(line) for file in files for line in gzip.decompress(file.read_bytes()).splitlines()]


def letters(completions, log_extra, **_):
    lengths = [len(messages[-1]["content"]) for messages in completions]
    log_extra("last", [messages[-1]["content"] for messages in completions])
    for length in lengths:
        log_extra("step", [length])
    log_extra("once", ["for all"])
    return lengths


@pytest.fixture
def farm(runs):
    runs.common |= FARM | {"train_path": runs.file("farm.jsonl", ANIMALS), "reward": [f"{__name__}:letters"]}
    runs.common |= {"reward_weights": [0.5], "max_turns": 2}
    return runs


def test_every_episode_is_kept_with_its_rewards(farm, capsys):
    run = farm.train()
    episodes = rollouts(run)
    assert len(episodes) == 4 * (4 + 1 + 4) and "letters" in capsys.readouterr().err.split("step 1/3")[1].split("]")[0]
    for step, event in enumerate(run.events("step"), 1):
        of_step = [each for each in episodes if each["step"] == step]
        assert statistics.fmean(each["rewards"]["Farm"] for each in of_step) == pytest.approx(event["reward_Farm"])
        assert statistics.fmean(each["ended"] != "stop" for each in of_step) == event["cut_off"]
    for each in episodes:
        last, group = each["messages"][-1], (each["step"], each["group"])
        rewards = [other["reward"] for other in episodes if (other["step"], other["group"]) == group]
        advantage = (each["reward"] - statistics.fmean(rewards)) / (statistics.stdev(rewards) + 1e-4)
        assert each["advantage"] == pytest.approx(advantage, abs=1e-5)
        assert each["reward"] == 0.5 * len(last["content"]) + each["rewards"]["Farm"]
        assert (each["last"], each["letters_step"], each["once"]) == (last["content"], len(each["last"]), ["for all"])
        row = ANIMALS[int(each["row"].rpartition(":")[2]) - 1]
        assert each["messages"][: each["first_answer"]] == [{"role": "user", "content": row["Animal"]}]
        assert each["reset"].items() > row.items() and row["Animal"] in each["rendered_prompt"]


@pytest.mark.parametrize(
    ("limit", "ended"),
    [
        ({"max_turns": 1}, "max_turns"),
        ({"max_completion_length": 3}, "length"),
        ({"max_completion_length": 25}, "long_result"),
    ],
)
def test_it_says_which_limit_ended_an_episode(runs, limit, ended):
    run = runs.train(train_path=runs.file("cat.jsonl", [{"prompt": "the cat"}]), max_steps=1, temperature=0.1, **limit)
    assert {each["ended"] for each in rollouts(run)} == {ended}


def test_a_resume_leaves_each_once_and_your_files_stay(farm):
    def crash(event):
        if event["event"] == "step" and event["step"] == 2:
            raise OSError

    unbroken = rollouts(farm.train("unbroken"))
    with pytest.raises(OSError):
        trainloop.train(**farm.settings(save_steps=1), callbacks=[crash])
    mine = farm["run"].path / "rollouts" / "step-notes.txt"
    mine.write_text("mine")
    with injected("stop", [2]):
        farm.train(resume=True, keep_rollouts=False)
    assert {each["step"] for each in rollouts(farm["run"])} == {1}  # the crashed run's second update is gone
    assert rollouts(farm.train(resume=True)) == [each for each in unbroken if each["step"] != 2]
    assert rollouts(farm.train(overwrite=True, max_steps=1)) == [each for each in unbroken if each["step"] == 1]
    assert mine.read_text() == "mine"
    assert not (farm.train("off", keep_rollouts=False, max_steps=1).path / "rollouts").exists()


@pytest.mark.slow
@pytest.mark.parametrize("backend", MAIN_BACKENDS)
def test_two_ranks_write_what_one_does(farm, two_ranks, backend):
    assert rollouts(two_ranks.train(farm, "run", **BACKENDS[backend])) == rollouts(farm.train("alone"))


def test_generate_replays_a_row(farm, taught, command):  # noqa: F811
    episodes = rollouts(farm.train(max_steps=1, temperature=0.01, train_path=farm.file("cat.jsonl", ANIMALS[2:3])))
    episode, flags = episodes[0], ["generate", taught.path, "--environment", *FARM["environment"]]
    colour = episode["messages"][2]["content"]
    assert command(*flags, "--row", json.dumps(episode["reset"])).splitlines()[:3] == [
        "user: the cat",
        '→ look(at="cat")',
        f"← {colour}",
    ]
    (line,) = command(*flags, "--file", farm.file("row.jsonl", [episode["reset"]])).splitlines()
    found = json.loads(line)
    assert found["prompt"] + found["messages"] == episode["messages"] and found["reward"] == episode["rewards"]["Farm"]
    assert len({command(*flags, "--prompt", "the cat", "--seed", seed) for seed in range(6)}) == 2
