"""A task of your own that samples: it trains on the shortest of several answers, near a reference model."""

from dataclasses import dataclass

from trainloop import CausalTask, Example, ReferenceModel, Sampler, Tokens


@dataclass
class Settings:
    candidates: int = 4


class Shortest(CausalTask):
    own_settings = Settings
    columns = ("prompt",)
    sums_in_evaluation = False

    def __init__(self, config):
        super().__init__(config)
        self.sampler = Sampler(self.language_model)
        self.reference = ReferenceModel(self.language_model)

    def encode(self, row):
        ids = self.text.encode_prompt(row["prompt"])
        return Example([Tokens(ids, [False] * len(ids))], units=1)

    def make_examples(self, update, inference):
        prompts = update.local_examples
        groups = self.sampler(prompts, self.config.candidates, update.step, inference)
        examples = []
        for prompt, answers in zip(prompts, groups, strict=True):
            shortest = min(answers, key=lambda answer: len(answer.ids))
            examples.append(Example([shortest.after(prompt.sequences[0].ids)], units=len(shortest.ids)))
        return update.with_examples(examples, inference)

    def forward(self, batch):
        reference_logprobs = self.reference.logprobs(batch)
        logprobs = self.score(batch).logprobs
        drift = (logprobs - reference_logprobs).square().sum()
        return {"loss": -logprobs.sum() + self.config.kl_beta * drift, "drift": drift}
