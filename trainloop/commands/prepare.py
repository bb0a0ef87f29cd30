"""`trainloop prepare`."""

import logging
from collections.abc import Sequence

from trainloop.config.flags import config_from_dict
from trainloop.config.parser import settings_parser
from trainloop.config.tasks import TASKS
from trainloop.data.missing import refuse_missing_files

logger = logging.getLogger(__name__)


def main(argv: Sequence[str]) -> int:
    parser = settings_parser("trainloop prepare", "Fill the token cache for a later run. Needs no GPU and no weights.")
    config = config_from_dict(parser.parse(argv), required=["train_path"])
    refuse_missing_files(config.settings())
    from trainloop.training.plan import make_plan

    if make_plan(config).task.cache_key is None and config.model.task not in TASKS:
        logger.warning("The rows are in order, but their tokens are not kept. Give the task a cache_key, such as 'v1'.")
    return 0
