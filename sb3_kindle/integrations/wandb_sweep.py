"""One run of a W&B sweep: ``python -m sb3_kindle.integrations.wandb_sweep JSON [flags of sb3-kindle train]``."""

import json
import sys

from sb3_kindle import cli
from sb3_kindle.integrations.errors import ConfigError


def main(argv: list[str]) -> None:
    """Train with the keywords that the sweep chose. W&B cannot write them in the zoo's ``key:value`` form itself.

    :param argv: The keywords as a JSON object, then the zoo's flags.
    """
    keywords, *flags = argv
    pairs = [f"{key}:{value!r}" for key, value in json.loads(keywords).items()]
    try:
        cli.main(["train", "--track", *flags, "--hyperparams", *pairs])
    except ConfigError as error:
        raise SystemExit(f"sb3-kindle train: {error}") from None


if __name__ == "__main__":
    main(sys.argv[1:])
