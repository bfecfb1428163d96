"""Lays out the report. Every name that comes from a run is escaped."""

from collections.abc import Iterable, Sequence
from html import escape

import numpy as np

from sb3_kindle.report import conduct, returns
from sb3_kindle.report.charts import N_COLOURS, Charts, Line
from sb3_kindle.report.explanation import (
    MAX_ENVS,
    MOST_MAPPED,
    behaviour_charts,
    build_return_charts,
    map_sets,
    paying,
    payment_charts,
)
from sb3_kindle.report.findings import Status, Verdict
from sb3_kindle.report.heatmaps import heatmap
from sb3_kindle.report.run import PARTS, Run
from sb3_kindle.report.style import STYLE
from sb3_kindle.report.verdicts import headline, tally

# Every page begins so, and no file that does not is replaced by one.
OPENING = (
    '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
    '<meta name="viewport" content="width=device-width, initial-scale=1">'
    "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
    "<title>Kindle run "
)
# These keep the page small, however many envs and keys a life has had.
MOST_FINDINGS = 6
MOST_OTHER_CHARTS = 8
DRIVES = {"surprise": "Surprise", "novelty": "Novelty", "homeo": "Homeostasis", "order": "Order"}
BOOKKEEPING = ("time", "timesteps", "life_steps", "rollout_steps", "env_number", "chosen_head", "extrinsic_weight")
# The beginnings of the keys that the sections on the return, behaviour and payments show.
EXPLAINED = (
    *("episode_return", "episodes", "exploration_fraction"),
    *("paid_", "std_paid_", "in_band_", "exits_", "deaths", "terminations", "truncations"),
)


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head = "".join(f"<th>{heading}</th>" for heading in headings)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f'<div class="scroll"><table><tr>{head}</tr>{body}</table></div>'


def _findings(verdict: Verdict) -> str:
    if len(verdict.findings) == 1:
        return "".join(escape(finding.text) for finding in verdict.findings.values())
    worst_first = sorted(verdict.findings.items(), key=lambda item: -item[1].status)
    lines = [
        f'<span class="soft">{escape(env)}:</span> '
        + (f"<b>{escape(finding.text)}</b>" if finding.status >= Status.WATCH else escape(finding.text))
        for env, finding in worst_first[:MOST_FINDINGS]
    ]
    rest = len(worst_first) - MOST_FINDINGS
    return "<br>".join(lines + [f"and {rest} more envs, none of them worse"] * (rest > 0))


def _badge(status: Status) -> str:
    return f'<span class="status {status.name.lower()}">{status.label}</span>'


def _number(value: float, style: str) -> str:
    return f'<span class="number">{value:{style}}</span>' if np.isfinite(value) else "–"


def _grid(figures: Iterable[str]) -> str:
    return f'<div class="charts">{drawn}</div>' if (drawn := "".join(figures)) else ""


def _headline(verdicts: list[Verdict]) -> str:
    lines = (
        f"<p>{_badge(status)} <b>{escape(about)}:</b> {escape(text)}</p>"
        for about, (status, text) in headline(verdicts)
    )
    return f'{"".join(lines)}<p class="soft">Verdicts: {tally(verdicts)}.</p>'


def _verdicts(verdicts: Iterable[Verdict]) -> str:
    rows = (
        (f"<code>{verdict.key}</code>", _badge(verdict.status), escape(verdict.healthy), _findings(verdict))
        for verdict in verdicts
    )
    return _table(["Diagnostic", "Verdict", "Healthy", "Found"], rows)


def _mean(column: np.ndarray) -> float:
    return float(values.mean()) if len(values := column[np.isfinite(column)]) else np.nan


def _parts(run: Run) -> list[Run]:
    return [run.within(number) for number in range(len(run.envs[:MAX_ENVS]))]


def _needs(run: Run) -> str:
    rows = []
    for part in _parts(run):
        for need in (need for need in part.needs[0] if np.isfinite(part[f"in_band_{need}"]).any()):
            shares = (_mean(part[f"in_band_{need}"][rows]) for rows in part.fifths())
            exits, deaths = (np.nansum(part[f"{kind}_{need}"]) for kind in ("exits", "deaths"))
            followed = _number(deaths, ",.0f") + (f" ({deaths / exits:.0%})" if exits else "")
            cells = [*(_number(share, ".0%") for share in shares), _number(exits, ",.0f"), followed]
            rows.append([escape(part.envs[0]), escape(need), *cells])
    headings = [
        "Env",
        "Need",
        "In band, first fifth",
        "Last fifth",
        "Times it left",
        "Terminations before it came back",
    ]
    return f"<h3>Needs</h3>{_table(headings, rows)}" if rows else ""


def _render_return_section(run: Run, charts: Charts, verdicts: list[Verdict]) -> str:
    return (
        '<h2>Return</h2><p class="soft">The sum of the env\'s own rewards in a training episode.</p>'
        f"{_verdicts(verdict for verdict in verdicts if verdict.key == returns.KEY)}"
        f"{_grid(charts.figure(*chart) for chart in build_return_charts(run))}"
    )


def _behaviour(run: Run, charts: Charts, verdicts: list[Verdict]) -> str:
    return (
        '<h2>Behaviour</h2><p class="soft">A death is a termination with a need outside its band.</p>'
        f"{_verdicts(verdict for verdict in verdicts if verdict.key in conduct.KEYS)}{_needs(run)}"
        f"{_grid(charts.figure(*chart) for chart in behaviour_charts(run))}"
    )


def _payments(run: Run, charts: Charts) -> str:
    rows = [
        [escape(part.envs[0]), escape(key)]
        + [_number(_mean(part[column][rows]), ".2g") for column in (key, f"std_{key}") for rows in part.fifths()]
        for part in _parts(run)
        for key in paying(part)
    ]
    headings = ["Env", "Payment", "Mean, first fifth", "Last fifth", "Standard deviation, first fifth", "Last fifth"]
    return (
        '<h2>What was paid</h2><p class="soft">The means add up to the total reward. A centred drive pays about 0 on '
        "average, so its standard deviation over the steps shows how hard it pulls.</p>"
        f"{_table(headings, rows) if rows else ''}{_grid(charts.figure(*chart) for chart in payment_charts(run))}"
    )


def _maps(run: Run) -> str:
    if not (sets := map_sets(run)):
        example = 'DiagnosticsCallback(maps={"x": 0, "y": 1})'
        return f'<h2>Where</h2><p class="soft">For maps of visits and payments, train with {example}.</p>'
    rest = f" Only the first {MOST_MAPPED} sets of maps are drawn." * (len(run.histograms) > MOST_MAPPED)
    return (
        '<h2>Where</h2><p class="soft">A step counts at the place that it led to. Counts are on a logarithmic scale. '
        f"A payment is the mean for a step, over the whole time. A blank cell has nothing to count.{rest}</p>"
    ) + "".join(f"<h3>{escape(title)}</h3>{_grid(map(heatmap, maps))}" for title, maps in sets.items())


def _learning(verdicts: list[Verdict]) -> str:
    return (
        '<h2>Learning</h2><p class="soft">A trend compares the first and the last fifth of the time in each env. '
        "Steady: no clear trend. Watch: the wrong trend, or a limit passed for a while. Unhealthy: a limit is broken."
        f"</p>{_verdicts(verdict for verdict in verdicts if verdict.key not in (returns.KEY, *conduct.KEYS))}"
    )


def _format_mean_return(episodes: returns.EpisodeReturns, rows: slice) -> str:
    """Over some of the rollouts in which episodes ended, weighted by their number."""
    means = episodes.means[rows]
    return _number(np.average(means, weights=episodes.counts[rows]) if len(means) else np.nan, ".4g")


def _envs(run: Run, charts: Charts) -> str:
    rows = []
    for number, name in enumerate(run.envs[:MAX_ENVS]):
        part = run.within(number)
        episodes = returns.select_returns(part)
        fifth = max(len(episodes.means) // PARTS, 1)
        visits = len(set(run.stage_of[run.env_of == number]))
        counts = (visits, part["rollout_steps"].sum(), np.nansum(part["episodes"]))
        cells = [f'<i class="c{number % N_COLOURS}"></i>{escape(name)}']
        cells += [_number(count, ",.0f") for count in counts]
        cells += [_format_mean_return(episodes, slice(fifth)), _format_mean_return(episodes, slice(-fifth, None))]
        rows.append([*cells, escape(", ".join(part.needs[0])) or "none"])
    headings = ["Env", "Visits", "Steps", "Episodes", "Return, first fifth", "Last fifth", "Homeostatic variables"]
    rest = len(run.envs) - MAX_ENVS
    more = f'<p class="soft">And {rest} more envs, without a row or a chart of returns.</p>' if rest > 0 else ""
    return f"<h2>Envs</h2>{charts.timeline()}{_table(headings, rows)}{more}"


def _sections(run: Run, charts: Charts) -> str:
    shown = {*BOOKKEEPING, *(key for key in run.columns if key.startswith(EXPLAINED))}
    shown |= {"reward_mean", "episode_length", "policy_std", "standing_still"}
    norms = run.starting_with("grad_norm_")
    of_heads = [key for key in norms if key.endswith(("_policy", "_value", "_output", "_critic"))]

    def chart(title: str, *keys: str, limit: str | None = None, log: bool = False) -> str:
        lines = [Line(key, run[key]) for key in keys] + ([Line(limit, run[limit], True)] if limit else [])
        shown.update(line.label for line in lines)
        return charts.figure(title, lines, log)

    sections = {
        "Drives": [
            *(chart(title, f"reward_{name}") for name, title in DRIVES.items()),
            chart("Weights of the drives", *run.starting_with("weight_")[:N_COLOURS], log=True),
        ],
        "Losses": [
            chart("World model and replay", "loss_world_model", "loss_replay", limit="loss_no_change", log=True),
            chart("Policy", "loss_policy"),
            chart("Value and critic", "loss_value", "loss_q", log=True),
            chart("Predicted reward and ending", "loss_outcome", log=True),
        ],
        "Where credit goes": [
            chart("Steps back", "h_eff", "credit_reach"),
            chart("How much is moved", "credit_trust", "credit_moved"),
            chart("Credit assigner's loss", "loss_credit", log=True),
        ],
        "Stability": [
            chart("Entropy and its floor", "policy_entropy", limit="entropy_floor"),
            chart("Drift and its threshold", "repr_drift", limit="drift_threshold"),
            chart("Factor on the encoder's rate", "encoder_rate"),
            chart("Gradient norms of policy and values", *of_heads, log=True),
            chart("Other gradient norms", *[key for key in norms if key not in of_heads][:N_COLOURS], log=True),
        ],
        "Resources": [
            chart("Throughput", "steps_per_second"),
            chart("Memory", "memory_mib", "gpu_memory_mib"),
            chart("Experience buffer", "buffer_len", limit="buffer_capacity"),
        ],
    }
    others = sorted((key for key in run.columns if key not in shown), key=lambda key: not key.startswith("reward_"))
    for key in others[:MOST_OTHER_CHARTS]:
        sections.setdefault("Drives" if key.startswith("reward_") else "Other values", []).append(chart(key, key))
    parts = [f"<h2>{title}</h2>{_grid(made)}" for title, made in sections.items() if any(made)]
    if rest := others[MOST_OTHER_CHARTS:]:
        parts.append(f'<p class="soft">Not drawn: {escape(", ".join(rest))}.</p>')
    parts.append(
        '<p class="soft">The horizontal axis counts the steps of the whole life. A line is the mean of nearby '
        "rollouts, and a band is their range. Dotted upright lines are env switches. Under Drives, values are raw, "
        "before centring and weighting.</p>"
    )
    return "".join(parts)


def render(run: Run, verdicts: list[Verdict]) -> str:
    """The whole page. It has no script, and loads nothing."""
    charts = Charts(run)
    name = escape(run.files[-1].absolute().parent.name)
    summary = (
        f"Steps {charts.first:,.0f} to {charts.last:,.0f}. Rollouts: {len(run):,}. Env switches: {run.stage_of[-1]:,}."
    )
    notes = "".join(f'<p class="note">{escape(note)}</p>' for note in run.notes)
    sections = [
        _render_return_section(run, charts, verdicts),
        _envs(run, charts),
        _behaviour(run, charts, verdicts),
        _payments(run, charts),
        _maps(run),
        _learning(verdicts),
        _sections(run, charts),
    ]
    return (
        f"{OPENING}{name}</title><style>{STYLE}</style></head>\n"
        f'<body><h1>Kindle run {name}</h1><p class="soft">{summary}</p>{notes}{_headline(verdicts)}\n'
        f"{'\n'.join(sections)}</body></html>\n"
    )
