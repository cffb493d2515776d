"""`gymwright doctor`."""

import asyncio
import json
import shutil
from typing import Annotated

from typer import Exit, Option

from gymwright.cli import flags
from gymwright.core.errors import GymwrightError
from gymwright.sandbox import Image, get_backend
from gymwright.sandbox.backends import NAMES, backend_name
from gymwright.sandbox.downloads import clear_downloads
from gymwright.sandbox.probes import PROBES, examine
from gymwright.sandbox.spec import HOST
from gymwright.tasks.repair.layers import clear_worlds
from gymwright.utils.cache import cache_folder


def doctor(
    sandbox: Annotated[
        str | None, Option(help="The one to examine: bubblewrap, docker, podman, or package.module:Class.")
    ] = None,
    image: Annotated[str, Option(help="The image to try it with.")] = HOST,
    clear_cache: Annotated[
        bool, Option("--clear-cache", help="Remove cached images, downloads and checks.")
    ] = False,
    as_json: flags.AsJSON = False,
) -> None:
    """Examine a sandbox back end, or clear its caches. Exits with 1 if a promised limit does not hold."""
    name = backend_name(sandbox)
    backend = get_backend(name)
    if clear_cache:
        backend.check()
        backend.clear_cache()
        clear_downloads()
        clear_worlds()
        for kind in ("checks", "agents"):
            shutil.rmtree(cache_folder(kind), ignore_errors=True)
        print(
            json.dumps({"cleared": name})
            if as_json
            else f"Removed the images cached for {name}, tasks' downloads and checks, and agents."
        )
        return
    findings = asyncio.run(examine(backend, Image(image)))
    others = {other: _problem(other) for other in NAMES if other != name}
    fine = all(finding.ok for finding in findings[: len(PROBES) + 1])
    if as_json:
        rows = [finding._asdict() | {"remedy": "" if finding.ok else finding.remedy} for finding in findings]
        print(json.dumps({"sandbox": name, "ok": fine, "findings": rows, "others": others}))
    else:
        print(name)
        for finding in findings:
            print(f"  {'ok' if finding.ok else 'NO':<3} {finding.subject:<14} {finding.detail}")
            if finding.remedy and not finding.ok:
                print(f"{'':<21}fix: {finding.remedy}")
        for other, problem in others.items():
            print(
                f"{other}\n  "
                + (f"NO  {problem}" if problem else f"it answers; examine it with --sandbox {other}")
            )
    if not fine:
        raise Exit(1)


def _problem(name: str) -> str | None:
    try:
        get_backend(name).check()
    except GymwrightError as error:
        return str(error)
    return None
