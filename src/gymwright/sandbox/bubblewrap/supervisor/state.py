"""One sandbox as the supervisor sees it."""

import math
import os
import shutil
import socket
import time
from contextlib import ExitStack, nullcontext
from typing import Any

from gymwright.sandbox.bubblewrap.connection import CONTROL, SPARE_SECONDS, LaunchOptions
from gymwright.sandbox.bubblewrap.supervisor import disk, linux, transfer
from gymwright.sandbox.bubblewrap.supervisor.area import MountArea
from gymwright.sandbox.bubblewrap.supervisor.layers import CopyLayer, Layer, OverlayLayer
from gymwright.sandbox.bubblewrap.supervisor.processes import (
    BubblewrapProcess,
    ProcessTable,
    wait_readable,
)
from gymwright.sandbox.bubblewrap.supervisor.sharing import Share, Sharing
from gymwright.sandbox.bubblewrap.supervisor.store import ImageStore
from gymwright.sandbox.bubblewrap.supervisor.tree import FOLDER, Tree, opened
from gymwright.sandbox.errors import DiskFull, Evicted, SandboxError
from gymwright.sandbox.network import loopback_address_of
from gymwright.sandbox.protocol import AGENT_ROOT
from gymwright.sandbox.renaming import Copies
from gymwright.sandbox.snapshot import Selection
from gymwright.sandbox.spec import MIB, within

BUSY_INTERVAL, IDLE_INTERVAL = 0.05, 0.2
_CGROUP_HEADROOM = 1.25  # a cgroup also counts what the kernel keeps, such as inodes and page tables


class SandboxState:
    """The supervisor's side of one sandbox: its layers and the processes on them.

    A request names a public method, and gives its arguments and then its descriptors. Each sandbox is served
    by its own thread, which lives in the sandbox's network namespace. Bubblewrap inherits that from it.
    """

    def __init__(self, area: MountArea, store: ImageStore, sharing: Sharing, cleanup: ExitStack) -> None:
        self.to_send: list[int] = []
        """Descriptors that go with the next reply."""
        self.eviction: type[SandboxError] | None = None
        """The answer to every request, once it has been freed because the machine had no room for it."""
        self.expires = math.inf
        """When it is to be freed, by the monotonic clock."""
        self._unclaimed: list[int] = []
        self._area, self._store, self._sharing, self._cleanup = area, store, sharing, cleanup
        self._share: Share | None = None
        self._layers: list[Layer] = []
        self._on_disk: list[disk.DiskFolder] = []
        self._processes: ProcessTable | None = None
        self._ran_out_of_memory = self._is_overfull = False

    def network(self) -> None:
        """Send the sandbox's network namespace, for another sandbox to join."""
        self.to_send.append(os.open("/proc/thread-self/ns/net", os.O_RDONLY))

    def join_network(self, network: int) -> None:
        """Move this thread, and so the sandbox that it will start, into another sandbox's network."""
        linux.enter(network, linux.NEW_NETWORK)

    def start(self, launch: dict[str, Any], agent_tree: int | None = None) -> None:
        """Mount the layers and start bubblewrap. Sends the resident shell's socket and the control folder."""
        self._launch = LaunchOptions(**launch)
        self._share = self._sharing.add(is_grader=self._launch.is_grader)
        self._cleanup.callback(self._sharing.remove, self._share)
        if cgroup := self._share.cgroup:
            # It cannot tell processes from files, so `watch` still holds the processes to their own part.
            in_all = self._launch.memory_bytes + self._launch.layer_memory_bytes
            cgroup.limit(int(_CGROUP_HEADROOM * in_all), self._launch.cpus)
        if self._launch.new_network:
            linux.new_network()
        is_on_disk = disk.belongs_on_disk(self._launch, self._sharing, self._store)
        self._layer = self._new_layer(Copies(*self._launch.copies), is_on_disk)
        layers, mounts = [self._layer], self._root(self._layer, "")
        if agent_tree is not None:
            layers.append(shown := self._new_layer(Copies(), is_on_disk))
            transfer.apply(shown, self._area.users, agent_tree)
            mounts += [*self._root(shown, AGENT_ROOT), "--remount-ro", AGENT_ROOT]
        os.mkdir(control := self._area.new_path(), 0o711)
        # An eviction comes while a command is still using its files there.
        self._cleanup.callback(shutil.rmtree, control, ignore_errors=True)
        mounts += ["--proc", "/proc", "--dev", "/dev", "--ro-bind", control, CONTROL]
        for memory in ("/proc/1/mem", "/proc/1/task/1/mem"):  # see `seccomp_filter`
            mounts += ["--ro-bind", "/dev/null", memory]
        mounts += ["--bind", self._layer.shared_memory_path, "/dev/shm", "--remount-ro", "/dev"]
        mounts += self._area.memory_limit(self._launch.memory_bytes)
        calls = linux.seccomp_filter(2 * self._launch.disk_bytes)
        self._process = BubblewrapProcess(self._launch, mounts, self._area.users, cgroup, calls)
        self._cleanup.callback(self.stop)
        for layer in layers:
            layer.detach()
        proc = self._cleanup.enter_context(opened(f"/proc/{self._process.pid}/root/proc", FOLDER))
        self._processes, self._layers = ProcessTable(proc), layers
        self.to_send = [self._process.shell.detach(), os.open(control, FOLDER)]

    def start_spare(self, launch: dict[str, Any]) -> None:
        """Start the sandbox, and keep what `start` sends for `claim`. It is freed unless that comes soon."""
        self.start(launch)
        self._unclaimed, self.to_send = self.to_send, []
        self._cleanup.callback(lambda: list(map(os.close, self._unclaimed)))
        self.expires = time.monotonic() + SPARE_SECONDS

    def claim(self) -> None:
        """Send what `start` would have. Raises `SandboxError` if the spare did not start, or has died."""
        if not self._unclaimed or self._process.has_ended or wait_readable(self._unclaimed[0], 0):
            raise SandboxError("there is no spare sandbox")
        self.to_send, self._unclaimed, self.expires = self._unclaimed, [], math.inf

    def listen(self) -> None:
        """Send a socket that listens on a free port of the sandbox's loopback."""
        self.to_send.append(socket.create_server(("127.0.0.1", 0)).detach())

    def socket_for(self, host: str) -> str | None:
        """Return the loopback address that the sandbox's /etc/hosts gives `host`, or None.

        With an address, it sends an unconnected socket. A socket stays in the network in which it was made,
        so whoever holds this one reaches only what the sandbox does.
        """
        text = Tree(self._layer.root, self._area.users).read("/etc/hosts", MIB)
        if address := loopback_address_of(host, text):
            self.to_send.append(socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET).detach())
        return address

    def put(self, snapshot: int) -> None:
        """Apply a snapshot to the sandbox's files. Raises `BadSnapshot` if it does not go in."""
        transfer.apply(self._layer, self._area.users, snapshot)

    def snapshot(self, selection: dict[str, Any], out: int) -> tuple[list[str], bool]:
        """Write the selected changes to `out` with all processes frozen.

        Returns the snapshot's notes, and whether no process was running that could change the files later.
        """
        most = self._launch.layer_memory_bytes
        if self._on_disk:  # no write fails at the limit, so all is taken unless the sandbox was stopped
            most = (1 if self._is_overfull else 2) * self._launch.disk_bytes
        with self._processes.frozen() if self._processes else nullcontext(()) as running:
            notes = transfer.capture(self._layer, Selection(**selection), most, out)
        return notes, not running

    def kill_command(self, leader: int) -> None:
        """Kill the command whose process id, inside the sandbox, is `leader`."""
        if self._processes:
            self._processes.kill_command(leader)

    def threads(self) -> str:
        """Return the scheduler's times for the sandbox's threads, in the form that `parse_threads` reads."""
        return self._processes.thread_times() if self._processes else ""

    def prioritize(self, has_priority: bool) -> None:
        """Say whether the sandbox is spared from yielding the cores to others."""
        assert self._share
        self._share.has_priority = has_priority

    def was_killed(self) -> bool:
        """Return whether the sandbox was killed from outside."""
        return self._process.was_killed() and not self._exceeded_cgroup()

    def is_overfull(self) -> bool:
        """Return whether the sandbox was stopped because its layer on disk grew far beyond its limit."""
        return self._is_overfull

    def ran_out_of_memory(self) -> bool:
        """Return whether the memory limit has killed a process so far."""
        return self._ran_out_of_memory or self._exceeded_cgroup()

    def stop(self) -> None:
        """Kill every process. The layers stay until the connection closes."""
        self._processes = None
        self._process.close()

    def watch(self) -> float:
        """Enforce the sandbox's limits and its share of the machine. Returns when that is next due."""
        if not (self._share and self._layers):
            return IDLE_INTERVAL
        resident = 0
        if self._processes:
            resident = self._processes.enforce(self._launch.memory_bytes, self._launch.processes)
            self._ran_out_of_memory = self._processes.memory_kills > 0
        if resident:
            self._sharing.balance(self._share, self._process.pid)
        own = min(resident, self._launch.memory_bytes)  # forks count shared pages many times
        self._share.held_bytes = own + sum(layer.used_bytes for layer in self._layers)
        if self._sharing.must_evict(self._share, self._launch.budget_bytes):
            self._evict(Evicted)
        elif self._on_disk:
            self._watch_disk(self._on_disk[0], is_busy=resident > 0)
        return BUSY_INTERVAL if resident else IDLE_INTERVAL

    def _watch_disk(self, folder: disk.DiskFolder, *, is_busy: bool) -> None:
        folder.measure(self._processes.unnamed_bytes if self._processes else lambda: 0, is_busy=is_busy)
        if folder.is_overfull:  # that is the agent's doing, so it is not evicted
            self._is_overfull = True
            self.stop()
            if folder.is_disk_short:
                folder.remove_large_files()
        if folder.must_be_evicted:
            self._evict(DiskFull)

    def _evict(self, reason: type[SandboxError]) -> None:
        self.eviction, self._layers = reason, []
        self._cleanup.close()

    def _exceeded_cgroup(self) -> bool:
        return bool(self._share and self._share.cgroup and self._share.cgroup.ran_out_of_memory())

    def _new_layer(self, copies: Copies, is_on_disk: bool) -> Layer:
        launch, folder = self._launch, None
        if is_on_disk:
            limit = launch.disk_bytes + copies.size
            self._on_disk.append(disk.DiskFolder(launch.disk_folder, limit, self._cleanup))
            folder = self._on_disk[-1].path
        kind = OverlayLayer if launch.overlay else CopyLayer
        size = launch.layer_memory_bytes
        return kind(self._area.new_path(), launch.folders, copies, size, self._cleanup, folder)

    def _root(self, layer: Layer, prefix: str) -> list[str]:
        """Return bubblewrap's flags to mount a layer, and the image's mounts over it, beneath `prefix`."""
        mounts = ["--bind", layer.root_path, prefix or "/"]
        shown = [target for source, target in self._launch.mounts if source]
        closing = []
        for source, target in self._launch.mounts:
            if not source and any(within(inner, target) for inner in shown):
                mounts += ["--tmpfs", prefix + target]
                closing += ["--remount-ro", prefix + target]
            else:
                folder = self._area.show(source) if source else self._area.empty
                mounts += ["--ro-bind", folder, prefix + target]
        return mounts + closing
