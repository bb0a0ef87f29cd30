"""The settings of a task that the user wrote."""

from typing import TYPE_CHECKING

from trainloop.config.task_spec import TaskSpec
from trainloop.tasks.answers.settings import AnswerSettings
from trainloop.tasks.lm.settings import ImageSettings, PerplexitySettings

if TYPE_CHECKING:
    from trainloop.config.config import Config


class OwnTaskSpec(TaskSpec):
    """Such a task may read any shared setting, so none is refused."""

    groups = (PerplexitySettings, AnswerSettings, ImageSettings)

    def ignores(self, config: "Config") -> list[str]:
        return []
