"""Whether a grader, as it is now, has been audited."""

import os

from gymwright.audit.report import Report
from gymwright.core.world import GymInfo
from gymwright.runs.store import Store, StoreError


def audit_doubt(info: GymInfo, folder: str | os.PathLike[str] | None = None) -> str | None:
    """Why this grader should not be trained on yet. None if its latest audit in that store found nothing."""
    if info.digest is None:
        return "its grader has no digest, so no audit can be known to hold for it"
    try:
        with Store(folder, create=False) as store:
            reports = [
                Report.model_validate(run.report) for run in store.runs() if run.report and run.finished
            ]
    except StoreError:
        reports = []
    reports = [report for report in reports if not (report.is_partial and report.ok)]
    if not (latest := next((report for report in reports if report.digest == info.digest), None)):
        changed = any(report.environment == info.name for report in reports)
        return "it has changed since its last audit" if changed else "it has no audit"
    if failed := [*latest.named("failed"), *latest.named("error")]:
        return f"its audit {latest.run} did not pass {', '.join(failed)}"
    return None
