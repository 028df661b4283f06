"""Option values that come from the engine and matcher registries.

A registry is imported only to validate a given value or to list its names, since it loads NumPy or ONNX Runtime.
"""

from collections.abc import Callable
from typing import Any

import typer
from typer.core import TyperCommand, TyperOption


def list_matchers() -> list[str]:
    from edgefsl.matchers.classifier import MATCHERS

    return list(MATCHERS)


def list_engines() -> list[str]:
    from edgefsl.engines.registry import ENGINES

    return list(ENGINES)


_HELP_PLACEHOLDERS = {"{matchers}": list_matchers, "{engines}": list_engines}


class CommandWithChoices(TyperCommand):
    """A command whose help replaces `{matchers}` and `{engines}` with the registered names."""

    def format_help(self, ctx: Any, formatter: Any) -> None:
        for option in self.params:
            for placeholder, list_names in _HELP_PLACEHOLDERS.items():
                if isinstance(option, TyperOption) and option.help and placeholder in option.help:
                    option.help = option.help.replace(placeholder, ", ".join(list_names()))
        super().format_help(ctx, formatter)


def create_choice_validator(list_names: Callable[[], list[str]], *extra_names: str) -> Callable[[Any], Any]:
    """Return an option callback that accepts None, `extra_names` and `list_names()`, or a list of such names."""

    def validate_choice(value: Any) -> Any:
        for name in [value] if isinstance(value, str) else value or ():
            if name not in extra_names and name not in list_names():
                raise typer.BadParameter(f"expected one of {', '.join([*extra_names, *list_names()])}; got {name!r}.")
        return value

    return validate_choice
