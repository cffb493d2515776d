"""Reads a store's audits, to tell which findings still stand."""

import os
from collections.abc import Iterable, Sequence

from gymwright.audit.report import LEFT_OUT, Finding, Report
from gymwright.core.gym import Gym
from gymwright.core.world import GymInfo
from gymwright.runs.store import NotStored, Store

StoreFolder = str | os.PathLike[str] | None


def stored_reports(folder: StoreFolder) -> list[Report]:
    """Return the reports of a store's audits, the oldest first, with those that were interrupted."""
    try:
        with Store(folder, create=False) as store:
            return [Report.model_validate(run.report) for run in reversed(store.runs()) if run.report]
    except NotStored:
        return []


def standing_findings(reports: Iterable[Report]) -> list[tuple[Report, Finding]]:
    """Return each finding that no later report has cleared, with its own report."""
    standing: list[tuple[Report, Finding]] = []
    for report in reports:
        tasks = set(report.tasks) - set(report.incomplete)
        digests = {digest for index, digest in report.task_digests.items() if index in tasks}
        results = {result.name: result for result in report.checks if result.status != "error"}
        warned = {(warning.check, warning.task_digest) for warning in report.warnings}
        kept = []
        for earlier, finding in standing:
            is_same_split = (earlier.environment, earlier.split) == (report.environment, report.split)
            if not (result := results.get(finding.check)):
                is_cleared = False
            elif (result.status, result.note) == ("skipped", LEFT_OUT):
                is_cleared = is_same_split
            elif finding.task_digest:
                # On fewer tasks, a flaw that shows again may be put down to luck, and become a warning.
                is_smaller = len(report.tasks) < len(earlier.tasks)
                shows_again = is_smaller and (finding.check, finding.task_digest) in warned
                is_cleared = finding.task_digest in digests and not shows_again
            else:
                was_run = finding.task in tasks or result.is_of_all_tasks
                is_cleared = is_same_split and earlier.digest == report.digest and was_run
            kept += [] if is_cleared else [(earlier, finding)]
        standing = [*kept, *((report, finding) for finding in report.findings)]
    return standing


async def flawed_tasks(
    gym: Gym, split: str, indices: Sequence[int], folder: StoreFolder
) -> dict[int, list[str]]:
    """Return the tasks that have a standing finding as they are now, each with the checks that it fails."""
    failed: dict[str | None, list[str]] = {}
    for _, finding in standing_findings(stored_reports(folder)):
        if finding.task_digest:
            failed.setdefault(finding.task_digest, []).append(finding.check)
    digests = {index: await gym.task_digest(split, index) for index in indices} if failed else {}
    return {index: failed[digest] for index, digest in digests.items() if digest in failed}


def audit_doubt(info: GymInfo, folder: StoreFolder = None) -> str | None:
    """Return why this grader should not be trained on yet, or None if its stored audits are clean."""
    if info.digest is None:
        return "its grader has no digest, so no audit can be known to hold for it"
    reports = stored_reports(folder)
    if standing := [pair for pair in standing_findings(reports) if pair[0].digest == info.digest]:
        names, last = ", ".join(dict.fromkeys(finding.check for _, finding in standing)), standing[-1][0]
        sample = f", on a sample of {len(last.tasks)} of {last.split_size} tasks"
        return f"its audit {last.run} did not pass {names}{sample * (len(last.tasks) < last.split_size)}"
    own = [report for report in reports if report.digest == info.digest]
    if any(not (report.is_partial or report.is_interrupted or report.named("error")) for report in own):
        return None
    changed = any(report.environment == info.name and report.digest != info.digest for report in reports)
    return "it has changed since its last audit" if changed else "it has no audit"
