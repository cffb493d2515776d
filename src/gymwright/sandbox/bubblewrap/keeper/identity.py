"""Becoming root of a new user namespace, with as many users in it as this account may have."""

import os
import pwd
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

from gymwright.sandbox.bubblewrap.keeper import linux

USERS = 65536
_UNUSED_IDS = 2**31 - 2 * USERS  # above those of accounts, subordinate ranges and systemd's containers


def become_root() -> int:
    """Returns how many user ids, from 0 up, a sandbox may use. Call it before any thread starts."""
    keeper = os.getpid()
    ready, go = os.pipe()
    if not (helper := os.fork()):  # only a process outside the namespace may give it a range of ids
        try:
            os.close(go)
            os._exit(0 if os.read(ready, 1) and _map_many(keeper) else 1)
        finally:
            os._exit(1)
    user, group = os.geteuid(), os.getegid()
    try:
        linux.unshare(linux.NEW_USERS | linux.NEW_MOUNTS)
        os.write(go, b"!")
    finally:
        os.close(go)
        os.close(ready)
        many = os.waitpid(helper, 0)[1] == 0
    if not many:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"0 {user} 1")
        Path("/proc/self/gid_map").write_text(f"0 {group} 1")
        return 1
    os.setgroups([])
    os.setresgid(0, 0, 0)
    os.setresuid(0, 0, 0)
    linux.own_proc_entries()
    return USERS


def _map_many(keeper: int) -> bool:
    return _map_as_root(keeper) if os.geteuid() == 0 else _map_subordinate_ids(keeper)


def _map_as_root(keeper: int) -> bool:
    # Root inside must not be root outside, who has no process limit and owns the host's secrets.
    # The host's own ids follow, out of the sandboxes' range, so that the keeper can reach the cache.
    # In a rootless container there are no such ids, and its root is no real root either.
    for ranges in (f"0 {_UNUSED_IDS} {USERS}\n{USERS} 0 {_UNUSED_IDS}", f"0 0 {USERS}"):
        with suppress(OSError):
            for kind in ("uid", "gid"):
                Path(f"/proc/{keeper}/{kind}_map").write_text(ranges)
            return True
        if Path("/proc/self/uid_map").read_text().split() == ["0", "0", "4294967295"]:  # the real root
            break
    return False


def _map_subordinate_ids(keeper: int) -> bool:
    plans = [
        ("newuidmap", os.geteuid(), _first_id("/etc/subuid")),
        ("newgidmap", os.getegid(), _first_id("/etc/subgid")),
    ]
    if not all(shutil.which(tool) and first for tool, _, first in plans):  # a map can be written only once
        return False
    commands = (f"{tool} {keeper} 0 {own} 1 1 {first} {USERS - 1}".split() for tool, own, first in plans)
    return all(subprocess.run(command, capture_output=True).returncode == 0 for command in commands)


def _first_id(table: str) -> str | None:
    with suppress(OSError, KeyError, ValueError):
        names = (pwd.getpwuid(os.geteuid()).pw_name, str(os.geteuid()))
        for line in Path(table).read_text().splitlines():
            name, _, rest = line.partition(":")
            if name in names and int(rest.partition(":")[2]) >= USERS - 1:
                return rest.partition(":")[0]
    return None
