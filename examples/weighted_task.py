"""A task of your own: prompts and completions, each row with a weight in the loss."""

import torch

from trainloop import BadRow, CausalTask, DropRow, Example


class Weighted(CausalTask):
    columns = ("prompt", "completion", "weight")

    def encode(self, row):
        """Runs once per row, before any weights are loaded."""
        try:
            prompt, completion, weight = row["prompt"], row["completion"], float(row.get("weight", 1))
        except (KeyError, TypeError, ValueError):
            raise BadRow("a row needs a prompt, a completion and, if it has a weight, a number there.") from None
        tokens = self.text.encode(prompt, completion)
        if len(tokens) > self.ctx_len:
            raise DropRow("it is longer than --ctx-len")
        return Example([tokens], units=tokens.labels, extra={"weight": weight})

    def collate(self, examples):
        weights = torch.tensor([example.extra["weight"] for example in examples])
        return {"tokens": self.collate_tokens(examples), "weights": weights}

    def forward(self, batch):
        """Sums, never means: the loop divides by the units of the whole update."""
        scores = self.score(batch["tokens"])
        row_losses = -scores.per_sequence(scores.logprobs)
        return {"loss": (batch["weights"] * row_losses).sum(), "unweighted_loss": row_losses.sum()}
