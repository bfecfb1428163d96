import json
import math
import os
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
from agent_tools import go_on, reloaded, tiny
from toy_envs import Tally

from sb3_kindle import DiagnosticsCallback
from sb3_kindle.report import main
from sb3_kindle.report.charts import BOTTOM, LEFT, RIGHT, TOP, Charts, Line
from sb3_kindle.report.findings import Status
from sb3_kindle.report.run import read_runs
from sb3_kindle.report.verdicts import judge

MARKUP = "<b id='mine'>Tom & \"Jerry\"</b> é"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data.strip())


def healthy_row(number, n_rows):
    """A rollout of a run in which everything goes as it should."""
    falling = 1 - 0.9 * number / n_rows
    return {
        **{"life_steps": 256 * (number + 1), "rollout_steps": 256, "env": "A", "homeostatic_variables": ["energy"]},
        **dict.fromkeys(["loss_world_model", "loss_policy", "loss_credit", "loss_replay"], falling),
        **dict.fromkeys(["reward_surprise", "reward_novelty", "reward_order", "grad_norm_policy"], falling),
        **{"loss_no_change": 1.0, "reward_mean": -falling, "reward_homeo": -0.1 * falling},
        **{"h_eff": 3.0, "credit_trust": 0.5, "credit_reach": 1 / falling},
        **{"policy_entropy": 0.5, "entropy_floor": 0.1, "repr_drift": 0.1, "drift_threshold": 0.5},
        **{"buffer_len": 100, "buffer_capacity": 100, "steps_per_second": 1000.0, "memory_mib": 500.0},
        **dict.fromkeys(["loss_outcome", "loss_q", "policy_std"], falling),
        **{"terminations": 0, "truncations": 4, "deaths": 0, "episodes": 4, "episode_length": 10 / falling},
        **{"episode_return": 1 - falling, "extrinsic_weight": 1.0},
        **{"in_band_energy": 0.9, "exits_energy": 3, "deaths_energy": 0, "standing_still": 0.1},
    }


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_run(places):
    [run] = read_runs(places)
    return run


def statuses(tmp_path, changed, n_rows=100):
    rows = [healthy_row(number, n_rows) | changed(number) for number in range(n_rows)]
    return {verdict.key: verdict.status for verdict in judge(read_run([write(tmp_path / "run.jsonl", rows)]))}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A real life in two envs, with names that look like markup."""
    folder, drive = tmp_path_factory.mktemp("run") / "<i>run", Tally(0.5)
    drive.name = MARKUP
    callback = DiagnosticsCallback(folder, every_step=True, maps={MARKUP: {MARKUP: 0, "$y$": 1}})
    model = tiny(circuit_kwargs={"drives": [drive]}, policy_kwargs={"drift_interval": 32}).learn(96, callback)
    need = {"name": MARKUP, "target": 0, "tolerance": 0.1, "index": 1}
    go_on(model.switch_env("MountainCar-v0", name=MARKUP, homeostasis=[need]), 64, callback)
    main([str(folder)])
    return folder


@pytest.fixture
def lines(folder):
    return (folder / "diagnostics.jsonl").read_text().splitlines()


def test_the_page_draws_every_diagnostic_and_loads_nothing(folder, lines):
    page = Page((folder / "report.html").read_text(encoding="utf-8"))
    row = json.loads(lines[-1])
    drawn = {key for key in row if key.startswith(("reward_", "paid_", "loss_", "credit_", "grad_")) and row[key]}
    drawn |= {"h_eff", "policy_entropy", "entropy_floor", "repr_drift", "drift_threshold", "episode_return"}
    assert drawn | {"steps_per_second", "memory_mib", "CartPole-v1"} <= set(page.texts)
    assert any(attributes.get("class") == "switch" and attributes["d"] for _, attributes in page.tags)
    assert [tag for tag, attributes in page.tags if tag == "script" or {"src", "href"} & set(attributes)] == []


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_in_a_browser_names_stay_text(folder, tmp_path):
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *flags, f"--user-data-dir={tmp_path}", "--dump-dom", (folder / "report.html").as_uri()]
    page = Page(subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120).stdout)
    assert {MARKUP, f"reward_{MARKUP}", f"paid_{MARKUP}", "Kindle run <i>run"} <= set(page.texts)
    assert f"{MARKUP} over {MARKUP} and $y$" in page.texts
    assert [tag for tag, attributes in page.tags if "id" in attributes] == []


def test_a_healthy_run_is_healthy_in_every_range(tmp_path):
    assert set(statuses(tmp_path, lambda n: {}).values()) == {Status.HEALTHY}


@pytest.mark.parametrize(
    ("key", "value", "status"),
    [
        ("loss_world_model", lambda n: 9 - n / 20, Status.WATCH),  # falling, but worse than predicting no change
        ("loss_policy", lambda n: n / 100, Status.WATCH),
        ("loss_policy", lambda n: -1 / (n + 1), Status.STEADY),
        ("loss_credit", lambda n: n + 1, Status.WATCH),
        ("loss_credit", lambda n: 1 + n % 2, Status.STEADY),
        ("loss_replay", lambda n: 5, Status.UNHEALTHY),
        ("loss_outcome", lambda n: 1.1**n, Status.UNHEALTHY),
        ("loss_q", lambda n: 1.1**n, Status.UNHEALTHY),
        ("loss_q", lambda n: 0, Status.NOT_JUDGED),
        ("policy_std", lambda n: 1 + n, Status.WATCH),
        ("episode_return", lambda n: 0, Status.STEADY),
        ("episode_return", lambda n: 500 * (n > 10), Status.HEALTHY),
        ("episode_return", lambda n: None, Status.NOT_JUDGED),
        ("reward_mean", lambda n: -n, Status.WATCH),
        ("reward_surprise", lambda n: n, Status.WATCH),
        ("reward_surprise", lambda n: 0, Status.NOT_JUDGED),
        ("reward_surprise", lambda n: 1e6 if n == 0 else 1 / n, Status.HEALTHY),
        ("reward_novelty", lambda n: n, Status.WATCH),
        ("reward_homeo", lambda n: -1, Status.WATCH),
        ("reward_order", lambda n: -1, Status.WATCH),
        ("policy_entropy", lambda n: 0.01 if n == 50 else 0.5, Status.WATCH),
        ("policy_entropy", lambda n: 0.01 if n > 50 else 0.5, Status.UNHEALTHY),
        ("repr_drift", lambda n: 0.9 if n < 10 else 0.1, Status.WATCH),
        ("repr_drift", lambda n: 0.9, Status.UNHEALTHY),
        ("buffer_len", lambda n: 2 * n, Status.UNHEALTHY),
        ("grad_norm_*", lambda n: 1e4 if n == 50 else 1, Status.WATCH),
        ("grad_norm_*", lambda n: 1.2**n, Status.UNHEALTHY),
        ("steps_per_second", lambda n: 1000 - 9 * n, Status.WATCH),
        ("memory_mib", lambda n: 500 + 5 * n, Status.WATCH),
    ],
)
def test_one_fault_changes_its_own_verdict_and_no_other(tmp_path, key, value, status):
    found = statuses(tmp_path, lambda n: {key: value(n)})
    assert found == dict.fromkeys(found, Status.HEALTHY) | {key: status}


def test_a_newborns_drift_is_not_unhealthy(tmp_path):
    young = statuses(tmp_path, lambda n: {"repr_drift": 0.9, "life_steps": 32 * (n + 1), "rollout_steps": 32})
    assert young["repr_drift"] == Status.WATCH


def test_episodes_that_soon_reach_their_time_limit_have_grown(tmp_path):
    found = statuses(tmp_path, lambda n: {"episode_length": min(20 + 60 * n, 500)})
    assert found["episode_length"] == Status.HEALTHY


@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        (lambda n: {"in_band_energy": 0.7}, {"in_band_*": Status.WATCH}),
        (lambda n: {"in_band_energy": 1 - n / 100}, {"in_band_*": Status.UNHEALTHY}),
        (lambda n: {"standing_still": n / 90}, {"movement": Status.WATCH}),
        (lambda n: {"terminations": 1, "deaths": 1}, {"endings": Status.WATCH}),
        (lambda n: {"terminations": 9, "deaths": 9} if n < 80 else {}, {}),
        (lambda n: {"truncations": 0}, {"endings": Status.STEADY}),
        (lambda n: {"truncations": 0, "terminations": n == 99, "deaths": n == 99}, {"endings": Status.WATCH}),
        (lambda n: {"terminations": 9, "episode_length": 200 - n, "episode_return": n}, {"endings": Status.STEADY}),
        (lambda n: {"episode_return": -n}, {"episode_length": Status.WATCH, "episode_return": Status.UNHEALTHY}),
        (
            lambda n: {"episode_length": 200 - n, "episode_return": 7},
            {"episode_length": Status.WATCH, "episode_return": Status.STEADY},
        ),
        (
            lambda n: {"terminations": 9, "deaths": 9},
            {"endings": Status.UNHEALTHY} | dict.fromkeys(["in_band_*", "reward_homeo", "reward_mean"], Status.WATCH),
        ),
    ],
    ids=[
        "strays",
        "neglects",
        "freezes",
        "dies at times",
        "recovers",
        "endless",
        "dies once",
        "goal",
        "slower",
        "shorter",
        "dies",
    ],
)
def test_verdicts_follow_behaviour_however_well_the_losses_fall(tmp_path, changed, expected):
    found = statuses(tmp_path, changed)
    assert found == dict.fromkeys(found, Status.HEALTHY) | expected


def make_returns(*levels, noise=10.0):
    """The mean returns of 100 rollouts: five ``levels`` for 20 rollouts each, plus Gaussian noise."""
    return np.repeat(levels, 20) + np.random.default_rng(0).normal(0, noise, 100)


RISING = make_returns(20, 200, 400, 400, 400)
COLLAPSING = make_returns(20, 400, 400, 250, 100)


def get_return_status(tmp_path, returns, get_fields=lambda n: {}):
    return statuses(tmp_path, lambda n: {"episode_return": returns[n]} | get_fields(n))["episode_return"]


def make_head_fields(task_return, exploration_return, chosen_head):
    return {
        "episode_return": (3 * task_return + exploration_return) / 4,
        "episode_return_task": task_return,
        "episode_return_exploration": exploration_return,
        "episodes_task": 3,
        "episodes_exploration": 1,
        "exploration_fraction": 0.25,
        "chosen_head": chosen_head,
    }


@pytest.mark.parametrize(("unit", "offset"), [(1, 0), (1e-9, 0), (1, -1000), (0.1, 1e7)])
@pytest.mark.parametrize(
    ("returns", "expected"),
    [
        (RISING, Status.HEALTHY),
        (COLLAPSING, Status.UNHEALTHY),
        (np.linspace(400, 100, 100), Status.UNHEALTHY),
        (np.where(np.arange(100) < 90, RISING, 100), Status.UNHEALTHY),
        (make_returns(20, 400, 400, 400, 320), Status.WATCH),
        (make_returns(20, 400, 400, 400, 390, noise=0), Status.HEALTHY),
        (make_returns(20, 400, 100, 400, 400), Status.HEALTHY),
        (make_returns(50, 50, 50, 50, 50), Status.STEADY),
        (1.0 * (np.arange(100) == 30), Status.STEADY),
        (np.full(100, 0.1), Status.STEADY),
    ],
    ids=["rise", "collapse", "decline", "late collapse", "drop", "small drop", "recovery", "noise", "outlier", "flat"],
)
def test_the_returns_verdict_does_not_depend_on_its_unit_or_offset(tmp_path, returns, expected, unit, offset):
    assert get_return_status(tmp_path, unit * returns + offset, lambda n: {"episodes": 1 + n % 3}) is expected


@pytest.mark.parametrize(
    ("is_enabled", "expected"),
    [
        (lambda n: True, Status.UNHEALTHY),
        (lambda n: False, Status.NOT_JUDGED),
        (lambda n: n < 60, Status.NOT_JUDGED),
        (lambda n: n >= 20, Status.UNHEALTHY),
        (lambda n: n >= 80, Status.STEADY),
        (lambda n: n >= 90, Status.NOT_JUDGED),
    ],
    ids=["always", "never", "disabled", "enabled before the drop", "enabled after the drop", "just enabled"],
)
@pytest.mark.parametrize("key", ["extrinsic_weight", "paid_extrinsic"])
def test_a_return_is_judged_only_while_its_reward_is_learned_from(tmp_path, key, is_enabled, expected):
    """A log without ``extrinsic_weight`` shows it by the reward term."""
    found = get_return_status(tmp_path, COLLAPSING, lambda n: {"extrinsic_weight": None, key: 0.5 * is_enabled(n)})
    assert found is expected


@pytest.mark.parametrize(("final", "expected"), [(0, Status.UNHEALTHY), (1, Status.HEALTHY)])
def test_a_sparse_reward_term_of_0_is_not_taken_for_a_weight_of_0(tmp_path, final, expected):
    returns = make_returns(0, 1, 1, final, final, noise=0)
    found = get_return_status(tmp_path, returns, lambda n: {"extrinsic_weight": None, "paid_extrinsic": returns[n]})
    assert found is expected


@pytest.mark.parametrize(
    ("earlier", "last", "expected"),
    [("exploration", "task", Status.HEALTHY), ("task", "exploration", Status.UNHEALTHY)],
)
def test_the_head_that_the_envs_last_row_names_is_judged(tmp_path, earlier, last, expected):
    def get_fields(n):
        if n >= 100:
            return make_head_fields(0, 0, earlier) | {"env": "B"}
        return make_head_fields(RISING[n], COLLAPSING[n], last if n == 99 else earlier)

    assert statuses(tmp_path, get_fields, n_rows=101)["episode_return"] is expected
    main([str(tmp_path / "run.jsonl")])
    texts = Page((tmp_path / "report.html").read_text(encoding="utf-8")).texts
    assert {"episode_return_task", "episode_return_exploration", "exploration_fraction"} <= set(texts)
    assert any(f"in the {last} head's episodes" in text for text in texts)


def test_rollouts_without_an_episode_of_the_chosen_head_are_left_out(tmp_path):
    def get_fields(n):
        no_episode = {"episodes_task": 0, "episode_return_task": None} if n % 2 or n > 80 else {}
        return make_head_fields(RISING[n], -1e4 * n, "task") | no_episode

    assert statuses(tmp_path, get_fields)["episode_return"] is Status.HEALTHY


def test_rows_without_heads_continue_into_the_chosen_heads(tmp_path):
    found = get_return_status(tmp_path, RISING, lambda n: make_head_fields(100, 400, "task") if n >= 70 else {})
    assert found is Status.UNHEALTHY


@pytest.mark.parametrize(("final", "label"), [(100, "unhealthy"), (400, "healthy")])
def test_the_return_comes_first_in_the_output_and_on_the_page(tmp_path, capsys, final, label):
    returns = make_returns(0, 400, 400, final, final, noise=0)
    rows = [healthy_row(n, 100) | {"episode_return": returns[n], "loss_replay": 50} for n in range(100)]
    main([str(write(tmp_path / "run.jsonl", rows))])
    first, second, *_ = capsys.readouterr().out.splitlines()
    finding = "fell from its best level of 400 to 100, by 75% of its range" if final == 100 else "rose from 0 to 400"
    assert first == f"{label}: episode_return in A: {finding}"
    assert second.startswith("unhealthy: loss_replay")
    page = Page((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert next(attributes["aria-label"] for tag, attributes in page.tags if tag == "svg") == "Return in A"


@pytest.mark.parametrize("key", ["grad_norm_outcomes", "grad_norm_critic"])
def test_the_gradients_of_every_network_are_judged_and_drawn(tmp_path, key):
    modules = ("input", "encoder", "world_model", "credit", "value", "output", "outcomes", "critic")
    norms = {f"grad_norm_{module}": 1.0 for module in modules}
    assert statuses(tmp_path, lambda n: norms | {key: 1.2**n})["grad_norm_*"] is Status.UNHEALTHY
    main([str(tmp_path / "run.jsonl")])
    assert {*norms, "loss_q", "loss_outcome"} <= set(Page((tmp_path / "report.html").read_text(encoding="utf-8")).texts)


def test_a_log_without_behaviour_or_payments_still_gives_a_page_that_judges_neither(lines, tmp_path):
    new = ("paid_", "std_", "in_band_", "exits_", "deaths", "terminations", "truncations", "standing_still")
    rows = [{key: value for key, value in json.loads(line).items() if not key.startswith(new)} for line in lines]
    main([str(write(tmp_path / "run.jsonl", rows))])
    found = {verdict.key: verdict.status for verdict in judge(read_run([tmp_path / "run.jsonl"]))}
    assert {found[key] for key in ("endings", "in_band_*", "movement")} == {Status.NOT_JUDGED}
    assert "reward_novelty" in Page((tmp_path / "report.html").read_text(encoding="utf-8")).texts


def test_a_report_replaces_an_earlier_one_and_no_other_page(folder, tmp_path):
    arguments = [str(folder), "-o", str(page := tmp_path / "index.html")]
    main(arguments)
    main(arguments)
    page.write_text("<!DOCTYPE html>mine")
    with pytest.raises(SystemExit, match="is not a report"):
        main(arguments)
    assert page.read_text() == "<!DOCTYPE html>mine"


def test_nan_is_reported_and_still_gives_a_page(tmp_path):
    found = statuses(tmp_path, lambda n: {"loss_policy": math.nan} if n == 7 else {})
    main([str(tmp_path / "run.jsonl")])
    assert found["every value"] is Status.UNHEALTHY
    assert "NaN or infinity in loss_policy" in Page((tmp_path / "report.html").read_text(encoding="utf-8")).texts


def test_a_switch_is_no_trend_and_one_rollout_has_none(tmp_path):
    found = statuses(tmp_path, lambda n: {"env": "AB"[n >= 50], "reward_novelty": (1, 5)[n >= 50]})
    assert found["reward_novelty"] is Status.STEADY
    assert statuses(tmp_path, lambda n: {}, n_rows=1)["reward_novelty"] is Status.NOT_JUDGED
    main([str(tmp_path / "run.jsonl")])


def test_one_spike_among_many_rollouts_is_drawn_where_it_happened(tmp_path):
    run = read_run([write(tmp_path / "run.jsonl", [healthy_row(number, 2000) for number in range(2000)])])
    page = Page(Charts(run).figure("", [Line("", np.arange(2000.0) * (np.arange(2000) == 500))]))
    [band] = [attributes["d"] for _, attributes in page.tags if "band" in attributes.get("class", "")]
    y, x = min((int(y), int(x)) for x, y in (point.split(",") for point in band.strip("Mz").split()))
    assert (x - LEFT) / (RIGHT - LEFT) == pytest.approx(0.25, abs=0.01)
    assert (BOTTOM - y) / (BOTTOM - TOP) > 0.9


@pytest.mark.parametrize("stage", [1025, 3], ids=["39 stages", "13,000 stages"])
def test_ten_million_steps_give_a_small_page(tmp_path, lines, stage):
    rows, rng = [], np.random.default_rng(0)
    keys = [key for key, value in json.loads(lines[0]).items() if isinstance(value, float)]
    for number, values in enumerate(rng.integers(1, 99, (10_000_000 // 256, len(keys))).tolist()):
        place = {"life_steps": 256 * (number + 1), "rollout_steps": 256, "env": f"env {number // stage % 20}"}
        rows.append(dict(zip(keys, values, strict=True)) | place)
    main([str(write(tmp_path / "run.jsonl", rows))])
    assert (tmp_path / "report.html").stat().st_size < 300_000


@pytest.mark.parametrize(("start", "newline"), [("\ufeff", "\n"), ("", "\r\n"), ("\n", " \n\n")])
def test_a_file_saved_by_an_editor_reads_the_same(folder, lines, tmp_path, start, newline):
    (tmp_path / "diagnostics.jsonl").write_bytes((start + newline.join(lines)).encode())
    run = read_run([tmp_path])
    np.testing.assert_equal(run.columns, read_run([folder]).columns)
    assert run.notes == []


@pytest.mark.parametrize("kept", [1, 100, -1])
def test_a_last_line_that_was_cut_off_is_left_out_and_named(lines, tmp_path, capsys, kept):
    (tmp_path / "diagnostics.jsonl").write_text("\n".join([*lines[:-1], lines[-1][:kept]]))
    main([str(tmp_path)])
    assert read_run([tmp_path])["life_steps"].tolist() == [32, 64, 96, 128]
    assert "cut off or unreadable: line 5" in capsys.readouterr().out


def test_going_on_from_an_older_checkpoint_replaces_the_rows_after_it(tmp_path):
    first = write(tmp_path / "first.jsonl", [healthy_row(number, 9) | {"env": "AB"[number > 2]} for number in range(5)])
    second = write(tmp_path / "second.jsonl", [healthy_row(3, 9) | {"weight_novelty": 0.5}])
    run = read_run([first, second])
    assert (run["life_steps"].tolist(), run.envs) == ([256, 512, 768, 1024], ["A"])
    np.testing.assert_equal(run["weight_novelty"], [np.nan, np.nan, np.nan, 0.5])
    assert "2 earlier rows" in run.notes[0]


@pytest.mark.parametrize("other", [{"env": "MountainCar-v0"}, {"seed": 1}, {"novelty_weight": 1}], ids=str)
def test_runs_that_write_side_by_side_get_a_page_each(tmp_path, other):
    first, second = tiny(), tiny(**other)
    for model, steps in [(first, 32), (second, 64), (first, 64), (second, 64)]:
        go_on(model, steps, DiagnosticsCallback(tmp_path))
    go_on(reloaded(first, "CartPole-v1"), 64, DiagnosticsCallback(tmp_path))
    ages = [run["life_steps"].tolist() for run in read_runs([tmp_path])]
    assert ages == [[32, 64, 96, 128], [32, 64, 96, 128, 160]]
    main([str(tmp_path)])
    earlier, latest = ((tmp_path / name).read_text(encoding="utf-8") for name in ("report.1.html", "report.html"))
    assert "Rollouts: 4." in earlier and "Rollouts: 5." in latest
    assert "of 2 runs, with a page each. See also report.1.html" in latest


def test_a_run_is_not_continued_by_another_life_of_the_right_age(tmp_path):
    go_on(tiny(), 32, DiagnosticsCallback(tmp_path))
    go_on(tiny(seed=1).learn(32), 32, DiagnosticsCallback(tmp_path))
    assert [run["life_steps"].tolist() for run in read_runs([tmp_path])] == [[32], [64]]


def test_a_life_that_is_loaded_with_another_seed_or_switches_is_still_one_run(tmp_path):
    model = tiny(seed=None).learn(32, DiagnosticsCallback(tmp_path))
    model = go_on(
        reloaded(model, "CartPole-v1", seed=3).switch_env("MountainCar-v0"), 32, DiagnosticsCallback(tmp_path)
    )
    go_on(reloaded(model, "MountainCar-v0"), 32, DiagnosticsCallback(tmp_path))
    run = read_run([tmp_path])
    assert (run["life_steps"].tolist(), run.envs, run.notes) == ([32, 64, 96], ["CartPole-v1", "MountainCar-v0"], [])


def test_rows_that_name_no_life_are_continued_by_rows_that_do(tmp_path):
    rows = [healthy_row(0, 2), healthy_row(1, 2) | {"life": "a", "writer": "b"}]
    assert len(read_run([write(tmp_path / "run.jsonl", rows)])) == 2


def test_what_is_no_run_is_refused_with_the_fix(folder, tmp_path):
    log = str(folder / "diagnostics.jsonl")
    for arguments, message in [
        ([str(tmp_path)], "DiagnosticsCallback"),
        ([str(tmp_path / "absent")], "No such file"),
        ([str(folder.parent)], "Name one of: .*diagnostics.jsonl"),
        ([str(folder / "diagnostics.steps.jsonl")], "no row of a finished rollout"),
        ([log, "-o", log], "ends in .html"),
    ]:
        with pytest.raises(SystemExit, match=message):
            main(arguments)
