"""The report, in real headless Chromium."""

import json
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from typer.testing import CliRunner

from rlcli.cli import app
from rlcli.commands.train import open_trainer
from rlcli.reporting import report
from tests.support.episodes import environment_and_agent, play, player
from tests.support.runs import Project, read_jsonl, write_jsonl
from tests.support.stages import write_rows

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
MARKUP = '</script><img src="missing.png" onerror="document.title=1"><b>bold</b><!--<script>'

pytestmark = pytest.mark.skipif(not CHROMIUM and not os.environ.get("RLCLI_TEST_REQUIRE_ALL"), reason="needs Chromium")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--host-resolver-rules=MAP * ~NOTFOUND"])


@pytest.fixture
def show(browser):
    """Open a page. It may request nothing but itself, and may log no error."""
    page, requests, errors = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text) if message.type == "error" else None)
    opened = []

    def show(file):
        opened.append(file.as_uri())
        page.goto(opened[-1])
        return page

    yield show
    page.close()
    assert (requests, errors) == (opened, [])


@pytest.fixture(scope="module")
def finished(tmp_path_factory, tiny_model):
    project = Project(tmp_path_factory.mktemp("reported"), tiny_model())
    rewards = ["rewards.letters", {"path": "rewards.low_ids", "name": MARKUP}]
    return project.train({"max_steps": 12, "val_set_size": 2, "trl.beta": 0.1, "trl.reward_funcs": rewards})


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


def write(*folders):
    result = CliRunner().invoke(app, ["report", *map(str, folders)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return folders[0] / "report.html"


def curves(page, title):
    plot = page.locator(".chart", has=page.get_by_role("heading", name=title, exact=True)).locator(".plot")
    expect(plot.locator("path.js-line").first).to_be_attached()
    return plot.evaluate("plot => plot.data.map(trace => trace.y)")


def test_training_writes_a_page_whose_charts_draw_the_logged_values(show, finished):
    page = show(finished / "report.html")
    training, held_out = (
        [row["rewards/letters/mean"] for row in read_jsonl(finished / f"{log}.jsonl")] for log in ("metrics", "eval")
    )
    assert curves(page, "letters") == [pytest.approx(training, rel=1e-5), pytest.approx(held_out, rel=1e-5)]
    for title in ("KL from the reference", "Entropy", "Completion length, tokens", "Sampler gap", "Seconds per step"):
        assert len(curves(page, title)[0]) == 12
    expect(page.locator("#runs")).to_contain_text("finished, step 12 of 12")
    expect(page.locator("#diagnosis")).to_contain_text("of completions reach the length limit")
    expect(page.locator(".influence")).to_contain_text("of groups differently")


def test_rollouts_are_filtered_by_step_group_and_text(show, finished):
    page, rollouts = show(finished / "report.html"), read_jsonl(finished / "rollouts.jsonl")
    expect(page.locator(".group h3")).to_have_text(["Step 12, group 0", "Step 12, group 1"])
    page.select_option("#step", "3")
    page.select_option("#group", "1")
    ours = sorted((row["advantage"] for row in rollouts if (row["step"], row["group"]) == (3, 1)), reverse=True)
    assert [float(text) for text in page.locator(".advantage").all_inner_texts()] == pytest.approx(ours, abs=0.006)

    page.select_option("#group", "")
    page.fill("#search", wanted := rollouts[0]["prompt"].upper())
    matching = [row for row in rollouts if row["prompt"] == rollouts[0]["prompt"]]
    expect(page.locator(".rollout")).to_have_count(len(matching))
    assert page.locator("mark").first.inner_text().upper() == wanted
    page.fill("#search", "no such (text")
    expect(page.locator(".rollout")).to_have_count(0)


def test_markup_stays_text_and_tool_turns_stand_apart(show, run):
    rows = read_jsonl(run / "rollouts.jsonl")
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "add", "arguments": {}}}]}
    rows[-1]["messages"] = [call, {"role": "tool", "content": MARKUP}, {"role": "assistant", "content": "Done."}]
    rows[-2] |= {"completion": MARKUP, "extra": {MARKUP: MARKUP}}
    write_jsonl(run / "rollouts.jsonl", [row | {"prompt": [{"role": MARKUP, "content": MARKUP}]} for row in rows])
    page = show(write(run))
    expect(page.locator(".rollout .assistant pre").get_by_text(MARKUP, exact=True)).to_have_count(1)
    expect(page.locator(".turn.tool pre")).to_have_text(MARKUP)
    expect(page.locator(".turn.call pre")).to_contain_text('"name": "add"')
    assert curves(page, MARKUP)
    assert (page.locator("img, main script").count(), page.title()) == (0, "copy · rlcli")


def test_a_crashed_run_is_overlaid_on_a_finished_one_and_fits_a_phone(show, run, finished):
    for log, kept in (("metrics", 5), ("rollouts", 42)):
        lines = (run / f"{log}.jsonl").read_text().splitlines(keepends=True)
        (run / f"{log}.jsonl").write_text("".join(lines[:kept]) + lines[kept][:40])
    page = show(write(run, finished))
    assert [len(curve) for curve in curves(page, "Entropy")] == [5, 12]
    expect(page.locator("#runs")).to_contain_text("stopped, step 5 of 12")
    page.select_option("#run", label="out")
    expect(page.locator("#sampling")).to_have_text("This page holds all 96 logged completions.")
    page.set_viewport_size({"width": 360, "height": 700})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 360")


def test_a_large_run_is_sampled_in_whole_groups_and_the_page_says_how(show, run, monkeypatch):
    monkeypatch.setattr(report, "ROLLOUT_BYTES", 6000)
    monkeypatch.setattr(report, "MAX_POINTS", 4)
    page = show(write(run))
    groups = json.loads(page.locator("#data").text_content())[0]["rollouts"]["groups"]
    assert {1, 12} < {group["step"] for group in groups}
    assert {(group["group"], len(group["rollouts"])) for group in groups} == {(0, 4)}
    expect(page.locator("#sampling")).to_contain_text(f"holds {4 * len(groups)} of 96 completions: the first groups of")
    expect(page.locator("#curves-hint")).to_contain_text("A point is the mean of up to 3 steps")


def test_only_a_run_with_the_evidence_is_called_healthy(show, run):
    def learning(step):
        return {"step": step, "groups": 8, "reward": step / 30, "reward_sem": 0.01, "tricks/empty": 0}

    write_jsonl(run / "eval.jsonl", [learning(0), learning(30)])
    for steps, kind, text in ((30, "healthy", "No sign of trouble"), (6, "unsure", "too short to judge")):
        write_jsonl(run / "metrics.jsonl", map(learning, range(1, steps + 1)))
        card = show(write(run)).locator(".finding")
        expect(card).to_have_class(f"card finding {kind}")
        expect(card).to_contain_text(text)


def test_a_collapse_is_shown_with_its_command_and_a_value_between_gaps_is_drawn(show, run):
    rows = [{"step": step, "groups": 8, "reward": float(step < 15)} for step in range(1, 21)]
    write_jsonl(run / "metrics.jsonl", [row | {"entropy": 1 if row["step"] in (4, 9) else None} for row in rows])
    page = show(write(run))
    expect(page.locator("#diagnosis")).to_contain_text("beginning at step 15")
    expect(page.locator(".command").first).to_contain_text(f"--resume-from-checkpoint {run}/checkpoint-12")
    dots = page.locator(".chart", has=page.get_by_role("heading", name="Entropy")).locator("path.point")
    assert [dot.bounding_box()["width"] > 4 for dot in dots.all()] == [True, True]


def test_a_run_that_has_just_started_has_a_page_too(show, project):
    with open_trainer(project.config()):
        page = show(write(project.output))
    expect(page.locator("#runs")).to_contain_text("running, step 0 of 2")


def test_a_folder_without_a_run_or_an_output_that_is_no_page_is_refused(run, tmp_path):
    for arguments, message in (([tmp_path], "holds no run"), ([run, "--output", run / "eval.jsonl"], "is no HTML")):
        result = CliRunner().invoke(app, ["report", *map(str, arguments)])
        assert (result.exit_code, message in result.stderr) == (2, True)


def test_the_warm_start_the_teacher_the_datasets_and_the_kept_step_are_shown(show, project, tiny_model):
    write_rows(project)
    write_jsonl(project.folder / "more.jsonl", [{"prompt": f"More {n}", "answer": "x"} for n in range(4)])
    sources = [{"path": "data.jsonl", "share": 1}, {"path": "more.jsonl", "share": 1, "label": "<b>more"}]
    keys = {"warm_start": {"response_field": "answer", "max_steps": 3}, "teacher": {"model": tiny_model("qwen3")}}
    keys |= {"datasets": sources, "val_set_size": 2, "load_best_model_at_end": True, "rewards.workers": 0}
    page = show(project.train(keys) / "report.html")
    for title, log, key in (
        ("Loss", "warm-start/", "loss"),
        ("KL from the teacher", "", "teacher/kl"),
        ("<b>more: letters", "", "datasets/<b>more/rewards/letters/mean"),
    ):
        logged = ([row[key] for row in project.read(log + name)] for name in ("metrics", "eval"))
        assert curves(page, title) == [pytest.approx(values, rel=1e-5) for values in logged]
    expect(page.locator("#diagnosis")).to_contain_text("Kept the model of step")

    page = show(project.output / "warm-start/report.html")
    expect(page.locator("#runs")).to_contain_text("finished, step 3 of 3")
    expect(page.locator("#groups")).to_contain_text("it is")


def test_a_group_that_only_the_teacher_teaches_is_not_said_to_have_no_signal(show, project, tiny_model):
    keys = {"teacher": {"model": tiny_model("qwen3")}, "rl": None, "trl.reward_funcs": [], "max_steps": 1}
    groups = show(project.train(keys) / "report.html").locator("#groups")
    expect(groups).to_contain_text("Only the teacher gives a signal")
    expect(groups).not_to_contain_text("No signal")


def test_a_transcript_shows_each_turn_with_its_rewards_its_ending_and_what_was_trained(show, project):
    (folder := project.folder / "episodes").mkdir()
    keys = environment_and_agent() | {"prompts_per_step": 2, "rollout.max_concurrent_episodes": 3}
    keys["datasets"][0]["environment"] = player("Obedient", folder=str(folder))
    play(
        project,
        keys | {"rollout.max_turn_length": None},
        [[MARKUP, "end", "c", "d"], ["raise", "b", "c", "d"], ["end"] * 4],
    )
    page = show(project.output / "report.html")

    game = page.locator(".group", has_text="Go.")
    best = game.locator(".rollout").first
    assert best.locator("pre").all_text_contents() == [MARKUP, "On.", "end", "On."]
    notes = [f"{len(text) + 1} tokens · environment {len(text)}" for text in (MARKUP, "end")]
    assert best.locator(".note").all_text_contents() == notes
    expect(best.locator(".chips")).to_contain_text(f"{len(MARKUP) + 5} trainedended: done")
    failed = game.locator(".rollout", has_text="ended: error")
    expect(failed.locator(".turn.error")).to_contain_text("ValueError: no such move")
    expect(failed.locator(".note")).to_have_text("6 tokens, not trained")
    expect(page.locator(".turn.rewrite")).to_have_count(3)
    assert page.title().endswith("rlcli") and page.locator("#groups img").count() == 0
