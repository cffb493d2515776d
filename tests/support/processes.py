"""What a process holds, and what it has started."""

import urllib.request
from contextlib import suppress
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families


def living():
    """The id, parent and session of each process."""
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, parent, _, session, *_ = stat.read_text().rpartition(")")[2].split()
            if state != "Z":
                yield int(stat.parent.name), int(parent), int(session)


def processes_in(session):
    return [process for process, _, its_session in living() if its_session == session]


def descendants(root):
    parents, found = {process: parent for process, parent, _ in living()}, [root]
    for process in found:
        found += [child for child, parent in parents.items() if parent == process]
    return found[1:]


def command_of(process):
    with suppress(OSError):
        return Path(f"/proc/{process}/cmdline").read_bytes().replace(b"\0", b" ").decode(errors="replace")
    return ""


def holdings(root):
    """Of a process and all that it has started."""
    family = [root, *descendants(root)]
    status = [
        line.split() for each in family for line in Path(f"/proc/{each}/status").read_text().splitlines()
    ]
    return {
        "MiB": round(sum(int(line[1]) for line in status if line[0] == "VmRSS:") / 1024),
        "descriptors": sum(len(list(Path(f"/proc/{each}/fd").iterdir())) for each in family),
        "processes": len(family),
        "mounts": sum(len(Path(f"/proc/{each}/mounts").read_text().splitlines()) for each in family),
    }


def metrics_of(url, **headers):
    """By name and then labels' values, as Prometheus' own parser reads them."""
    with urllib.request.urlopen(urllib.request.Request(f"{url}/metrics", headers=headers)) as reply:
        families = text_string_to_metric_families(reply.read().decode())
    return {
        " ".join([sample.name.removeprefix("gymwright_"), *sample.labels.values()]): sample.value
        for family in families
        for sample in family.samples
    }
