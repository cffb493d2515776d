"""Each page's route, and what its template is given."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gymwright.audit.report import LEFT_OUT, Report
from gymwright.core.errors import EnvironmentFailure
from gymwright.harness import Rollout
from gymwright.rollouts import advantages
from gymwright.runs.flags import flags_of
from gymwright.runs.groups import groups_of
from gymwright.runs.records import Row, StoredRun
from gymwright.runs.store import NotStored, Store
from gymwright.runs.verdicts import TAMPERED
from gymwright.viewer.comparison import compare
from gymwright.viewer.diff import diff_of
from gymwright.viewer.grading import ending_of, excerpt, gap_of, has_tampered, is_out_of_budget, judged
from gymwright.viewer.overview import (
    failures_of,
    held_out_of,
    held_out_splits,
    histogram_of,
    progress_of,
    scale_of,
    totals_of,
)
from gymwright.viewer.rendering import TEMPLATES, Chart, bar_chart, line_chart
from gymwright.viewer.tasks import PAGE, Filter, Page, label_of, rows_of_task, splits_of, tasks_of
from gymwright.viewer.tokens import NoTokenizer, token_spans, tokenizer_for
from gymwright.viewer.transcript import Transcript

MAX_COLUMNS = 32
MAX_TABS = 40

Context = dict[str, Any]

TEMPLATES.globals |= {
    "LEFT_OUT": LEFT_OUT,
    "TAMPERED": TAMPERED,
    "ending_of": ending_of,
    "excerpt": excerpt,
    "has_tampered": has_tampered,
    "is_out_of_budget": is_out_of_budget,
    "judged": judged,
    "scale_of": scale_of,
}


@dataclass(frozen=True)
class PageRequest:
    """What a page is given: the open store, and the parameters of the URL."""

    store: Store
    path: Mapping[str, Any]
    query: Mapping[str, str]
    """The query, without the fields that a form left empty."""
    tokenizer: str | None

    @cached_property
    def run(self) -> StoredRun:
        """The run that the path names. Raises `NotStored` if there is none."""
        return self.store.run(self.path["run"])


def runs(request: PageRequest) -> Context:
    """Return the context of the list of runs."""
    store, page = request.store, Page.model_validate(request.query).page
    every = store.runs()
    shown = [
        (run, store.state_of(run), totals_of(store, run), held_out_of(store, run))
        for run in every[(page - 1) * PAGE : page * PAGE]
    ]
    return {"runs": shown, "page": page, "has_more": bool(every[page * PAGE :])}


def run(request: PageRequest) -> Context:
    """Return the context of a run's overview, or of an audit's report."""
    store, run = request.store, request.run
    if run.kind == "audit":
        return _of_run(request) | {
            "template": "audit",
            "report": run.report and Report.model_validate(run.report),
        }
    progress, results, scale = progress_of(store, run), failures_of(store, run), scale_of(run)

    def over_steps(field: str, low: float, high: float) -> Chart:
        series = {
            name: [(p.step, getattr(p, field)) for p in points] for name, points in progress.series.items()
        }
        return line_chart(series, low, high)

    return _of_run(request) | {
        "totals": totals_of(store, run),
        "progress": progress,
        "held_out": held_out_of(store, run),
        "left_out": [(name, each) for name, origin in run.environments.items() for each in origin.left_out],
        "results": results,
        "histogram": bar_chart(histogram_of(store, run)),
        "rewards": over_steps("reward", *scale),
        "signal": over_steps("signal_share", 0, 1),
        "invalid": over_steps("invalid_share", 0, 0.1),
    }


def tasks(request: PageRequest) -> Context:
    """Return the context of a run's list of tasks."""
    asked = Filter.model_validate(request.query)
    rows, matches = tasks_of(request.store, request.run, asked)
    results = failures_of(request.store, request.run)
    return _of_run(request) | {
        "asked": asked,
        "page": asked.page,
        "tasks": rows,
        "splits": splits_of(request.store, request.run),
        "matches": matches,
        "has_more": matches > asked.page * PAGE,
        "results": results,
    }


def group(request: PageRequest) -> Context:
    """Return the context of a group's rollouts side by side, or raise `NotStored`."""
    store, run, number = request.store, request.run, request.path["group"]
    if not (rows := _group(store, run, number)):
        raise NotStored(f"run {run.id} has no group {number}")
    place, shown = rows[0].place, rows[:MAX_COLUMNS]
    rollouts = [store.read(row.id)[1] for row in shown]
    transcripts = [_transcript(run, rows[0], rollout) for rollout in rollouts]
    prompts = [[part.text for turn in each.prompt for part in turn.parts] for each in transcripts]
    usual = max(prompts, key=lambda prompt: prompts.count(prompt) * bool(prompt))
    gains = advantages([row.reward for row in rows])
    return _of_run(request) | {
        "rows": rows,
        "scale": scale_of(run, place.environment),
        "label": label_of(store, rows[0].id),
        "columns": list(zip(shown, gains, rollouts, transcripts, strict=False)),
        "gap": gap_of(list(zip(shown, rollouts, strict=True))),
        "prompted": prompts.index(usual),
        "unusual": [prompt != usual for prompt in prompts],
        "widest": max(map(abs, gains)) or 1,
        "others": list(groups_of(rows_of_task(store, run, place.environment, place.split, place.task)))[
            -MAX_TABS:
        ],
        "neighbours": _groups_beside(store, run, number),
    }


def rollout(request: PageRequest) -> Context:
    """Return the context of a rollout's transcript."""
    context = _of_rollout(request)
    transcript = _transcript(context["run"], context["row"], context["rollout"])
    return context | {"transcript": transcript, "flags": flags_of(context["rollout"])}


def diff(request: PageRequest) -> Context:
    """Return the context of a rollout's changes to its workspace."""
    context = _of_rollout(request)
    if not context["rollout"].states:
        return context | {"problem": "This rollout has no workspace, or its end state was not kept."}
    page = Page.model_validate(request.query).page
    try:
        found = diff_of(context["rollout"], request.store.snapshots, request.query.get("under"), page)
    except EnvironmentFailure as failure:
        return context | {"problem": f"There is no diff: {failure}."}
    return context | found._asdict() | {"page": page}


def tokens(request: PageRequest) -> Context:
    """Return the context of a rollout's tokens and loss mask."""
    context, tokenizer, undecoded = _of_rollout(request), None, "the run does not name its model"
    run, rollout = context["run"], context["rollout"]
    if rollout.segments and (model := request.tokenizer or run.settings.get("model")):
        try:
            tokenizer, undecoded = tokenizer_for(str(model), rollout.segments), ""
        except NoTokenizer as error:
            undecoded = str(error)
    return context | {
        "segments": [list(token_spans(segment, tokenizer)) for segment in rollout.segments],
        "undecoded": undecoded,
        "untrained": _why_untrained(request.store, run, context["row"]),
        "turns": sum(message.role == "assistant" for message in rollout.answer),
    }


def _why_untrained(store: Store, run: StoredRun, row: Row) -> str:
    """Return why no trainer learned from a rollout, or "" if one may have."""
    if row.reward is None:
        return "the rollout is invalid"
    if run.kind != "train":
        return "this run did no training"
    return "the task is held out" * ((row.place.environment, row.place.split) in held_out_splits(store, run))


def comparison(request: PageRequest) -> Context:
    """Return the context of two runs compared, or of the form that chooses them."""
    store, page = request.store, Page.model_validate(request.query).page
    context: Context = {"choices": [run for run in store.runs() if run.kind != "audit"], "page": page}
    first, second = (store.run(request.query[key]) if key in request.query else None for key in "ab")
    if not (first and second):
        return context | {"first": first, "second": second, "found": None}
    found = compare(store, first, second, page)
    context |= {"first": first, "second": second, "scale": scale_of(second)}
    return context | {"found": found, "has_more": found.changed > page * PAGE}


PAGES: dict[str, Callable[[PageRequest], Context]] = {
    "/": runs,
    "/runs/{run}": run,
    "/runs/{run}/tasks": tasks,
    "/runs/{run}/groups/{group:int}": group,
    "/rollouts/{rollout:int}": rollout,
    "/rollouts/{rollout:int}/diff": diff,
    "/rollouts/{rollout:int}/tokens": tokens,
    "/compare": comparison,
}
"""A page's template has its function's name."""


def _transcript(run: StoredRun, row: Row, rollout: Rollout) -> Transcript:
    origin = run.environments.get(row.place.environment)
    return Transcript(rollout, has_user=bool(origin and origin.info.offers_say))


def _of_run(request: PageRequest) -> Context:
    run = request.run
    regrades = request.store.query(
        "SELECT id FROM runs WHERE json_extract(body, '$.parent') = ? ORDER BY created", run.id
    )
    return {
        "run": run,
        "scale": scale_of(run),
        "state": request.store.state_of(run),
        "scales": {name: scale_of(run, name) for name in run.environments},
        "has_parent": request.store.has_run(run.parent),
        "regrades": [name for (name,) in regrades],
    }


def _of_rollout(request: PageRequest) -> Context:
    store = request.store
    run, row = store.locate(request.path["rollout"])
    task, rollout = store.read(row.id)
    rows = _group(store, run, row.place.group)
    ids = [each.id for each in rows]
    report = Report.model_validate(run.report) if run.report else None
    findings = [each for each in (*report.findings, *report.warnings) if each.rollout] if report else []
    return {
        "run": run,
        "scale": scale_of(run, row.place.environment),
        "row": row,
        "task": task,
        "label": label_of(store, row.id),
        "rollout": rollout,
        "has_parent": store.has_run(run.parent),
        "siblings": rows,
        "advantage": advantages([each.reward for each in rows])[ids.index(row.id)] if row.id in ids else None,
        "neighbours": _beside(row.id, [each.rollout for each in findings] or ids),
        "finding": next((each for each in findings if each.rollout == row.id), None),
    }


def _beside(rollout: int, order: Sequence[int | None]) -> tuple[int | None, int | None]:
    """Return the ids before and after this one in `order`, with None at an end."""
    if rollout not in order:
        return None, None
    padded = [None, *order, None]
    at = padded.index(rollout)
    return padded[at - 1], padded[at + 1]


def _groups_beside(store: Store, run: StoredRun, number: int) -> tuple[int | None, int | None]:
    [(before,)] = store.query(
        'SELECT max("group") FROM rollouts WHERE run = ? AND "group" < ?', run.id, number
    )
    [(after,)] = store.query(
        'SELECT min("group") FROM rollouts WHERE run = ? AND "group" > ?', run.id, number
    )
    return before, after


def _group(store: Store, run: StoredRun, number: int) -> list[Row]:
    """Return a group's rollouts. The number is passed as text, since one from a URL may exceed 64 bits."""
    return store.rows_where(
        'run = ? AND "group" = ? AND +superseded = 0 ORDER BY sample', run.id, str(number)
    )
