"""Runs the supervisor, given the number of a packet socket. Each socket that arrives on it gets a thread."""

import os
import resource
import select
import signal
import socket
import sys
import threading
import time
from contextlib import ExitStack, suppress

from gymwright.sandbox.bubblewrap.connection import receive, send
from gymwright.sandbox.bubblewrap.supervisor.area import MountArea
from gymwright.sandbox.bubblewrap.supervisor.layers import has_overlay
from gymwright.sandbox.bubblewrap.supervisor.linux import become_root, open_process
from gymwright.sandbox.bubblewrap.supervisor.processes import wait_readable
from gymwright.sandbox.bubblewrap.supervisor.sharing import Sharing
from gymwright.sandbox.bubblewrap.supervisor.state import BUSY_INTERVAL, SandboxState
from gymwright.sandbox.bubblewrap.supervisor.store import ImageStore
from gymwright.sandbox.errors import SandboxError


def serve(connection: socket.socket, area: MountArea, store: ImageStore, sharing: Sharing) -> None:
    """Answer requests and enforce the sandbox's limits until the connection closes. Then free the sandbox."""
    with connection, ExitStack() as cleanup, suppress(ConnectionError):
        state = SandboxState(area, store, sharing, cleanup)
        due = time.monotonic() + BUSY_INTERVAL
        while time.monotonic() < state.expires:
            # A sandbox causes requests by using its proxy, so a request must not put the next check off.
            if (left := due - time.monotonic()) <= 0 or not wait_readable(connection.fileno(), left):
                due = time.monotonic() + state.watch()
                continue
            request, descriptors = receive(connection)
            due = min(due, time.monotonic() + BUSY_INTERVAL)  # the request may start something
            if request is None:
                return
            name, *arguments = request
            try:
                if state.eviction:
                    raise state.eviction
                method = getattr(state if hasattr(state, name) else store, name)
                reply = {"value": method(*arguments, *descriptors)}
            except Exception as error:
                reply = {"error": str(error)[:2000] or repr(error), "kind": type(error).__name__}
            sent, state.to_send = state.to_send, []
            try:
                send(connection, reply, sent)
            finally:
                for descriptor in descriptors + sent:
                    os.close(descriptor)


def main() -> None:
    """Enter the namespaces, tell the parent what works here, and serve connections until the parent ends."""
    parent = socket.socket(fileno=int(sys.argv[1]))
    # The socket alone would not do: a child that the parent forked may hold its other end.
    parent_ended = open_process(os.getppid())
    os.umask(0o022)
    # nohup and `&` ignore these, and every command would inherit that.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65536), most))
    try:
        sharing = Sharing()
        area = MountArea(become_root())
    except (OSError, SandboxError) as error:
        send(parent, {"error": str(error)})
        return
    overlay, store = has_overlay(area.new_path(), area.empty), ImageStore(area.users, area.new_path)
    send(parent, {"users": area.users, "overlay": overlay, "cgroups": bool(sharing.cgroups)})
    try:
        while parent_ended not in select.select([parent.fileno(), parent_ended], [], [])[0]:
            if not (descriptors := receive(parent)[1]):
                break
            connection = socket.socket(fileno=descriptors[0])
            threading.Thread(target=serve, args=(connection, area, store, sharing), daemon=True).start()
    finally:
        os.killpg(0, signal.SIGKILL)  # with any bubblewrap that is too young to die with us


if __name__ == "__main__":
    main()
