"""A system-call filter for what namespaces do not contain."""

import errno
import platform
import socket
import struct

from gymwright.sandbox.bubblewrap.keeper.linux import NEW_USERS

# By machine: its audit code; unshare, clone and socket; then add_key, request_key, keyctl, bpf,
# perf_event_open and userfaultfd.
_MACHINES = {
    "x86_64": (0xC000003E, 272, 56, 41, (248, 249, 250, 321, 298, 323)),
    "aarch64": (0xC00000B7, 97, 220, 198, (217, 218, 219, 280, 241, 282)),
}
_IO_URING_SETUP, _CLONE3, _OTHER_ABI = 425, 435, 0x40000000

_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_NUMBER, _MACHINE, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW = (_RETURN, 0, 0, 0x7FFF0000)


def program() -> bytes | None:
    """In classic BPF. None on a machine whose calls are not listed."""
    if platform.machine() not in _MACHINES:
        return None
    machine, unshare, clone, open_socket, needless = _MACHINES[platform.machine()]
    missing, denied = (_RETURN, 0, 0, 0x50000 | errno.ENOSYS), (_RETURN, 0, 0, 0x50000 | errno.EPERM)
    steps = [(_LOAD, 0, 0, _MACHINE), (_IF_EQUAL, 1, 0, machine), missing]
    steps += [(_LOAD, 0, 0, _NUMBER), (_IF_ANY_BIT, 0, 1, _OTHER_ABI), missing]
    for call in (*needless, _IO_URING_SETUP, _CLONE3):  # clone3 hides its flags; libc falls back on clone
        steps += [(_IF_EQUAL, 0, 1, call), missing]
    # In a user namespace of its own, a process could mount its way around the disk limit.
    # A virtual machine's sockets to its host belong to no network namespace.
    for call, test, value in (
        (unshare, _IF_ANY_BIT, NEW_USERS),
        (clone, _IF_ANY_BIT, NEW_USERS),
        (open_socket, _IF_EQUAL, socket.AF_VSOCK),
    ):
        steps += [
            (_IF_EQUAL, 0, 4, call),
            (_LOAD, 0, 0, _FIRST_ARGUMENT),
            (test, 0, 1, value),
            denied,
            _ALLOW,
        ]
    return b"".join(struct.pack("HBBI", *step) for step in [*steps, _ALLOW])
