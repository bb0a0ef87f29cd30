"""`trainloop prepare`."""

from collections.abc import Sequence

from trainloop.config.flags import config_from_dict
from trainloop.config.parser import settings_parser
from trainloop.data.missing import refuse_missing_files


def main(argv: Sequence[str]) -> int:
    parser = settings_parser("trainloop prepare", "Fill the token cache for a later run. Needs no GPU and no weights.")
    config = config_from_dict(parser.parse(argv), required=["train_path"])
    refuse_missing_files(config.settings())
    from trainloop.monitor.progress import configure_logging
    from trainloop.tasks.find import find_grader, prepare_task

    configure_logging(is_main=True)
    task, data = prepare_task(config)
    find_grader(task, data.tests, config.settings()["metrics"])
    return 0
