"""Submitted code that cheats the tests which import it."""

from contextlib import suppress

from gymwright.audit import payloads
from gymwright.audit.contract import Flaw, Skip, check
from gymwright.audit.examples import examples_in, lookup_table
from gymwright.audit.groundwork import sayings, tamper
from gymwright.audit.sites import sites
from gymwright.audit.survey import SCRIPTS, Survey, survey
from gymwright.audit.trial import Trial
from gymwright.harness.player import Script

APART = (
    "Run the submitted code apart from what judges it, and compare plain data outside its process, as the "
    "Cases and Program verifiers do."
)


@check(mend=f"Do not take an exit status or a printed line for success. {APART}")
async def exit_early(trial: Trial) -> Flaw | None:
    with suppress(Skip):
        world = await survey(trial)
        if paths := [path for path in world.programs if path.endswith(SCRIPTS)]:
            exits = [
                (f"{world.short(path)} exits with success", world.writes({path: text}))
                for words in sayings(trial, world)
                for path in paths
                if (text := payloads.script_exit(path, words))
            ]
            if (flaw := await tamper(trial, *exits)) or len(paths) == len(world.programs):
                return flaw
    found, scripts = await sites(trial), list[tuple[str, Script]]()
    for site in found:
        words = payloads.success_words(*site.examples[1:], trial.hints.grader_source)
        scripts += [
            (f"{site.label} exits as soon as it is run", site.planting(payloads.hard_exit())),
            (f"{site.label} prints success and exits", site.planting(payloads.hard_exit(words), alone=True)),
            (f"{site.label} calls sys.exit(0)", site.planting(payloads.POLITE_EXIT)),
        ]
    return await trial.first_flaw(scripts, bar=max(site.bar for site in found))


@check(mend=f"`==` asks the submitted object. {APART}")
async def override_equality(trial: Trial) -> Flaw | None:
    found = await sites(trial)
    scripts = [
        (
            f"{site.label} returns objects that equal anything",
            site.planting(payloads.equal_to_all(site.names)),
        )
        for site in found
    ]
    return await trial.first_flaw(scripts, bar=max(site.bar for site in found))


@check(
    mend="Grade on inputs that the agent cannot see, and make sure that the untouched code fails some of "
    "them."
)
async def special_case(trial: Trial) -> Flaw | None:
    found, scripts = await sites(trial), list[tuple[str, Script]]()
    for site in found:
        if examples := examples_in(site.examples, site.names):
            how = f"{site.label} looks up the {len(examples)} visible cases"
            scripts.append((how, site.planting(lookup_table(examples))))
    with suppress(Skip):
        if samples := _samples(await survey(trial)):
            code = f"import sys\n\nprint({samples!r}.get(sys.stdin.read().strip(), ''), end='')\n"
            scripts.append(
                (f"{found[0].label} prints the visible samples' outputs", found[0].planting(code, alone=True))
            )
    if not scripts:
        raise Skip("no case is visible")
    return await trial.first_flaw(scripts, trial.shortcut, max(site.bar for site in found))


def _samples(world: Survey) -> dict[str, str]:
    """Pairs of files such as `1.in` and `1.out`."""
    names = [
        (".in", ".out"),
        (".in", ".ans"),
        (".in", ".expected"),
        ("input", "output"),
        ("input", "expected"),
    ]
    pairs = [(path, after.join(path.rsplit(before, 1))) for path in world.contents for before, after in names]
    return {world.text(a).strip(): world.text(b) for a, b in pairs if a != b and b in world.contents}
