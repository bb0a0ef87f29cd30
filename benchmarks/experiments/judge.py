"""How often a judge agrees with people, on pairs that they have compared."""

import argparse
import json
from pathlib import Path

from benchmarks.experiments.common import interval, print_row, read_rows
from trainloop.config.flags import config_from_dict
from trainloop.config.tasks.grpo import JudgeSettings
from trainloop.evaluation.judging import Answered, Trial, run_control
from trainloop.grading.row_metrics import Case
from trainloop.models.device_setup import DeviceSetup
from trainloop.tasks.judge.judges import TIE, open_judge

CRITERIA = "The prompt names a debate and a stance. The better answer is the more convincing argument for that stance."


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, required=True, help="a folder whose test.jsonl has prompt, chosen, rejected"
    )
    parser.add_argument("--pairs", type=int, default=60)
    parser.add_argument("--settings", type=json.loads, required=True, help='such as {"judge": "runs/reward"}')
    options = parser.parse_args()
    rows = read_rows(options.data / "test.jsonl")

    judge = open_judge(JudgeSettings(**options.settings), config_from_dict({"model_name": "unused"}, required=()))
    judge.criteria = CRITERIA  # which a reward model does not read
    judge.load(DeviceSetup())
    pairs = [(Case(row["prompt"]), row["chosen"], row["rejected"]) for row in rows[: options.pairs]]
    by_prompt = {row["prompt"]: Answered(Case(row["prompt"], [row["chosen"]]), "") for row in rows}
    control = run_control(judge, [list(by_prompt.values())])
    trial = Trial(dict(enumerate(pairs)), dict(enumerate(judge.compare(pairs))), control)

    longer = [TIE if len(first) == len(second) else len(first) > len(second) for _, first, second in pairs]
    scores = [TIE if each.score is None else each.score for each in trial.judgements.values()]
    print_row("the longer wins", interval(longer))
    print_row(options.settings["judge"], interval(scores), trial.why_no_verdict or "passes")
    print(*control.describe(), *trial.describe("these pairs"), trial.shares(), sep="\n")


if __name__ == "__main__":
    main()
