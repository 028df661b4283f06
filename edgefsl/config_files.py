"""Reading TOML configuration files, with or without a byte order mark, and with LF or CRLF line endings."""

import re
import sys
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from edgefsl.errors import InputError, format_validation_error

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ConfigT = TypeVar("ConfigT", bound=BaseModel)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(text := path.read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. It must be a TOML file, saved as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        message = f"{path} is not valid TOML: {error}."
        if re.search("[\xa0“”]", text):
            message += " It has no-break spaces or curly quotes: replace them with ASCII characters."
        raise InputError(message) from None


def read_config(path: Path | None, config_class: type[ConfigT], **overrides: object) -> ConfigT:
    """Validate the TOML file at `path`, if any, as a `config_class`. `overrides`, except None, replace its values."""
    table = read_toml(path) if path else {}
    try:
        return config_class.model_validate(
            table | {key: value for key, value in overrides.items() if value is not None}
        )
    except ValidationError as error:
        hint = f" The keys are: {', '.join(config_class.model_fields)}." if path else ""
        raise InputError(f"{path or 'options'}: {format_validation_error(error)}.{hint}") from None
