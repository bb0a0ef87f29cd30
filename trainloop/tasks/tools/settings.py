"""The settings of a task whose model uses tools."""

from dataclasses import dataclass

from trainloop.config.setting import flag, is_code, setting
from trainloop.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class ToolSettings:
    """--task grpo with tools"""

    tools: list[str] | None = setting(
        None, "Functions that the model may call, as file.py:function.", names_code=True, defines_score=True
    )
    environment: list[str] | None = setting(
        None, "A class with reset() and tools as methods, as file.py:Class.", names_code=True, defines_score=True
    )
    max_turns: int = setting(10, "The most answers in one episode.", minimum=1, shapes_run=True, defines_score=True)
    tool_timeout: float = setting(
        60.0, "Seconds after which a call counts as failed.", minimum=0.001, defines_score=True
    )
    parallel_tools: bool = setting(
        True, "false runs all calls in the main thread, and without a timeout.", defines_score=True
    )

    def __post_init__(self) -> None:
        for name in ("tools", "environment"):
            for value in getattr(self, name) or []:
                if not is_code(value):
                    raise UsageError(f"{flag(name)} {value} names no code. Write it as file.py:name.")

    @property
    def has_tools(self) -> bool:
        return bool(self.tools or self.environment)
