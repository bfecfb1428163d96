"""The ``sb3-kindle`` command."""

import argparse
import os
import sys
from importlib import import_module

from sb3_kindle.integrations.errors import ConfigError
from sb3_kindle.integrations.extras import MissingExtraError, require

# The zoo's script for each command, and flags that go in front of the user's, which therefore win.
ZOO_SCRIPTS = {
    "train": ("rl_zoo3.train", ["--algo", "kindle"]),
    "enjoy": ("rl_zoo3.enjoy", ["--algo", "kindle", "--folder", "logs"]),
    "record-video": ("rl_zoo3.record_video", ["--algo", "kindle", "--folder", "logs"]),
}
# The zoo's flags that take key:value pairs, each with its other names.
MAPPING_FLAGS = (("--hyperparams", "-params"), ("--env-kwargs",), ("--eval-env-kwargs",))
# The module whose main() runs each of the other commands.
OWN_COMMANDS = {
    "report": "sb3_kindle.report",
    "watch": "sb3_kindle.video.command",
    "compare": "sb3_kindle.experiments.compare.command",
}


def _merge_repeated_flags(arguments: list[str]) -> list[str]:
    """Join the values of a ``key:value`` flag that is given more than once. The zoo would keep only the last."""
    parser = argparse.ArgumentParser(prog="sb3-kindle", add_help=False, allow_abbrev=False)
    for names in MAPPING_FLAGS:
        parser.add_argument(*names, dest=names[0], nargs="+", action="extend", default=argparse.SUPPRESS)
    mappings, merged = parser.parse_known_args(arguments)
    for flag, pairs in vars(mappings).items():
        merged += [flag, *pairs]
    return merged


def _run_zoo(command: str, arguments: list[str]) -> None:
    # As under "python -m rl_zoo3.train", flags and config files can name modules of the current directory.
    sys.path.insert(0, os.getcwd())
    import_module("sb3_kindle.integrations.zoo")
    if "--track" in arguments:
        for module in ("wandb", "tensorboard"):
            require(module, "wandb")
    script, defaults = ZOO_SCRIPTS[command]
    argv = [f"sb3-kindle {command}", *defaults, *_merge_repeated_flags(arguments)]
    import_module("sb3_kindle.integrations.zoo_scripts").run_script(script, argv)


def main(argv: list[str] | None = None) -> None:
    """Run one command.

    :param argv: By default the arguments of the process, which then exits with the message of a ``ConfigError``.
        A caller that passes ``argv`` gets that exception.
    """
    parser = argparse.ArgumentParser(
        prog="sb3-kindle",
        description="train, enjoy and record-video run RL Zoo's scripts, with its flags and --algo kindle by default. "
        "report writes a page about a run, and watch a video of a saved agent. "
        "compare trains agents over envs and seeds, and scores them.",
    )
    parser.add_argument("command", choices=[*ZOO_SCRIPTS, *OWN_COMMANDS])
    parser.add_argument("arguments", nargs="*", default=[], help="see sb3-kindle COMMAND --help")
    command_line = sys.argv[1:] if argv is None else argv
    command = parser.parse_args(command_line[:1]).command
    arguments = command_line[1:]
    try:
        if command in OWN_COMMANDS:
            import_module(OWN_COMMANDS[command]).main(arguments)
        else:
            _run_zoo(command, arguments)
    except MissingExtraError as error:
        raise SystemExit(str(error)) from error
    except ConfigError as error:
        if argv is not None:
            raise
        raise SystemExit(f"sb3-kindle {command}: {error}") from None


if __name__ == "__main__":
    main()
