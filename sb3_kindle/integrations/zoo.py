"""Importing this module teaches RL Zoo ``--algo kindle``. The zoo has no plugin API, so its tables are edited."""

import sys
from importlib import import_module

from sb3_kindle import Kindle
from sb3_kindle.integrations.extras import require
from sb3_kindle.integrations.search_space import sample_keywords


def _register() -> None:
    # The zoo's scripts import custom_envs before they parse their flags.
    in_stock_script = {"custom_envs", "rl_zoo3.import_envs"} <= sys.modules.keys()
    require("rl_zoo3", "zoo").ALGOS["kindle"] = Kindle
    searches = require("rl_zoo3.hyperparams_opt", "zoo")
    searches.HYPERPARAMS_SAMPLER["kindle"] = sample_keywords
    searches.HYPERPARAMS_CONVERTER["kindle"] = dict
    managers = require("rl_zoo3.exp_manager", "zoo")
    # The zoo's record_video gets here halfway through its own import of that module. It reads no config file.
    if in_stock_script and hasattr(managers, "ExperimentManager"):
        import_module("sb3_kindle.integrations.zoo_scripts").select_manager_for_stock_script()


_register()
