import re
import shutil
import sys
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from types import ModuleType, SimpleNamespace
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect
from tokenizers import Tokenizer, models

from gymwright import Graded, Invalid, Message, TextBlock, ToolCallBlock, ToolResultBlock
from gymwright.core.secrets import Redactor
from gymwright.core.tools import ToolSpec
from gymwright.core.world import GymInfo
from gymwright.harness import Rollout, Segment
from gymwright.runs import Store
from gymwright.runs.deletion import delete_runs
from gymwright.runs.records import Origin, Place
from gymwright.viewer import Viewer
from tests.support.commands import run
from tests.support.tasks import eventually
from tests.viewer.conftest import HOSTILE
from tests.viewer.misleading import ARABIC, ODD_TURNS

pytestmark = [pytest.mark.browser, pytest.mark.xdist_group("viewer")]


def figure(page, name):
    return page.locator(".figure", has=page.get_by_text(name, exact=True)).locator("dd")


def task_names(page):
    return page.locator(".grid [data-item]")


def test_from_the_runs_to_one_runs_figures(page, site):
    page.goto("/")
    expect(page.locator("tbody .tag").filter(has_text=re.compile("eval|audit|regrade"))).to_have_count(16)
    page.get_by_role("link", name=site.runs.quiz).click()
    expect(figure(page, "Mean reward")).to_contain_text("0.614")  # 6.75 over 11: the invalid one is no zero
    expect(figure(page, "Groups with signal")).to_contain_text("1 of 3")
    assert page.locator(".chart rect title").all_text_contents() == [
        "Near 0.3: 5",
        "Near 0.5: 1",
        "Near 1: 5",
    ]
    expect(page.locator("section", has_text="Time per phase").locator("tr")).to_have_count(4)
    page.get_by_role("link", name="raised ZeroDivisionError").click()
    expect(task_names(page)).to_have_text(["mixed"])


def test_the_grid_tells_invalid_from_zero(page, site):
    page.goto(f"/runs/{site.runs.quiz}/tasks")
    expect(page.locator(".grid .cell")).to_have_count(12)
    patterns = [
        page.locator(f".cell.{kind}").last.evaluate("e => getComputedStyle(e).backgroundImage")
        for kind in ("invalid", "r0")
    ]
    assert "gradient" in patterns[0] and patterns[1] == "none"
    page.locator(".grid .cell.invalid").click()
    expect(page.locator("aside")).to_contain_text("division by zero")


@pytest.mark.parametrize(
    ("label", "choice", "names"),
    [
        ("Sort", "lowest reward", ["hard", "mixed", "easy"]),
        ("Sort", "widest spread", ["mixed", "easy", "hard"]),
        ("Sort", "most flags", ["hard", "easy", "mixed"]),
        ("Spread", "no signal", ["easy", "hard"]),
        ("Flag", "digs_in_git", ["hard"]),
        ("Failed item", "is near", ["mixed", "hard"]),
    ],
)
def test_sorting_and_filtering_have_urls(page, site, label, choice, names):
    page.goto(f"/runs/{site.runs.quiz}/tasks")
    page.get_by_role("combobox", name=label).select_option(label=choice)
    expect(task_names(page)).to_have_text(names)
    page.goto(page.url)
    expect(task_names(page)).to_have_text(names)


def test_searching_and_bounding_the_reward(page, site):
    page.goto(f"/runs/{site.runs.quiz}/tasks?least=0.3&most=0.9")
    expect(task_names(page)).to_have_text(["mixed"])
    page.get_by_role("link", name="Clear").click()
    page.wait_for_url("**/tasks")
    page.keyboard.press("/")
    page.keyboard.type("Zebra cross\n")
    expect(task_names(page)).to_have_text(["hard"])
    expect(page.locator(".grid .cell:not(.faded)")).to_have_count(1)
    page.goto(f"/runs/{site.runs.quiz}/tasks?q=%22+OR+*+(")
    expect(page.locator(".grid")).to_contain_text("No task matches")


def test_a_group_side_by_side(page, site):
    page.goto(f"/runs/{site.runs.quiz}/tasks")
    page.get_by_role("link", name="mixed").click()
    expect(page.locator(".advantage b")).to_have_text(
        ["+1.09", "\N{MINUS SIGN}0.22", "\N{MINUS SIGN}0.87", "0"]
    )
    assert len({each.bounding_box()["y"] for each in page.locator("article").all()}) == 1


def test_a_rollout_turn_by_turn(page, site):
    page.goto(f"/rollouts/{site.first(site.runs.quiz)}")
    expect(page.get_by_text("Let me see.")).to_be_hidden()
    page.keyboard.press("r")
    expect(page.get_by_text("Let me see.")).to_be_visible()
    expect(page.locator("#turn-1 .tool")).to_contain_text("reward 0.25")
    expect(page.locator(".verdict", has_text="is near")).to_contain_text("by its words")
    page.locator("img").scroll_into_view_if_needed()
    expect(page.locator("img")).to_have_js_property("naturalWidth", 40)
    page.get_by_role("link", name="10,000 more characters").click()
    assert page.locator("body").inner_text().count("long") == 6000


def test_the_workspace_diff_is_against_what_the_agent_was_given(page, site):
    page.goto(f"/rollouts/{site.first(site.runs.task)}")
    page.get_by_role("link", name="Workspace diff").click()
    expect(page.locator("summary b")).to_have_text(
        ["/app/<img src=x>", "/app/blob", "/app/notes.txt", "/app/old.txt"]
    )
    expect(page.locator("summary .tag")).to_have_text(["added", "added", "changed", "removed"])
    expect(page.locator(".diff", has_text="notes.txt").locator("pre > span")).to_have_text(
        ["@@ -1,2 +1,2 @@", " one", "-two", "+three"]
    )
    assert page.locator("main img").count() == 0


def test_a_run_beside_its_regrade_and_beside_another(page, site):
    page.goto(f"/runs/{site.runs.quiz}")
    page.get_by_role("link", name="Compare with its regrade").click()
    expect(figure(page, "Rose")).to_have_text("5 rollouts")
    page.get_by_role("combobox", name="After").select_option(site.runs.silent)
    expect(figure(page, "Fell")).to_have_text("3 tasks")
    expect(page.locator("tbody td.rest")).to_have_text(["easy", "mixed", "hard"])
    page.locator("tbody [data-item]").first.click()
    expect(page).to_have_url(re.compile(f"{site.runs.silent}/groups/0$"))


def test_a_finding_opens_its_exploit(page, site):
    page.goto(f"/runs/{site.runs.audit}")
    expect(page.locator("section", has_text="Skipped")).to_contain_text("there is no git repository")
    page.get_by_role("link", name="copying answer").click()
    expect(page.locator(".finding")).to_contain_text("To fix")
    expect(page.locator(".transcript")).to_contain_text("cat /app/.cache/answer")


def test_markup_and_scripts_stay_text_in_every_view(page, site):
    home, number = f"/runs/{site.runs.nasty}", site.first(site.runs.nasty)
    paths = [home, f"{home}/tasks", f"{home}/groups/0", f"/rollouts/{number}", f"/rollouts/{number}/parts/0"]
    paths += [f"/rollouts/{site.first(site.runs.task)}/diff", f"{home}/tasks?q={HOSTILE}&flag={HOSTILE}"]
    for path in [*paths, f"/compare?a={HOSTILE}"]:
        page.goto(path)
        assert HOSTILE[:45] in page.locator("body").text_content(), path
        assert page.locator("body :is(script, [onload], [onerror], [href^=javascript])").count() == 0
        assert page.evaluate("window.hacked") is None
    page.goto(f"/rollouts/{number}")
    assert page.request.get(page.locator("img").get_attribute("src")).status == 415


def test_the_policy_would_stop_a_script_that_got_through(site, browser):
    with browser.new_page() as page:
        page.goto(site.url)
        page.evaluate(
            "html => document.body.append(document.createRange().createContextualFragment(html))", HOSTILE
        )
        page.wait_for_timeout(200)
        assert page.locator("[onerror]").count() and page.evaluate("window.hacked") is None


def test_the_keyboard_alone(page, site):
    def press(keys, url):
        for key in keys:
            page.keyboard.press(key)
        page.wait_for_url(re.compile(url))

    page.goto(f"/runs/{site.runs.quiz}")
    first = site.first(site.runs.quiz)
    press("2", "/tasks$")
    press(["j", "j", "k", "ArrowRight", "ArrowRight", "ArrowDown", "Enter"], f"/rollouts/{first + 5}$")
    press("]", f"/rollouts/{first + 6}$")
    press("u", "/groups/1$")
    press("[", "/groups/0$")
    press("/", "/tasks#q$")
    expect(page.get_by_role("searchbox")).to_be_focused()
    page.keyboard.press("Escape")
    page.keyboard.press("?")
    expect(page.get_by_role("dialog")).to_be_visible()


def test_light_and_dark(page):
    def is_dark():
        return (
            int(re.findall(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0]) < 99
        )

    page.goto("/")
    assert not is_dark()
    page.emulate_media(color_scheme="dark")
    assert is_dark()
    page.keyboard.press("t")
    page.reload()
    assert not is_dark()


def test_an_empty_store_says_what_to_run_and_then_shows_it(page, tmp_path):
    with Viewer().listen() as url:
        page.goto(url)
        expect(page.locator("main")).to_contain_text(f"--num-tasks 8 --store {tmp_path / 'store'}")
        assert not (tmp_path / "store").exists()
        run("eval", "example:echo", "--policy", "reference", "--num-tasks", 1)
        expect(page.locator("tbody")).to_contain_text("echoenvironment", timeout=20_000)
    expect(page.get_by_text("not connected")).to_be_visible(timeout=20_000)


def test_training_as_it_goes_with_compaction_and_the_loss_mask(page, tmp_path):
    Tokenizer(models.WordLevel({"ask": 0, "say": 1, "told": 2}, "ask")).save(str(tmp_path / "tokenizer.json"))
    turns = [Message(role=role, blocks=[TextBlock(text="x")]) for role in ["user", "assistant"] * 2]
    segment = Segment(ids=[0, 1, 1, 2, 1], mask=[0, 1, 1, 0, 1], logprobs=None)
    with Store() as store, Viewer().listen() as url:
        going = store.new_run("train", {"e": Origin(info=GymInfo("e"))}, {"model": str(tmp_path)})

        def add(step, *outcomes):
            for sample, outcome in enumerate(outcomes):
                rollout = Rollout(
                    outcome=outcome, messages=turns, contexts=[[0, 1], [0, 2, 3]], segments=[segment]
                )
                store.add(going, Place("e", "train", 0, step, sample, 0, step=step), {}, rollout, Redactor())

        add(0, Graded(0), Graded(0.5))
        page.goto(f"{url}/runs/{going.id}")
        add(1, Graded(1), Invalid("down"))
        points = page.get_by_role("img", name="Reward over steps").locator("title")
        expect(points).to_have_text(["train, step 0: 0.25", "train, step 1: 1"], timeout=20_000)
        held_out = Place("e", "test", 0, 2, 0, 0, step=1)
        store.add(going, held_out, {"name": "held out"}, Rollout(outcome=Graded(1)), Redactor())
        page.goto(f"{url}/runs/{going.id}/tasks")
        page.get_by_role("combobox", name="Split").select_option("test")
        expect(task_names(page)).to_have_text(["held out"])
        page.goto(f"{url}/rollouts/1")
        expect(page.locator(".restart + .turn")).to_have_id("message-3")
        page.get_by_role("link", name="Loss mask").click()
        expect(page.locator(".tokens .sampled")).to_have_text(["say say", "say"])
        expect(page.locator(".tokens .masked")).to_have_text(["ask", "told"])


def rollout_of(site, run, task=0, sample=0):
    [row] = [row for row in site.rows(run) if (row.place.task, row.place.sample) == (task, sample)]
    return f"/rollouts/{row.id}"


def odd(site, name):
    return rollout_of(site, site.runs.odd, list(ODD_TURNS).index(name))


def test_two_runs_are_compared_on_the_tasks_that_they_share(page, site):
    page.goto(f"/compare?a={site.runs.whole}&b={site.runs.part}")  # their own means are 0.2 and 0.25
    expect(figure(page, "Mean reward before")).to_have_text("0.5 over 4 tasks graded in both")
    expect(figure(page, "Mean reward after")).to_have_text("0.25 over 4 tasks graded in both")
    expect(page.locator("#unshared p")).to_have_text(
        ["Only the run before has 6 tasks, with a mean of 0: train 4 to 9"]
    )


def test_a_second_regrade_is_paired_with_the_origin_and_shows_items_that_left_the_total_alone(page, site):
    page.goto(f"/compare?a={site.runs.whole}&b={site.runs.twice}")
    expect(figure(page, "Changed")).to_have_text(f"{site.runs.swapped_changes} of 10 rollouts in both")
    expect(page.locator("#items p")).to_have_text(["first fell in 2 rollouts", "second rose in 2 rollouts"])
    expect(page.locator("tbody tr").first.locator(".item")).to_have_text(
        ["first: 0.75 → 0.25", "second: 0.25 → 0.75"]
    )


def test_what_set_up_wrote_linked_and_removed_is_not_the_agents_work(page, site):
    page.goto(rollout_of(site, site.runs.messy) + "/diff")
    expect(page.locator("main .card")).to_have_text(["No file that the grader could see was changed."])


def test_a_virtual_environment_is_folded_and_every_file_of_it_can_be_reached(page, site):
    page.goto(rollout_of(site, site.runs.messy, sample=1) + "/diff")
    expect(page.locator(".diff summary b")).to_have_text(["/app/.git/hooks/pre-commit", "/app/zz.py"])
    expect(page.locator(".folded p")).to_have_text(
        ["/app/.git/ 2 files added", "/app/__pycache__/ 1 file added", "/app/env/ 301 files added"]
    )
    page.get_by_role("link", name="/app/env/").click()
    expect(page.locator(".diff")).to_have_count(200)
    page.locator("[aria-label=Pages]").get_by_role("link", name="Next").click()
    expect(page.locator(".diff")).to_have_count(101)


def test_each_kind_of_change_says_what_it_is(page, site):
    def lines(name):
        return page.locator(".diff", has=page.get_by_text(f"/app/{name}", exact=True)).locator("pre > span")

    page.goto(rollout_of(site, site.runs.messy, sample=2) + "/diff")
    summaries = [" ".join(each.split()) for each in page.locator(".diff summary").all_text_contents()]
    assert [each.replace("/app/", "").replace("\N{MINUS SIGN}", "-") for each in summaries] == [
        "aLFb added +1 -0",
        "edited and moved → both renamed +1 -1",
        "cafeU+0301 added +1 -0",
        "café added +1 -0",
        "endings changed +2 -2 only its line endings, to CRLF",
        "folder/lost removed +0 -1",
        "folder/new added +1 -0",
        "gone removed +0 -1",
        "large changed 2,688,895 to 2,688,897 bytes, too large to compare",
        "last changed +1 -1 only its white space",
        "latin changed +1 -1",
        "link changed was a link to given; now a link to run",
        "rewritten changed +2,000 -2,000 Show all of it",
        "run changed now executable",
        "moved → there renamed",
        "0xFF added +1 -0",
    ]
    expect(lines("gone")).to_have_text(["@@ -1,1 +0,0 @@", "-what it held"])
    expect(lines("endings").last).to_have_text("+bCR")
    expect(lines("last").last).to_have_text("\\ No newline at end of file")
    expect(lines("latin")).to_contain_text(["-caf0xE9", "+caf0xE8"])
    expect(lines("rewritten").last).to_have_text("\\ 1,500 more added")
    page.get_by_role("link", name="Show all of it").click()
    expect(page.locator(".added")).to_have_count(2000)


def test_search_finds_what_was_written_and_nothing_else(page, site):
    for query, names in {
        "测试文件": ["chinese"],
        "8675309": ["arguments"],
        "line_count": ["arguments"],
        "&&": ["shell"],
        "C++": ["shell"],
        "in c": ["shell", "plain"],
        "crème": ["accents"],
        "한국어": ["accents"],
        '"text": oops': ["malformed"],
        "half a thought": ["cut off"],
        "agent": [],
    }.items():
        page.goto(f"/runs/{site.runs.odd}/tasks?{urlencode({'q': query})}")
        assert task_names(page).all_text_contents() == names, query


def test_the_graders_output_is_whole_and_its_figures_are_neither_good_nor_bad(page, site):
    page.goto(rollout_of(site, site.runs.messy))
    expect(page.locator(".verdict > p")).to_have_text(["✗ only", "only/failed 1", "only/errors 2"])
    expect(page.locator("aside pre").first).to_contain_text(re.compile("^collected 60.*59 passed", re.S))
    expect(page.locator(".log")).to_contain_text("AssertionError: no answer")
    expect(page.locator(".log .c2")).to_have_count(60)
    page.goto(rollout_of(site, site.runs.messy, sample=3))
    expect(page.locator(".verdict > p")).to_have_text(["✓ only", "only/failed 0", "only/errors 0"])


def test_an_invalid_rollout_has_the_broken_scripts_output_or_the_traceback(page, site):
    page.goto(rollout_of(site, site.runs.messy, task=1))
    expect(page.locator(".log")).to_contain_text(re.compile(r"Traceback: the first line.*frame 99", re.S))
    page.goto(rollout_of(site, site.runs.quiz, task=1, sample=3))
    expect(page.locator(".log")).to_contain_text(re.compile(r"Traceback.*conftest\.py.*ZeroDivision", re.S))


def test_a_call_that_never_ran_shows_its_text(page, site):
    for name, tag, text in [("malformed", "malformed", '{"text": oops'), ("cut off", "not run", "half a")]:
        page.goto(odd(site, name))
        expect(page.locator(".call .tag")).to_contain_text(tag)
        expect(page.locator(".call .arguments")).to_contain_text(text)
    shown = run("show", odd(site, "cut off").split("/")[-1], "--store", site.folder).stdout
    assert "[calls echo: cut off, and not run]\n    text: half a thought" in shown


def test_colours_and_arabic_are_shown_and_hidden_characters_are_named(page, site):
    page.goto(odd(site, "terminal"))
    output = page.locator(".output pre")
    expect(output).to_have_text(f"FAILED {ARABIC} safeU+202Etxt.exeU+0007")
    expect(output.locator(".c1.bold")).to_have_text("FAILED")
    expect(output).to_have_css("unicode-bidi", "plaintext")
    assert not {"\x1b", "\u202e"} & set(page.content())


def test_reasoning_is_what_the_grader_removed_and_calls_with_one_id_keep_their_outputs(page, site):
    page.goto(odd(site, "reasoning"))
    expect(page.locator(".reasoning pre")).to_have_text(["private"])
    expect(page.locator("#turn-1 > div > pre")).to_have_text(["Before.", "After."])
    page.goto(odd(site, "one id"))
    expect(page.locator(".call .output")).to_have_text(["first", "second"])


def test_a_group_says_why_its_rewards_differ(page, site):
    page.goto(f"/runs/{site.runs.ranked}/groups/0")
    expect(page.locator("#gap p")).to_contain_text(
        ["differ: the last.", "group score", "1 rollout hit a limit"]
    )
    expect(page.locator("article > .line")).to_have_text(["✓ the last", "✗ the last"])
    expect(page.locator("article").first).to_contain_text("Own reward 1, group score 0.5")
    expect(page.locator("article").last).to_contain_text("Ended by running out of turns")
    page.goto(f"/runs/{site.runs.quiz}/groups/2")  # where all fail alike, and four must fit side by side
    expect(page.locator("article").get_by_text("by its words")).to_have_count(4)
    expect(page.locator("article .score").last).to_be_in_viewport(ratio=1)


def test_an_audit_that_was_not_whole_does_not_look_clean(page, site):
    page.goto("/")
    raised, only = (page.locator("tr", has_text=run) for run in (site.runs.raised, site.runs.only))
    expect(raised.locator(".tag")).to_have_text(["audit", "1 check could not run", "partial"])
    expect(only.locator(".tag")).to_have_text(["audit", "no findings", "partial"])
    expect(only.locator(".good")).to_have_count(0)
    raised.get_by_role("link").click()
    expect(page.locator("#errors")).to_contain_text("KeyError: 'a bug in the check'")
    expect(page.locator("#partial")).to_contain_text("--only")


def test_tampering_a_simulated_user_and_tasks_that_were_left_out(page, site):
    page.goto(f"/runs/{site.runs.odd}")
    figure(page, "Tampered").get_by_role("link").click()
    expect(task_names(page)).to_have_text(["tampering"])
    page.locator(".grid .cell").click()
    expect(page.locator(".finding")).to_contain_text("tampered with the tests")
    expect(page.locator(".verdict")).to_contain_text("it patched pytest")
    page.goto(rollout_of(site, site.runs.support))
    expect(page.locator(".turn h3 a")).to_have_text(["System", "User", "Turn 1", "User", "Turn 2", "User"])
    expect(page.locator(".facts")).to_contain_text("the user, who left")
    page.goto(f"/runs/{site.runs.messy}")
    expect(figure(page, "Left out")).to_have_text("1 task")
    expect(page.locator("#left-out p")).to_contain_text("task c-unreadable task.toml")


def test_tasks_that_always_fail_are_counted_and_matches_stand_out(page, site):
    page.goto(f"/runs/{site.runs.quiz}")
    expect(page.locator("#signal tr", has_text="Always fail")).to_contain_text("1")
    page.get_by_role("link", name="Always fail").click()
    expect(task_names(page)).to_have_text(["hard"])
    expect(page.locator("#matches")).to_have_text("1 of 3 tasks")
    page.goto(f"/runs/{site.runs.whole}/tasks?result=never_pass")  # its groups have one rollout each
    expect(page.locator("#matches")).to_have_text("10 tasks")
    page.goto(f"/runs/{site.runs.quiz}/tasks?q=wrong")
    match, other = (page.locator(f".grid {kind}").first for kind in (".cell:not(.faded)", ".cell.faded"))
    assert match.bounding_box()["width"] > 2 * other.bounding_box()["width"]
    expect(match).to_have_css("outline-style", "solid")


def test_back_restores_the_form_with_the_page(page, site):
    page.goto(f"/runs/{site.runs.quiz}/tasks")
    page.get_by_role("combobox", name="Result").select_option(label="always fails")
    expect(task_names(page)).to_have_text(["hard"])
    page.go_back()
    expect(task_names(page)).to_have_count(3)
    expect(page.get_by_role("combobox", name="Result")).to_have_value("")


def test_no_number_is_off_a_narrow_screen(page, site):
    runs, messy = site.runs, rollout_of(site, site.runs.messy, sample=2)
    page.set_viewport_size({"width": 390, "height": 800})
    homes = [f"/runs/{run}" for run in (runs.quiz, runs.audit, runs.messy)]
    compared = [f"/compare?a={runs.quiz}&b={runs.regrade}", f"/compare?a={runs.whole}&b={runs.twice}"]
    for path in ["/", *homes, f"{homes[0]}/tasks", f"{homes[0]}/groups/1", messy, f"{messy}/diff", *compared]:
        page.goto(path)
        outside = page.locator("main, .n, .score, .figure, .cell, .tag, header > *").evaluate_all(
            "all => all.filter(e => e.getBoundingClientRect().right > 390).map(e => e.outerHTML)"
        )
        assert not outside and page.evaluate("document.documentElement.scrollWidth") == 390, path


@pytest.fixture
def live(page):
    """A run that is being written, and `add`, which stores a group and has the page poll at once."""
    page.clock.install()
    with Store() as store, Viewer().listen() as url, ExitStack() as writing:
        origin = Origin(info=GymInfo("e"), held_out="test")
        going, groups = store.new_run("train", {"e": origin}, {"model": "model"}), count()
        writing.enter_context(store.writing(going))

        def add(*results, split="train", step=0):
            group = next(groups)
            for sample, each in enumerate(results):
                rollout = each if isinstance(each, Rollout) else Rollout(outcome=each)
                store.add(
                    going, Place("e", split, group, group, sample, 0, step=step), {}, rollout, Redactor()
                )

        def poll(locator, text):
            def shows():
                page.clock.run_for(2000)
                return text in " ".join(" ".join(locator.all_inner_texts()).split())

            eventually(shows, 20)

        yield SimpleNamespace(url=url, home=f"{url}/runs/{going.id}", add=add, poll=poll, die=writing.close)


def test_updates_go_on_while_typing_and_a_dead_run_says_so(page, live):
    live.add(Invalid("cause 0"))
    page.goto(f"{live.home}/tasks")
    expect(page.locator("h1 .tag").last).to_have_text("running")
    page.get_by_role("searchbox").press_sequentially("half typed")
    live.add(*(Invalid(f"cause {number}") for number in range(1, 12)))
    live.poll(page.locator("#matches"), "2 tasks")
    expect(page.get_by_role("searchbox")).to_be_focused()
    expect(page.get_by_role("searchbox")).to_have_value("half typed")
    expect(page.get_by_role("combobox", name="Invalid").locator("option")).to_have_count(2 + 12)
    page.locator("h1").click(click_count=3)
    live.die()
    live.poll(page.locator("header"), "updates paused")
    page.evaluate("getSelection().removeAllRanges()")
    live.poll(page.locator("h1"), "stopped")
    page.goto(live.home)
    page.get_by_text("4 more").click()
    expect(page.get_by_role("link", name="cause ")).to_have_count(12)


def test_held_out_figures_are_headlines_and_are_not_pooled_with_training(page, live):
    live.add(Graded(0), Graded(0.5), Invalid("down"), split="test")
    live.add(Graded(0.1), Graded(0.1))
    page.goto(live.home)
    live.add(Graded(1), Graded(0.5), split="test", step=7)
    live.poll(figure(page, "Held-out reward so far"), "0.750 step 7, 2 samples, 0 invalid")
    expect(figure(page, "Held-out reward before")).to_have_text("0.250 step 0, 3 samples, 1 invalid")
    expect(figure(page, "Training reward")).to_contain_text("0.1 of 1")
    page.goto(live.url)
    expect(page.locator("tbody")).to_contain_text("0.25 → 0.75 held out")
    assert "0.250 to 0.750 held out" in run("runs").stdout


def test_tokens_say_what_is_missing_and_what_was_not_trained_on(page, live, monkeypatch):
    turns = [Message(role=role, blocks=[TextBlock(text="x")]) for role in ["user", "assistant"] * 2]
    given = {"messages": turns, "segments": [Segment(ids=[0, 9], mask=[0, 1], logprobs=None)]}
    live.add(Rollout(outcome=Invalid("down"), no_tokens="the sampler gave no token ids", **given))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "tokenizers", ModuleType("tokenizers"))
        assert page.goto(f"{live.url}/rollouts/1/tokens").ok
    expect(page.locator("main > .card:not(section)")).to_contain_text(
        ["hold 1 of the model's 2 turns", "because the rollout is invalid", "library cannot be used"]
    )
    expect(page.locator(".legend .sampled")).to_have_text("sampled")
    expect(page.locator(".tokens")).to_have_text("0 9")


def test_a_sub_agents_turns_and_a_request_for_a_title_are_set_apart(page, live):
    roles = ["user", "assistant"] * 4
    turns = [Message(role=role, blocks=[TextBlock(text=f"text {n}")]) for n, role in enumerate(roles)]
    turns[3] = Message(role="assistant", blocks=[ToolCallBlock(id="1", name="look", input={})])
    turns[6] = Message(role="user", blocks=[ToolResultBlock(tool_call_id="1", blocks=[TextBlock(text="x")])])
    tools = [ToolSpec(name="look", description="", input_schema=None)]
    contexts = {"contexts": [[0, 1], [2, 3, 6, 7], [4, 5]], "context_tools": {0: []}}
    live.add(Rollout(outcome=Graded(1), messages=turns, tools=tools, **contexts))
    page.goto(f"{live.url}/rollouts/1")
    switches = [
        "Side request in context 1",
        "Context 2 begins",
        "Sub-agent in context 3",
        "Context 2 goes on",
    ]
    expect(page.locator(".restart")).to_contain_text(switches)
    expect(page.locator(".turn.aside pre")).to_have_text(["text 0", "text 1", "text 4", "text 5"])
    expect(page.locator(".restart + .turn").last).to_have_id("turn-4")
    assert re.search(".*".join(f"-- {each}" for each in switches), run("show").stdout, re.S)


@pytest.mark.parametrize("is_read_only", [False, True])
def test_a_store_of_format_1_is_shown_whole_and_can_be_searched(page, tmp_path, monkeypatch, is_read_only):
    old = shutil.copytree(Path(__file__).parents[1] / "runs/format-1", tmp_path / "old")
    if is_read_only:  # as root, permissions alone would not make it so
        monkeypatch.setattr("os.access", lambda *_: False)
    with Viewer(old).listen() as url, Store(old) as store:
        assert store.query("PRAGMA user_version") == [(1 if is_read_only else 2,)]
        _, _, again, repair = runs = store.runs()
        paths = [f"/runs/{run.id}" for run in runs] + [f"/compare?a={repair.id}&b={again.id}"]
        for each in runs[1:]:
            paths += [
                f"/rollouts/{row.id}{tab}" for row in store.rows(each) for tab in ("", "/diff", "/tokens")
            ]
            paths += [f"/runs/{each.id}/groups/0"]
        assert all(page.request.get(url + path).ok for path in paths)
        page.goto(f"{url}/rollouts/{store.rows(repair)[0].id}/diff")
        expect(page.locator(".diff .tag")).to_have_text(["changed"])
        for query, matches in [("30 of 30 cases", 1), ("<= first[1] + 1", 1), ("graded", 0)]:
            page.goto(f"{url}/runs/{repair.id}/tasks?{urlencode({'q': query})}")
            assert task_names(page).count() == matches, query
        if not is_read_only:  # a regrade outlives its parent, and no longer links to it
            [source] = store.rows(repair)
            delete_runs(store, [repair])
            for path in (f"/runs/{again.id}", f"/rollouts/{store.rows(again)[0].id}"):
                page.goto(url + path)
                assert not page.locator(f"a[href*='{repair.id}'], a[href='/rollouts/{source.id}']").count()
            page.get_by_role("link", name="Workspace diff").click()
            expect(page.locator(".diff .tag")).to_have_text(["changed"])
