"""From what a user asks for to the list of runs."""

import json
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sb3_kindle import checks
from sb3_kindle.integrations.config_files import shipped_configs
from sb3_kindle.integrations.yaml_files import check_count, unquote_numbers

type Entry = dict[str, Any]
type Entries = str | Sequence[str] | Mapping[str, Entry | None]

# Keys under which an env and an agent may each add parts. They hold one part, or a list of them.
JOINED = ("env_wrapper", "vec_env_wrapper", "callback")
# Keys that say how a run is scored. An env's entry may have them, and an agent's may not.
SCORING = ("score", "aggregate", "window", "target")
BUILT_IN_SCORES = ("return", "length", "terminated")
# The keys of a resolved entry that the zoo does not know.
OWN_KEYS = ("algo", "id", "vec_env", "evaluations", "episodes", "stop_at_target", *SCORING)
WITH_WRAPPER = "+wrapper"
LARGEST_SEED = 2**31 - 1


def _folder_name(name: str) -> str:
    """One that every file system takes. A name that had to change gets a checksum, to keep it apart from others."""
    plain = re.sub(r"[^A-Za-z0-9_-]+", "_", name)[:40]
    return plain if plain == name else f"{plain}-{zlib.crc32(name.encode()):08x}"


@dataclass(frozen=True)
class Run:
    """One agent in one env, from one seed.

    :param entry: As in the zoo's files, with the ``OWN_KEYS``; and, until it has been resolved, ``conf_file``,
        ``replaced_conf_file`` and ``wrapper``.
    """

    agent: str
    env: str
    seed: int
    entry: Entry

    def __str__(self) -> str:
        return f"{self.agent!r} in {self.env!r}, seed {self.seed}"

    @property
    def place(self) -> str:
        """Its folder, within the comparison's."""
        return f"runs/{_folder_name(self.env)}/{_folder_name(self.agent)}/seed_{self.seed}"

    @property
    def steps(self) -> list[int]:
        """When it is scored: before it has learned, and then at even intervals."""
        total, count = self.entry["n_timesteps"], self.entry["evaluations"]
        return [total * point // count for point in range(count + 1)]


def as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, (list, tuple, range)) else [value]


def _refuse_repeats(kind: str, names: Iterable[Any]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{kind} has {name!r} {count} times. Give it once.")


def named_entries(kind: str, given: Any) -> dict[str, Entry]:
    """Each name with its entry, from a mapping, one name, or a list of names and mappings."""
    pairs = [pair for one in as_list(given) for pair in (one.items() if isinstance(one, Mapping) else [(one, None)])]
    if not pairs:
        raise ValueError(f"There are no {kind}. Name at least one.")
    for name, entry in pairs:
        if not isinstance(name, str) or not name.strip():
            raise ValueError(f"{kind} has the name {name!r}. Use text, in quotes if need be.")
        if entry is not None and not isinstance(entry, Mapping):
            raise ValueError(f"{kind} has {entry!r} for {name!r}. Write its settings as 'key: value', one a line.")
    # Some file systems ignore case.
    _refuse_repeats(kind, (name.lower() for name, _ in pairs))
    return {name: unquote_numbers(dict(entry or {})) for name, entry in pairs}


def _implied(name: str) -> Entry:
    """What a name stands for: ``ppo``, a shipped file such as ``kindle_task``, or a class; then maybe ``+wrapper``."""
    algo = name.removesuffix(WITH_WRAPPER)
    implied: Entry = {"wrapper": True} if algo != name else {}
    if "_" in algo and (short := algo.lower()) in shipped_configs():
        return implied | {"algo": short.partition("_")[0], "conf_file": short}
    return implied | {"algo": algo if "." in algo else algo.lower()}


def _agent_entry(name: str, entry: Entry) -> Entry:
    """The entry with what its ``algo``, or else its name, stands for."""
    entry, named = dict(entry), _implied(name)
    implied = _implied(str(entry.pop("algo", None) or name))
    # An agent called ppo+wrapper must not lose its wrapper by also saying algo: ppo.
    if named["algo"] == implied["algo"]:
        implied = named | implied
    if str(file := entry.get("conf_file")).lower().endswith((".yml", ".yaml")):
        entry = entry | {"conf_file": str(Path(str(file)).expanduser().absolute())}
    if "conf_file" in implied and entry.get("conf_file", implied["conf_file"]) != implied["conf_file"]:
        entry["replaced_conf_file"] = implied["conf_file"]
    return implied | entry


def _joined(env: Entry, agent: Entry) -> Entry:
    """The agent's settings win, but it cannot drop what makes the env that env."""
    parts = {key: as_list(env[key]) + as_list(agent[key]) for key in JOINED if key in env and key in agent}
    keywords = [entry.get("env_kwargs") for entry in (env, agent)]
    if isinstance(keywords[0], dict) and isinstance(keywords[1], dict):
        return env | agent | parts | {"env_kwargs": keywords[0] | keywords[1]}
    return env | agent | parts


def _checked(entry: Entry) -> Entry:
    entry = {key: value for key, value in entry.items() if value is not None or key not in ("aggregate", "vec_env")}
    if not isinstance(entry.get("aggregate", ""), str):
        raise ValueError(f"aggregate={entry['aggregate']!r} is not valid. Use the dotted path of a function.")
    if entry.get("n_timesteps") is None:
        raise ValueError("n_timesteps is missing. Give the steps of each run, for example 1e5.")
    if "seed" in entry or "seeds" in entry:
        raise ValueError("The seeds are those of the whole comparison. Give them there, as 'seeds'.")
    if not isinstance(entry["score"], str):
        raise ValueError(f"score={entry['score']!r} is not valid. Use 'return', 'length' or a key of the env's info.")
    try:
        json.dumps(entry)
    except TypeError as error:
        raise ValueError(f"{error}. Write a class by its dotted path, and text in quotes.") from None
    steps = checks.integer("n_timesteps", entry["n_timesteps"], 1)
    evaluations = min(checks.integer("evaluations", entry["evaluations"], 1), steps)
    episodes = checks.integer("episodes", entry["episodes"], 1)
    window = None if entry["window"] is None else checks.integer("window", entry["window"], 1)
    target = None if entry["target"] is None else checks.number("target", entry["target"])
    checks.choice("vec_env", entry.get("vec_env", "dummy"), ("dummy", "subproc"))
    scoring = {
        "window": window,
        "target": target,
        "stop_at_target": checks.flag("stop_at_target", entry["stop_at_target"]),
    }
    return entry | scoring | {"n_timesteps": steps, "evaluations": evaluations, "episodes": episodes}


def plan_runs(agents: Entries, envs: Entries, seeds: int | Sequence[int], shared: Entry) -> list[Run]:
    """The runs, seed by seed, so that every agent has results early.

    :param shared: Settings of all runs. An env's entry replaces them, and an agent's replaces both.
    """
    for key, value in [*shared.items(), *(("seeds", seed) for seed in as_list(seeds))]:
        check_count(key, value)
    if isinstance(seeds, (list, tuple, range)) and seeds:
        seeds = [checks.integer("A seed", seed, 0, LARGEST_SEED) for seed in seeds]
        _refuse_repeats("seeds", seeds)
    else:
        seeds = range(checks.integer("seeds", seeds, 1, 10_000))
    env_entries, pairs = named_entries("envs", envs), []
    for agent, given in named_entries("agents", agents).items():
        own_envs = as_list(given.pop("envs", None)) or list(env_entries)
        if wrong := given.keys() & {"id", *SCORING}:
            raise ValueError(f"The agent {agent!r} sets {min(wrong)}, which all agents share. Set it for an env.")
        for env in own_envs:
            try:
                own = env_entries[checks.choice("env", env, list(env_entries))]
                pairs.append((agent, env, _checked(shared | {"id": env} | _joined(own, _agent_entry(agent, given)))))
            except ValueError as error:
                raise ValueError(f"{agent!r} in {env!r}: {error}") from None
        _refuse_repeats(f"envs of {agent!r}", own_envs)
    return [Run(agent, env, seed, entry) for seed in seeds for agent, env, entry in pairs]
