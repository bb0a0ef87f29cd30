"""The settings of a task that the user wrote."""

from trainloop.config.task_spec import Settings, TaskSpec
from trainloop.grading.settings import AnswerSettings
from trainloop.tasks.lm.settings import ImageSettings, PerplexitySettings
from trainloop.tasks.shared_settings import CompletionSettings, ReferenceSettings, SamplingSettings


class OwnTaskSpec(TaskSpec):
    """Such a task may read any shared setting, so none is refused."""

    streams = True
    groups = (
        PerplexitySettings,
        AnswerSettings,
        ImageSettings,
        ReferenceSettings,
        SamplingSettings,
        CompletionSettings,
    )

    def ignores(self, config: Settings) -> list[str]:
        return []
