"""``sb3-kindle compare``: reads flags and a YAML file, and prints the results."""

import argparse
import inspect
import os
import sys
from pathlib import Path
from typing import Any

from sb3_kindle import checks
from sb3_kindle.experiments.compare.plan import Entry, as_list, named_entries
from sb3_kindle.experiments.compare.runner import compare
from sb3_kindle.experiments.compare.tables import TO_TARGET
from sb3_kindle.integrations.yaml_files import Loader, read_yaml, yaml

DEFAULTS = {name: one.default for name, one in inspect.signature(compare).parameters.items() if name != "progress"}
# Settings that an entry may have too. As in the zoo, a flag replaces them there.
IN_ENTRIES = ("n_timesteps", "score", "evaluations", "episodes", "window", "target", "stop_at_target")


class _Loader(Loader):
    """Reads the names of agents and envs, such as ``off``, as text."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        node = super().compose_node(parent, index)
        if isinstance(node, yaml.MappingNode) and getattr(index, "value", None) in ("agents", "envs"):
            for key, _ in node.value:
                if key.value != "<<":
                    key.tag = self.DEFAULT_SCALAR_TAG
        return node


def read_file(path: Path) -> dict[str, Any]:
    """The keywords of ``compare`` that a YAML file gives."""
    content = read_yaml(path, _Loader)
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds no settings. Write 'agents:', 'envs:' and 'n_timesteps:', each with a value.")
    checks.known_keys(str(path), content, DEFAULTS)
    return {key: value for key, value in content.items() if value is not None}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sb3-kindle compare",
        description="Train agents over envs and seeds, and write curves and tables. Run it again to go on.",
        argument_default=argparse.SUPPRESS,
    )
    add = parser.add_argument
    add("file", nargs="?", default=None, help="a YAML file with the settings below; flags replace them")
    add("--agents", nargs="+", action="extend", metavar="NAME", help="such as kindle kindle_task ppo ppo+wrapper")
    add("--envs", nargs="+", action="extend", metavar="ID", help="module:ID imports the module first")
    add("-n", "--n-timesteps", metavar="N", help="the steps of each run, such as 1e5")
    add("--seeds", nargs="+", metavar="N", help=f"how many ({DEFAULTS['seeds']}), or two or more seeds")
    add("-f", "--folder", help=f"for runs and results (the file's name without its ending, or {DEFAULTS['folder']})")
    add("--score", help=f"return, length, terminated, or a key of an episode's last info ({DEFAULTS['score']})")
    add("--evaluations", metavar="N", help=f"in each run ({DEFAULTS['evaluations']})")
    add("--episodes", metavar="N", help=f"in each evaluation ({DEFAULTS['episodes']})")
    add("--window", metavar="N", help="score the last N training episodes, and play no evaluations")
    add("--target", metavar="SCORE", help="report the steps until this score is reached")
    add("--stop-at-target", action=argparse.BooleanOptionalAction, help="end each run there")
    add("-j", "--jobs", metavar="N", help="local processes (one for each core)")
    add("--ray-address", metavar="ADDRESS", help="use the running Ray cluster at this address, or at 'auto'")
    add("--device", help=f"of the networks ({DEFAULTS['device']})")
    return parser


def _without_envs(agents: dict[str, Entry], dropped: list[str]) -> dict[str, Entry]:
    """An agent that lists its own envs keeps the others, and is left out if it has none."""
    kept = {}
    for name, entry in agents.items():
        if not (own := as_list(entry.get("envs"))):
            kept[name] = entry
        elif left := [env for env in own if env not in dropped]:
            kept[name] = entry | {"envs": left}
    return kept


def read_arguments(argv: list[str]) -> dict[str, Any]:
    """The keywords of ``compare`` that a command line gives."""
    flags = vars(_parser().parse_args(argv))
    if len(flags.get("seeds", ())) == 1:
        (flags["seeds"],) = flags["seeds"]
    settings: dict[str, Any] = {"agents": None, "envs": None, "folder": DEFAULTS["folder"]}
    if (file := flags.pop("file")) is not None:
        settings |= {"folder": Path(file).stem} | read_file(Path(file).expanduser())
    for kind in ("agents", "envs"):
        entries = named_entries(kind, settings[kind]) if settings[kind] or kind not in flags else {}
        if kind in flags:  # a name that the file has keeps its entry
            picked = {name: entries.get(name, {}) for name in named_entries(kind, flags.pop(kind))}
            if kind == "envs":
                settings["agents"] = _without_envs(settings["agents"], [env for env in entries if env not in picked])
            entries = picked
        replaced = flags.keys() & IN_ENTRIES
        settings[kind] = {name: {k: v for k, v in one.items() if k not in replaced} for name, one in entries.items()}
    if "jobs" in flags or "ray_address" in flags:
        settings |= {"jobs": None, "ray_address": None}
    settings |= flags
    return settings | {key: str(settings[key]) for key in ("folder", "device", "ray_address") if settings.get(key)}


def main(argv: list[str]) -> None:
    """Run the command with the arguments that follow ``compare``."""
    # As in the zoo's scripts, entries can name modules of the current folder.
    sys.path.insert(0, os.getcwd())
    try:
        settings = read_arguments(argv)
        comparison = compare(**settings)
    except (OSError, ValueError) as error:
        raise SystemExit(f"sb3-kindle compare: {error}") from None
    except KeyboardInterrupt:
        print("Stopped. Run the same command to go on.", file=sys.stderr)
        raise SystemExit(130) from None
    style = {"index": False, "na_rep": "-", "float_format": "{:.4g}".format}
    without_targets = ["target", *TO_TARGET] if comparison.summary["target"].isna().all() else []
    print(comparison.summary.drop(columns=without_targets).to_string(**style))
    if len(settings["envs"]) > 1 and len(comparison.overall):
        print("\nOver all envs, each scaled to [0, 1]:", comparison.overall.to_string(**style), sep="\n")
    print(f"\nWrote curves.png and the CSV files to {settings['folder']}.")
    if failed := len(comparison.failed):
        raise SystemExit(
            f"{failed} of {len(comparison.runs)} runs failed; see runs.csv. The same command retries them."
        )
