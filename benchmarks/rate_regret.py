"""Holds the default rate against tinker-cookbook's sweep of LoRA rates, on models that are too large to run here."""

import argparse
import re
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import numpy as np

from benchmarks.experiments.common import print_row
from trainloop.config import defaults

UPDATES, ALPHA, RANK = 780, 32, 16
# By the start of a name, as that repository gives them.
DENSE_WIDTHS = {
    **{"Llama-3.2-1B": 2048, "Llama-3.2-3B": 3072, "Llama-3.1-8B": 4096, "Llama-3.1-70B": 8192, "Llama-3.3-70B": 8192},
    **{"Qwen3-4B": 2560, "Qwen3-8B": 4096, "Qwen3-32B": 5120},
    **{"Qwen3.5-4B": 2560, "Qwen3.5-9B": 4096, "Qwen3.5-27B": 5120, "Qwen3.6-27B": 5120},
}
WIDTHS_WITH_EXPERTS = {
    **{"Qwen3-30B": 2048, "Qwen3-VL-30B": 2048, "Qwen3.5-35B": 2048, "Qwen3.6-35B": 2048},
    **{"Qwen3-235B": 4096, "Qwen3-VL-235B": 4096, "Qwen3.5-397B": 4096},
    **{"DeepSeek-V3.1": 7168, "Kimi-K2": 7168, "gpt-oss": 2880},
    **{"NVIDIA-Nemotron-3-Nano": 2688, "NVIDIA-Nemotron-3-Super": 4096, "NVIDIA-Nemotron-3-Ultra": 8192},
}


def read_sweep(path):
    """For each model, the test loss by rate, at the rank nearest to ours. The page leaves diverged runs out."""
    sweep = {}
    for section in path.read_text(encoding="utf-8").split("\n## "):
        losses = defaultdict(lambda: defaultdict(list))
        for rate, rank, loss in re.findall(r"^\| (\de-\d+) \| (\d+) \| ([\d.]+)", section, re.MULTILINE):
            losses[int(rank)][float(rate)].append(float(loss))
        if losses:
            of_rank = losses[min(losses, key=lambda rank: abs(rank - RANK))]
            sweep[section.partition("\n")[0].partition("/")[2]] = {
                rate: fmean(of_rank[rate]) for rate in sorted(of_rank)
            }
    return sweep


def default_rate(model):
    ((family, width),) = [each for each in (DENSE_WIDTHS | WIDTHS_WITH_EXPERTS).items() if model.startswith(each[0])]
    has_experts = family in WIDTHS_WITH_EXPERTS
    return defaults.learning_rate(defaults.SUPERVISED, width, has_experts, {"lora_alpha": ALPHA}, UPDATES).value


def regret(losses, rate):
    """How far above the best loss that rate lies, interpolated in the rate's logarithm."""
    return float(np.interp(np.log(rate), np.log(list(losses)), list(losses.values()))) - min(losses.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="recipes/chat_sl/results/sft_sweep.md")
    print_row("Model", "Default", "Best", "Highest with a result", "Regret", "Regret at 1e-4")
    regrets = []
    for model, losses in read_sweep(parser.parse_args().table).items():
        rate = default_rate(model)
        regrets.append((regret(losses, rate), regret(losses, 1e-4)))
        print_row(model, rate, min(losses, key=losses.get), max(losses), *regrets[-1])
    print_row(f"Mean of {len(regrets)}", "", "", "", *np.mean(regrets, axis=0))
    print_row("Worst", "", "", "", *np.max(regrets, axis=0))


if __name__ == "__main__":
    main()
