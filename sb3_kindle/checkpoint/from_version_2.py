"""Turns what format version 2 saved into version 3."""

import re
from collections.abc import Mapping
from itertools import zip_longest
from typing import Any

import numpy as np
import torch as th

from sb3_kindle import config
from sb3_kindle.circuit.grid import fixed_state
from sb3_kindle.collect.identity import fingerprint
from sb3_kindle.data.replay import ReplayBuffer
from sb3_kindle.layout import Layout


def _moments(prefix: str, mean: Any, variance: Any, count: Any) -> dict[str, th.Tensor]:
    """The state of a ``RunningMoments``."""
    parts = th.broadcast_tensors(*(th.as_tensor(part, dtype=th.float64).cpu() for part in (mean, variance, count)))
    return {prefix + name: part.clone() for name, part in zip(("mean", "variance", "count"), parts, strict=True)}


def migrate_weights(weights: Mapping[str, th.Tensor]) -> dict[str, th.Tensor]:
    """The ``state_dict`` of a policy, or of a wrapper's networks, of any version."""
    new: dict[str, th.Tensor] = {}
    for key, value in weights.items():
        owner, _, name = key.rpartition(".")
        if name == "moments":
            # The std that was in use had a floor, and the networks must go on seeing the same values.
            variance, count = weights[f"{owner}.gain"].double() ** -2, weights[f"{owner}.count"]
            new |= _moments(f"{owner}.moments.", value[0], variance, count)
            new |= _moments(f"{owner}.set_aside.", 0 * value[0], 0, 0)
        elif name == "state" and owner.endswith("values"):
            new |= _moments(f"{owner}.returns.", value[0], value[1] ** 2, value[2])
        elif key.endswith("observations.pace"):
            count = config.LATENT_STEP_WINDOW * (value < 1)  # it is 1 until it has been measured
            new |= {f"{owner}.latent_step_rms": value} | _moments(f"{owner}.latent_steps.", value, 0, count)
        elif not (name == "count" and f"{owner}.moments" in weights):
            new[key.replace("model.doubt.", "model.predicted_error.")] = value
    return new


def _readers(layout: Layout, convolve_grids: bool) -> list[str]:
    def reader(field: Any) -> str:
        if field.symbols is not None:
            return "symbols"
        if len(field.shape) != 3:
            return "values"
        return "picture" if field.is_picture else "grid" if field.is_image and convolve_grids else "values"

    return list(map(reader, layout.fields))


def migrate_attributes(attributes: dict[str, Any], active: int) -> None:
    """Rewrite a loaded model's ``__dict__``. Names lose the env's keywords, which may be secrets."""
    specs: list[dict[str, Any]] = []
    for record in attributes.pop("_records"):
        identity, name = record.pop("identity"), record["name"]
        label = identity.partition("(")[0]
        if re.sub(r" #\d+$", "", name) == identity or name.startswith(f"{label}("):
            names = [label, *(f"{label} #{n + 2}" for n in range(len(specs)))]
            name = next(name for name in names if all(spec["name"] != name for spec in specs))
        readers = _readers(Layout(record["observation_space"]), attributes["policy_class"].convolve_grids)
        specs.append(
            record | {"name": name, "label": label, "fingerprints": (fingerprint(identity),), "readers": readers}
        )
    specs[active]["normalised"] = attributes["_last_original_obs"] is not None
    derived = ["n_steps"] if attributes.pop("_derived_n_steps") == attributes["n_steps"] else []
    attributes |= {"_task_specs": specs, "_derived": derived, "stats_window_size": attributes["_stats_window_size"]}
    attributes |= {"_default_sizes": {}, "q_coef": 0.0}


def _buffer(experience: dict[str, Any], layout: Layout, anchored: bool) -> dict[str, Any]:
    n_rows = len(experience["columns"]["reward"])
    old = {name: column.roll(-experience["position"], 0) for name, column in experience["columns"].items()}
    buffer, rows = ReplayBuffer(layout, old["action"].shape[1], th.device("cpu")), th.arange(n_rows)
    buffer.resize(max(n_rows, 1), buffer.most_bytes)
    states = [th.cat([old[f"observation{n}"], old[f"next{n}"]]) for n in range(len(layout.fields))]
    # Neither masks nor whether an ending was a time limit were kept, and the reward includes the env's.
    columns = {"action": old["action"], "reward": old["reward"], "terminated": old["boundary"]}
    columns |= {"legal": th.ones_like(old["action"], dtype=th.bool), "observed": th.ones_like(old["boundary"])}
    columns |= {"curiosity": th.zeros_like(old["reward"]), "env_reward": th.full_like(old["reward"], th.nan)}
    for name in buffer.columns.keys() - {"observation", "next", "continues"}:
        buffer.set_column(name, None)
    for name, column in columns.items():
        buffer.set_column(name, column[:0])
    buffer.add(states, rows, rows + n_rows, columns)
    if anchored and n_rows:
        buffer.set_column("anchor", th.cat([old["latent"], old["head"], old["value"][:, None]], dim=1))
    return buffer.state_dict()


def _view(digest: dict[str, Any], filters: list[dict[str, Any]]) -> dict[str, Any]:
    """Version 2 cut real values over their declared bounds. Its counts are of those cells, so its grids stay."""
    fields: list[dict[str, Any]] = [{"filter": {"enabled": False}} for _ in digest["extents"]]
    real = [(field, extent) for field, extent in zip(fields, digest["extents"], strict=True) if extent is not None]
    for (field, extent), old in zip_longest(real, filters):
        dormant = np.zeros(extent.shape[1], bool)
        if old:
            noise, awake = old["statistics"][:, :4], old["statistics"][:, 4]
            dormant = (awake == 0) & (noise[:, 3] >= 256)
            # Its cells have every clock in them, so none may be found now.
            clocks = np.broadcast_to([0, 0, np.inf], (len(noise), 3))
            field["filter"] = {"statistics": np.hstack([noise, clocks]), "recent": old["recent"].astype(np.float64)}
        field["grid"] = {"state": fixed_state(extent, dormant)}
    return {"digest": digest, "fields": fields}


def migrate_circuit(circuit: dict[str, Any]) -> dict[str, Any]:
    views = {"digest": _view(circuit["digest"], circuit["filters"]), "latent": _view(circuit["latent_digest"], [])}
    return circuit | {"views": views}


def _task(world: dict[str, Any], layout: Layout, is_current: bool, masked: bool) -> dict[str, Any]:
    credit, weights, steps = world["credit_record"], world["weight_record"], world["steps"]
    products = np.zeros((0, 0))
    if weights["steps"]:
        mean = np.r_[weights["mean"], 1.0]
        products = np.pad(weights["covariance"], (0, 1)) + np.outer(mean, mean)
    return {
        **{name: world[name] for name in ("steps", "probe", "probe_latents", "drift")},
        "circuit": migrate_circuit(world["circuit"]),
        "masked": masked,
        "buffer": world["experience"] and _buffer(world["experience"], layout, anchored=not is_current),
        "drive_weights": {
            "log_factors": weights["log_factors"],
            "products": _moments("", products, 0, weights["steps"]),
        },
        "statistics": {
            "credit.sums": th.from_numpy(credit["sums"]),
            **_moments("credit.rewards.", credit["mean"], credit["spread"] ** 2, credit["steps"]),
            **_moments("advantage_power.", world["advantage_spread"] ** 2, 0, steps),
        },
    }


def _history(trail: dict[str, Any]) -> dict[str, Any]:
    columns, past = trail["columns"], None
    if {"cues", "credit"} <= columns.keys():
        *recalled, log_probs = (column for name, column in columns.items() if name.startswith("recalled"))
        legal = recalled.pop() if recalled[-1].dtype == th.bool else None
        past = {"inputs": recalled[:-1], "actions": recalled[-1], "legal": legal, "log_probs": log_probs}
        past |= {"features": th.cat([columns["latents"], columns["cues"]], dim=-1)}
        past |= {name: columns[name] for name in ("contrasts", "credit")}
    return {"past": past, "ages": th.from_numpy(trail["ages"])}


def migrate_life(life: dict[str, Any], attributes: Mapping[str, Any]) -> dict[str, Any]:
    """The life of a model whose attributes have been migrated."""
    active, masked = life["active"], attributes["_last_legal"] is not None
    tasks = [
        _task(world, Layout(spec["observation_space"]), number == active, masked and number == active)
        for number, (world, spec) in enumerate(zip(life["worlds"], attributes["_task_specs"], strict=True))
    ]
    learner = {name: life[name] for name in ("generator", "readings")}
    learner |= {"history": _history(life["trail"]), "memory": None}
    learner["drift"] = {"encoder_rate": life["encoder_rate"], "checked_at": life["drift_checked_at"]}
    return {"tasks": tasks, "learner": learner} | {name: life[name] for name in ("active", "seed", "model_seed")}
