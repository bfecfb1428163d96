"""Reads the YAML files of RL Zoo and of ``compare``, and rejects what PyYAML would silently drop or misread."""

import re
from pathlib import Path
from typing import Any

from sb3_kindle.integrations.errors import ConfigError
from sb3_kindle.integrations.extras import require

yaml = require("yaml", "zoo")

NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$")
# Settings that take a whole number, where a point before three digits may be a thousands separator.
COUNT_KEY = re.compile(
    r"n_\w+|\w+_steps|(batch|buffer)_size|\w+_window|credit_horizon|learning_starts|target_update_interval|train_freq"
    r"|frame_stack|seeds|evaluations|episodes|window|jobs"
)
AMBIGUOUS_COUNT = re.compile(r"\+?[1-9]\d{0,2}\.\d{3}")


def check_count(key: Any, value: Any) -> None:
    """Reject text such as ``100.000`` for a setting that is a count. Other keys and values pass."""
    if isinstance(value, str) and COUNT_KEY.fullmatch(str(key)) and AMBIGUOUS_COUNT.fullmatch(value):
        raise ConfigError(
            f"{key}={value} is ambiguous: the point may be a decimal point or a thousands separator. "
            f"Write the whole number with no separator, such as {value.replace('.', '')}."
        )


def _parse_number(text: str) -> int | float:
    """``1e5`` is typed for a count, and SB3's own algorithms refuse a float there."""
    value = float(text)
    return int(value) if value.is_integer() else value


def unquote_numbers(entry: dict[str, Any]) -> dict[str, Any]:
    """No setting of an entry takes a number as text. Deeper down, as in ``env_kwargs``, quotes may be meant."""
    for key, value in entry.items():
        check_count(key, value)
    return {
        key: _parse_number(value) if isinstance(value, str) and NUMBER.match(value) else value
        for key, value in entry.items()
    }


def make_node_error(node: Any, message: str) -> ConfigError:
    """An error that ends with the file and the line of a YAML node, as PyYAML's own errors do."""
    return ConfigError(f"{message}\n{node.start_mark}")


class Loader(yaml.SafeLoader):  # type: ignore[name-defined]
    """Reads numbers as YAML 1.2 does, so ``3e-4`` is a number and ``010`` is ten. It rejects duplicate keys."""

    def compose_mapping_node(self, anchor: str | None) -> Any:
        node = super().compose_mapping_node(anchor)
        seen_keys = set()
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value == "<<":
                continue
            if key.value in seen_keys:
                raise make_node_error(key, f"Merge or remove a duplicate key: {key.value!r} is there twice")
            seen_keys.add(key.value)
            for item in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                try:
                    check_count(key.value, item.value)
                except ConfigError as error:
                    raise make_node_error(item, str(error)) from None
        return node

    def construct_integer(self, node: Any) -> int | str:
        """YAML 1.1 would read ``010`` as octal and ``1:30`` in base 60."""
        if ":" in node.value:
            return node.value
        if re.fullmatch(r"[-+]?[\d_]+", node.value):
            return int(node.value.replace("_", ""))
        return self.construct_yaml_int(node)


Loader.add_constructor("tag:yaml.org,2002:int", Loader.construct_integer)
# The stock rules come first, so this one gets only what they would leave as text.
Loader.add_implicit_resolver("!number", NUMBER, list("+-.0123456789"))
Loader.add_constructor("!number", lambda loader, node: _parse_number(node.value))


def read_yaml(path: Path, loader: type[Loader]) -> Any:
    """The content of a file.

    :raises ConfigError: If it is not valid YAML, or ``loader`` rejects it.
    """
    # As bytes, so that the byte-order mark decides the encoding, and not the locale.
    with path.open("rb") as file:
        try:
            return yaml.load(file, loader)
        except ConfigError:
            raise
        except yaml.YAMLError as error:
            fix = "Write YAML in UTF-8, indented by spaces, with a space after each colon."
            raise ConfigError(f"{error}\n{fix}") from None
        except ValueError as error:
            raise ConfigError(f"{path} has a value that does not fit its type: {error}. Quote it.") from None
