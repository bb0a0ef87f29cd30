"""A task whose loss takes far more memory than the cross-entropy that a budget is first worked out for."""

from trainloop.tasks.lm import LanguageModelling


class LargeLoss(LanguageModelling):
    def forward(self, batch):
        sums = super().forward(batch)
        ballast = sums["loss"].expand(len(batch[0].targets), self.config.task_options["width"]).sin().sin()
        return sums | {"loss": sums["loss"] + 0 * ballast.sum()}
