"""Linux system calls, the supervisor's user namespace, and the sandboxes' seccomp filter.

The calls go through ctypes because Python may lack them: 3.11 has no `unshare`, and conda's builds have no
pidfd or memfd. Each wrapper raises `OSError` if its call fails.
"""

import ctypes
import errno
import fcntl
import os
import platform
import pwd
import shutil
import socket
import struct
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

NEW_MOUNTS, NEW_CGROUPS, NEW_USERS, NEW_NETWORK = 0x20000, 0x2000000, 0x10000000, 0x40000000
_NO_SUID, _NO_DEVICES, _BIND, _RECURSIVE, _PRIVATE = 0x2, 0x4, 0x1000, 0x4000, 0x40000
_DETACH = 0x2
_SET_DUMPABLE = 4
_CLOSE_ON_EXEC = 0x1
_SET_INTERFACE_FLAGS, _INTERFACE_UP = 0x8914, 0x1
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434  # by number, since glibc has them only from 2.36

_libc = ctypes.CDLL(None, use_errno=True)


def unshare(flags: int) -> None:
    """Move this thread into new namespaces of the kinds in `flags`."""
    _call("unshare", flags)


def new_network() -> None:
    """Move this thread into a network of its own, with a loopback on which any user may bind any port."""
    unshare(NEW_NETWORK)
    with socket.socket(type=socket.SOCK_DGRAM) as any_socket:
        fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _INTERFACE_UP))
    with suppress(OSError):  # a container may show these settings read-only
        Path("/proc/sys/net/ipv4/ip_unprivileged_port_start").write_bytes(b"0")


def enter(namespace: int, kind: int) -> None:
    """Move this thread into the namespace that a descriptor refers to."""
    _call("setns", namespace, kind)


def mount(kind: str, target: str, options: str) -> None:
    """Mount a new file system, on which set-user-id bits and devices have no effect."""
    flags = ctypes.c_ulong(_NO_SUID | _NO_DEVICES)
    _call("mount", kind.encode(), os.fsencode(target), kind.encode(), flags, os.fsencode(options))


def bind(source: str, target: str) -> None:
    """Make `source`, with the mounts beneath it, appear at `target`."""
    _call("mount", os.fsencode(source), os.fsencode(target), None, ctypes.c_ulong(_BIND | _RECURSIVE), None)


def make_mounts_private() -> None:
    """Keep this namespace's mounts from propagating to or from any other."""
    _call("mount", None, b"/", None, ctypes.c_ulong(_RECURSIVE | _PRIVATE), None)


def detach(target: str) -> None:
    """Take a mount out of sight. It lives on for as long as a file in it is open."""
    _call("umount2", os.fsencode(target), _DETACH)


def own_proc_entries() -> None:
    """Take back this process's entries in /proc, which a change of user gives to the machine's root."""
    _call("prctl", _SET_DUMPABLE, 1, 0, 0, 0)


def memory_file(name: str) -> int:
    """Return a descriptor of a new file in memory."""
    return _call("memfd_create", name.encode(), _CLOSE_ON_EXEC)


def open_process(pid: int) -> int:
    """Return a pidfd. It becomes readable when the process ends, and never refers to another process."""
    return _call("syscall", *map(ctypes.c_long, (_PIDFD_OPEN, pid, 0)))


def signal_process(descriptor: int, number: int) -> None:
    """Send a signal to the process that a descriptor refers to."""
    _call("syscall", *map(ctypes.c_long, (_PIDFD_SEND_SIGNAL, descriptor, number, 0, 0)))


def _call(name: str, *arguments: Any) -> int:
    result: int = getattr(_libc, name)(*arguments)
    if result == -1:
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")
    return result


USERS = 65536
_UNUSED_IDS = 2**31 - 2 * USERS  # above those of accounts, subordinate ranges and systemd's containers


def become_root() -> int:
    """Become root of a new user namespace, and return how many user ids a sandbox may use.

    Call it before any thread starts. Raises `OSError` if the system forbids user namespaces.
    """
    supervisor = os.getpid()
    ready, go = os.pipe()
    if not (helper := os.fork()):  # only a process outside the namespace may give it a range of ids
        try:
            os.close(go)
            os._exit(0 if os.read(ready, 1) and _map_many(supervisor) else 1)
        finally:
            os._exit(1)
    user, group = os.geteuid(), os.getegid()
    try:
        unshare(NEW_USERS | NEW_MOUNTS)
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
    own_proc_entries()
    return USERS


def _map_many(supervisor: int) -> bool:
    """Give the supervisor's namespace `USERS` ids, and return whether that worked."""
    return _map_as_root(supervisor) if os.geteuid() == 0 else _map_subordinate_ids(supervisor)


def _map_as_root(supervisor: int) -> bool:
    # Root inside must not be root outside, who has no process limit and owns the host's secrets.
    # The host's own ids follow, out of the sandboxes' range, so that the supervisor can reach the cache.
    # In a rootless container there are no such ids, and its root is no real root either.
    for ranges in (f"0 {_UNUSED_IDS} {USERS}\n{USERS} 0 {_UNUSED_IDS}", f"0 0 {USERS}"):
        with suppress(OSError):
            for kind in ("uid", "gid"):
                Path(f"/proc/{supervisor}/{kind}_map").write_text(ranges)
            return True
        if Path("/proc/self/uid_map").read_text().split() == ["0", "0", "4294967295"]:  # the real root
            break
    return False


def _map_subordinate_ids(supervisor: int) -> bool:
    plans = [
        ("newuidmap", os.geteuid(), _first_id("/etc/subuid")),
        ("newgidmap", os.getegid(), _first_id("/etc/subgid")),
    ]
    if not all(shutil.which(tool) and first for tool, _, first in plans):  # a map can be written only once
        return False
    commands = (f"{tool} {supervisor} 0 {own} 1 1 {first} {USERS - 1}".split() for tool, own, first in plans)
    return all(subprocess.run(command, capture_output=True).returncode == 0 for command in commands)


def _first_id(table: str) -> str | None:
    """Return the first id of this account's range in /etc/subuid or /etc/subgid, if it is large enough."""
    with suppress(OSError, KeyError, ValueError):
        names = (pwd.getpwuid(os.geteuid()).pw_name, str(os.geteuid()))
        for line in Path(table).read_text().splitlines():
            name, _, rest = line.partition(":")
            if name in names and int(rest.partition(":")[2]) >= USERS - 1:
                return rest.partition(":")[0]
    return None


# By machine: its audit code; unshare, clone, socket, prlimit64, ptrace, process_vm_writev and fallocate; then
# add_key, request_key, keyctl, bpf, perf_event_open and userfaultfd.
_MACHINES = {
    "x86_64": (0xC000003E, (272, 56, 41, 302, 101, 311, 285), (248, 249, 250, 321, 298, 323)),
    "aarch64": (0xC00000B7, (97, 220, 198, 261, 117, 271, 47), (217, 218, 219, 280, 241, 282)),
}
_IO_URING_SETUP, _CLONE3, _PIDFD_GETFD, _OTHER_ABI = 425, 435, 438, 0x40000000

_LOAD, _IF_EQUAL, _IF_GREATER, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x25, 0x45, 0x06
_NUMBER, _MACHINE, _FIRST_ARGUMENT, _SECOND_ARGUMENT, _HIGH_HALF_OF_FOURTH = 0, 4, 16, 24, 44
_PUNCH_HOLE = 0x2
_ALLOW = (_RETURN, 0, 0, 0x7FFF0000)


@cache
def seccomp_filter(max_file_bytes: int = 0) -> bytes | None:
    """Return a filter, in classic BPF, for the system calls that namespaces do not contain.

    It refuses to allocate more than `max_file_bytes`, rounded up to 4 GiB, since that could fill a disk in an
    instant. Returns None on a kind of machine whose calls are not listed here.
    """
    if platform.machine() not in _MACHINES:
        return None
    machine, limited, needless = _MACHINES[platform.machine()]
    unshare, clone, open_socket, set_limit, trace, write_memory, allocate = limited
    missing, denied = (_RETURN, 0, 0, 0x50000 | errno.ENOSYS), (_RETURN, 0, 0, 0x50000 | errno.EPERM)
    steps = [(_LOAD, 0, 0, _MACHINE), (_IF_EQUAL, 1, 0, machine), missing]
    steps += [(_LOAD, 0, 0, _NUMBER), (_IF_ANY_BIT, 0, 1, _OTHER_ABI), missing]
    for call in (*needless, _IO_URING_SETUP, _PIDFD_GETFD, _CLONE3):  # clone3 hides flags; libc falls back
        steps += [(_IF_EQUAL, 0, 1, call), missing]
    steps += [(_IF_EQUAL, 0, 6, allocate), (_LOAD, 0, 0, _SECOND_ARGUMENT), (_IF_ANY_BIT, 3, 0, _PUNCH_HOLE)]
    steps += [(_LOAD, 0, 0, _HIGH_HALF_OF_FOURTH), (_IF_GREATER, 0, 1, min(max_file_bytes >> 32, 2**31))]
    steps += [(_RETURN, 0, 0, 0x50000 | errno.ENOSPC), _ALLOW]
    # In a user namespace of its own, a process could mount its way around the disk limit.
    # A virtual machine's sockets to its host belong to no network namespace.
    # Whoever can limit or control process 1 can make it die as if it had been killed from outside.
    for call, argument, test, value in (
        (unshare, _FIRST_ARGUMENT, _IF_ANY_BIT, NEW_USERS),
        (clone, _FIRST_ARGUMENT, _IF_ANY_BIT, NEW_USERS),
        (open_socket, _FIRST_ARGUMENT, _IF_EQUAL, socket.AF_VSOCK),
        (set_limit, _FIRST_ARGUMENT, _IF_EQUAL, 1),
        (trace, _SECOND_ARGUMENT, _IF_EQUAL, 1),
        (write_memory, _FIRST_ARGUMENT, _IF_EQUAL, 1),
    ):
        steps += [
            (_IF_EQUAL, 0, 4, call),
            (_LOAD, 0, 0, argument),
            (test, 0, 1, value),
            denied,
            _ALLOW,
        ]
    return b"".join(struct.pack("HBBI", *step) for step in [*steps, _ALLOW])
