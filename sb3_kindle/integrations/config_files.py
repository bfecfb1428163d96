"""Finds config files for RL Zoo, and reads the entry of an env from them."""

import difflib
import re
import runpy
from collections.abc import Collection
from importlib import import_module
from importlib.resources import files
from pathlib import Path
from typing import Any

import gymnasium as gym

from sb3_kindle.integrations.errors import ConfigError, ConfigNotFoundError
from sb3_kindle.integrations.yaml_files import Loader, make_node_error, read_yaml, unquote_numbers, yaml

# Settings whose value may be a mapping, so that they look like entries when they are not indented.
MAPPING_SETTING = re.compile(r"\w+_kwargs|(vec_)?env_wrapper|callback|normalize|homeostasis")
ENTRY_NAME = re.compile(r"default|atari|.+-v\d+")
# The difflib ratio from which the name of an entry counts as a misspelling of an env's id.
MIN_SIMILARITY = 0.85


def _files_by_name(package: str, directory: str = "") -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(str(files(package)), directory).glob("*.yml"))}


def shipped_configs() -> dict[str, Path]:
    """The files that come with this package. Each name starts with the algorithm that the file is for."""
    return _files_by_name("sb3_kindle.zoo_configs")


def _get_zoo_configs() -> dict[str, Path]:
    return {f"zoo/{stem}": path for stem, path in _files_by_name("rl_zoo3", "hyperparams").items()}


def find_config(name: str, algo: str) -> Path | None:
    """The YAML file that ``--conf-file`` stands for, or None if it names Python code.

    :param name: A path, the name of a shipped file, or ``zoo/`` and the name of one of the zoo's own.
    """
    path = Path(name)
    shipped = shipped_configs()
    # Without --conf-file, the zoo looks among its own files.
    if path.parts[-2:] == ("hyperparams", "kindle.yml") and not path.exists():
        return shipped["kindle"]
    if name in shipped:
        owner = name.partition("_")[0]
        if owner != algo:
            raise ConfigError(f"--conf-file {name} is not for --algo {algo}. Add --algo {owner}.")
        return shipped[name]
    zoo_configs = _get_zoo_configs()
    if name in zoo_configs:
        return zoo_configs[name]
    if path.suffix.lower() not in (".yml", ".yaml"):
        return None
    if not path.is_file():
        raise ConfigNotFoundError(f"There is no file {name}. Give a path, or one of {', '.join(shipped)}, zoo/ppo.")
    return path


class _EntryLoader(Loader):
    """Rejects a setting or an entry at the wrong indentation, which the zoo would ignore."""

    def __init__(self, stream: Any) -> None:
        super().__init__(stream)
        #: The key nodes whose value defines an anchor. At the top level, such a value need not be an entry.
        self.anchor_keys: set[Any] = set()

    def compose_node(self, parent: Any, index: Any) -> Any:
        if not self.check_event(yaml.AliasEvent) and self.peek_event().anchor is not None:
            self.anchor_keys.add(index)
        return super().compose_node(parent, index)

    def compose_document(self) -> Any:
        root = super().compose_document()
        if isinstance(root, yaml.MappingNode):
            for name, entry in root.value:
                if name.value != "<<":
                    self._check_entry(name, entry)
        return root

    def _check_entry(self, name: Any, entry: Any) -> None:
        is_mapping = isinstance(entry, yaml.MappingNode)
        if name not in self.anchor_keys and (not is_mapping or MAPPING_SETTING.fullmatch(str(name.value))):
            fix = "Indent a setting below the id of its env, and give each id its settings as indented 'key: value'."
            raise make_node_error(name, f"{name.value!r} is at the top level, but is not an entry. {fix}")
        for key, _ in entry.value if is_mapping else []:
            if ENTRY_NAME.fullmatch(str(key.value)):
                raise make_node_error(key, f"{key.value!r} is inside the entry {name.value!r}. Remove its indentation.")


def read_entries(path: Path) -> dict[str, dict[str, Any]]:
    """The entries of a YAML file, by env id, ``default`` or ``atari``."""
    content = read_yaml(path, _EntryLoader)
    if not isinstance(content, dict):
        raise ConfigError(f"{path} holds no entries. Write an env's id and a colon, and its settings indented below.")
    return {str(name): unquote_numbers(entry) for name, entry in content.items() if isinstance(entry, dict)}


def plain_yaml(path: Path) -> str:
    """A file's entries as ASCII, with every number in a form that any YAML reader takes for one."""
    return yaml.safe_dump(read_entries(path), sort_keys=False)


def _read_python_entries(name: str) -> dict[str, dict[str, Any]]:
    """The dict ``hyperparams`` of a ``.py`` file or a module."""
    namespace = runpy.run_path(name) if name.endswith(".py") else vars(import_module(name))
    if "hyperparams" not in namespace:
        raise ConfigError(f"{name} has no variable 'hyperparams'. Define it as a dict from env ids to settings.")
    for key, entry in namespace["hyperparams"].items():
        if not isinstance(entry, dict) or MAPPING_SETTING.fullmatch(key):
            raise ConfigError(f"{name}: hyperparams[{key!r}] is not an entry. Move it into the dict of its env.")
    return namespace["hyperparams"]


def _normalize_id(env_id: str) -> str:
    """The letters and digits of an id in lower case, without its module, namespace and version."""
    name = re.split("[:/]", env_id.lower())[-1]
    return re.sub(r"[\W_]v\d+\s*$|[\W_]", "", name)


def _check_spelling(names: Collection[str], env_id: str, source: str | Path) -> None:
    """Reject an entry whose name is close to ``env_id`` and is not the id of another registered env."""
    for name in names:
        similarity = difflib.SequenceMatcher(None, _normalize_id(name), _normalize_id(env_id)).ratio()
        if name not in gym.registry and similarity >= MIN_SIMILARITY:
            raise ConfigError(
                f"{source} has no entry for {env_id}, and its entry {name!r} is not the id of a registered env. "
                f"Rename that entry to {env_id}, or add one with that id."
            )


def read_entry(source: str | Path, env_id: str, is_atari: bool) -> dict[str, Any]:
    """A copy of the entry for an env. As in the zoo, ``atari`` or ``default`` stands in for a missing one.

    :param source: The path of a YAML file from :func:`find_config`, or the name of a ``.py`` file or a module.
    """
    entries = read_entries(source) if isinstance(source, Path) else _read_python_entries(source)
    if env_id in entries:
        return dict(entries[env_id])
    # The installed files name envs of packages and versions that need not be installed.
    if source not in (*shipped_configs().values(), *_get_zoo_configs().values()):
        _check_spelling(entries, env_id, source)
    fallback = "atari" if is_atari else "default"
    if fallback not in entries:
        raise ConfigError(f"{source} has no entry for {env_id}. Add one with that id, or one named {fallback!r}.")
    return dict(entries[fallback])
