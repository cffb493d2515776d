"""What every sandbox back end must do. Each check is one rule, and raises `AssertionError`."""

import asyncio
import os
import socket
import tempfile
import uuid
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from gymwright.core.errors import ToolError
from gymwright.sandbox import (
    Backend,
    Image,
    Network,
    Sandbox,
    SandboxError,
    SandboxLimits,
    SandboxSpec,
    SandboxWrecked,
    Selection,
    Snapshot,
    get_backend,
)
from gymwright.sandbox.packing import Packer
from gymwright.sandbox.probes import PROBES, SMALL_LIMITS
from gymwright.sandbox.snapshot import OWN_FOLDER
from gymwright.sandbox.spec import MIB

FILES = {
    "keep.txt": "kept",
    "change.txt": "old",
    "gone.txt": "x",
    "lib/a.txt": "a",
    "data/b.txt": "b",
    "moved/c.txt": "c",
    "deep/down/d.txt": "d",
}
_LISTING = (
    "find . -mindepth 1 -printf '%p %y %m %l\\n' | sort; find . -type f -exec cat {} + | fold -w1 | sort"
)


class SandboxFactory:
    """Starts sandboxes that have `FILES` in their work directory, and closes them afterwards."""

    def __init__(self, backend: Backend, image: Image, closing: AsyncExitStack) -> None:
        self._backend, self._image, self._closing = backend, image, closing

    async def start(
        self, agent_tree: Snapshot | None = None, beside: Sandbox | None = None, **fields: Any
    ) -> Sandbox:
        """Start a sandbox. `fields` are those of `SandboxSpec`."""
        spec = SandboxSpec(self._image, **fields)
        return self.keep(await self._backend.start(spec, agent_tree=agent_tree, beside=beside))

    def keep(self, sandbox: Sandbox) -> Sandbox:
        """Close a sandbox when the check ends, and return it."""
        self._closing.push_async_callback(sandbox.close)
        return sandbox


async def output_of(sandbox: Sandbox, command: str) -> str:
    """Run a command that must succeed, and return its output without white space at the ends."""
    result = await sandbox.run(command)
    assert result.ok, f"{command!r} gave {result}"
    return result.text.strip()


async def commands_give_their_output_and_status(factory: SandboxFactory) -> None:
    """Check a command's input, output, exit status, variables and directory."""
    sandbox = await factory.start(env={"GREETING": "it's $HOME\n"})
    result = await sandbox.run(
        'echo -n "$GREETING$ONCE"; echo é > /dev/stderr; cat; exit 3', env={"ONCE": "1"}, stdin=b"\0\xff"
    )
    assert (result.exit_code, result.output) == (3, "it's $HOME\n1é\n".encode() + b"\0\xff"), result
    assert await output_of(sandbox, 'pwd; echo "[$ONCE]"; cat') == f"{sandbox.image.workdir}\n[]"
    sandbox.env.update(GREETING="later", ONCE="always")
    assert (await sandbox.run("echo $GREETING $ONCE", env={"ONCE": "own"})).text == "later own\n"
    assert (await sandbox.run("kill -INT $$")).exit_code == 130
    assert (await sandbox.run("echo 'unclosed")).exit_code == 2
    assert len(await output_of(sandbox, f"echo {'x' * 100_000} | wc -c")) == 6


async def files_are_read_and_written_exactly(factory: SandboxFactory) -> None:
    """Check that binary files survive, and that anything but a small plain file is refused."""
    sandbox = await factory.start()
    content = bytes(range(256)) * 2000
    await sandbox.write_file("-new/it's a file", content)
    assert await sandbox.read_file("-new/it's a file") == content
    await output_of(sandbox, "mkfifo pipe; truncate -s 20M huge")
    for path in ("missing", "lib", "pipe", "huge", "/dev/zero", "a\0b"):
        with suppress(ToolError):
            await sandbox.read_file(path)
            raise AssertionError(f"{path!r} was read")
    with suppress(ToolError):
        await sandbox.write_file("pipe", "x")
        raise AssertionError("a FIFO was written")


async def background_work_lasts_and_stays_out_of_later_output(factory: SandboxFactory) -> None:
    """Check that a timeout kills only its own command, and that background output never shows later."""
    sandbox = await factory.start()
    await output_of(sandbox, "(while :; do echo noise; echo >> ticks; sleep 0.05; done) &")
    overdue = await sandbox.run("echo begun; sleep 4321 | cat", timeout=0.5)
    assert overdue.timed_out and overdue.text == "begun\n", overdue
    assert (
        await output_of(sandbox, "rm ticks; until [ -e ticks ]; do sleep 0.05; done; echo quiet") == "quiet"
    )
    assert not (await sandbox.run("grep -a 'sleep.432[1]' /proc/[0-9]*/cmdline")).ok, (
        "an overdue command lives"
    )


async def nothing_of_the_host_or_a_neighbour_shows(factory: SandboxFactory) -> None:
    """Check that no variable, file or process of this machine or of another sandbox can be seen."""
    secret = os.environ["GYMWRIGHT_CHECK_SECRET"] = uuid.uuid4().hex
    with tempfile.NamedTemporaryFile(prefix=secret) as file:
        try:
            sandbox, neighbour = await factory.start(), await factory.start()
        finally:
            del os.environ["GYMWRIGHT_CHECK_SECRET"]
        await output_of(
            neighbour,
            f"touch {secret} /tmp/{secret} /dev/shm/{secret}; (exec -a {secret} sleep 60) >&- 2>&- &",
        )
        seen = await sandbox.run(
            f"env; ls -A . /tmp /dev/shm {Path(file.name).parent}; cat /proc/[0-9]*/{{environ,cmdline}}"
        )
    assert secret not in seen.text, "a secret shows"
    assert not (await sandbox.run(f"test -e {Path(__file__)} || test -e {Path.cwd()}/.git")).ok, (
        "the project shows"
    )


async def the_limits_hold(factory: SandboxFactory) -> None:
    """Check every limit, and that only the memory limit's kills are reported as such."""
    sandbox = await factory.start(limits=SMALL_LIMITS)
    await sandbox.run("kill -KILL $$")
    assert not await sandbox.ran_out_of_memory(), "another kill was taken for the memory limit's"
    for probe in PROBES:
        assert (diagnostic := await probe(sandbox)).ok, f"{diagnostic.subject}: {diagnostic.detail}"
    await sandbox.stop()
    # With a limit for each process an allocation fails, and nothing is killed.
    if not any(each.subject == "memory cgroup" and not each.ok for each in sandbox.backend.diagnostics()):
        assert await sandbox.ran_out_of_memory(), "the memory limit's kill was not reported"


async def nothing_inside_looks_like_a_failure_outside(factory: SandboxFactory) -> None:
    """Check that destructive commands never raise `SandboxError`, and that their work can be handed over."""
    sandbox = await factory.start(limits=SandboxLimits(command_seconds=3))
    for command in ("kill -KILL -1; kill -KILL 1; kill -STOP 1; kill 0", "rm -rf /*", "true"):
        try:
            await sandbox.run(command)
        except SandboxWrecked:
            break
    grader = factory.keep(await sandbox.hand_over())
    assert not (await grader.run("test -e keep.txt")).ok, "the end state was lost"


async def a_stopped_sandbox_runs_nothing(factory: SandboxFactory) -> None:
    """Check that `stop` kills detached processes too, and that no command runs after it."""
    sandbox = await factory.start()
    await output_of(
        sandbox, "setsid bash -c 'while :; do echo >> ticks; sleep 0.01; done' >&- 2>&- & sleep 0.1"
    )
    await sandbox.stop()
    path = f"{sandbox.image.workdir}/ticks"
    first = (await sandbox.snapshot()).read(path)
    await asyncio.sleep(0.2)
    assert first and (await sandbox.snapshot()).read(path) == first, "a process outlived the stop"
    with suppress(SandboxError):
        await sandbox.run("true")
        raise AssertionError("a command ran after the stop")


async def the_hand_over_is_faithful_and_no_wider(factory: SandboxFactory) -> None:
    """Check that a grader gets every kind of change in the work directory, and none from outside it."""
    sandbox = await factory.start()
    await output_of(
        sandbox,
        """echo new > change.txt; rm gone.txt; rm -r lib; echo file > lib; rm -r data; mkdir data empty
        echo n > data/n.txt; mv moved there; echo w > .wh.keep.txt; echo s > $'odd \\xff\\nname'
        chmod 500 change.txt; ln -s data/n.txt near; ln -s /bin/sh far; ln change.txt twin
        echo out > /tmp/outside""",
    )
    before = await output_of(sandbox, _LISTING)
    grader = factory.keep(await sandbox.hand_over())
    assert (after := await output_of(grader, _LISTING)) == before, f"{before} became {after}"
    assert not (await grader.run("test -e /tmp/outside")).ok, "a file outside the work directory crossed"
    assert f"{sandbox.image.workdir}/keep.txt" not in (await sandbox.snapshot()).changes(), (
        "it holds unchanged files"
    )


async def the_hand_over_of_everything_keeps_what_ordinary_work_needs(factory: SandboxFactory) -> None:
    """Check that modes, owners, times, links and /etc/hosts cross, and that set-user-id gives no rights."""
    sandbox, everything = await factory.start(), Selection(["/"], hidden=())
    with Packer() as packer:
        packer.files({f"{OWN_FOLDER}/note": "ours"})
    await sandbox.put(packer.snapshot)
    await output_of(
        sandbox,
        f"""set -e; grep -q ours {OWN_FOLDER}/note; mkdir -p /made/scripts; cd /made
        cp /usr/bin/id setuid; chmod 4755 setuid; mkdir -m 3775 shared; ln setuid twin
        ln -s scripts/../setuid round; ln -s .. up; ln -s /dev/stdout out; ln -s /proc/self/fd/2 err
        ln -s /dev/null null; chown -h nobody up; touch -d @1500000000.123456789 exact
        echo '127.0.0.9 named' >> /etc/hosts""",
    )
    if sandbox.backend.name == "podman":  # whose `cp` rounds times up to the microsecond
        await output_of(sandbox, "touch -h -d @1500000000.123456 /made/*")
    look = "find /made ! -type d -printf '%p %m %u %n %T@ %l\\n' | sort; stat -c %a /made/shared"
    look += "; grep named /etc/hosts"
    before = await output_of(sandbox, look)
    grader = factory.keep(await sandbox.hand_over(everything))
    assert (after := await output_of(grader, look)) == before, f"{before} became {after}"
    assert not (await grader.run(f"test -e {OWN_FOLDER}")).ok, "our own folder crossed"
    assert (await grader.run("/made/setuid -un", user="nobody")).text == "nobody\n", "a set-user-id bit works"


async def an_images_folders_can_be_renamed(factory: SandboxFactory) -> None:
    """Check that an image's folders are renamed without a copy, and that the grader sees the result."""
    sandbox = await factory.start()
    assert not (await sandbox.snapshot(Selection(["/"]))).changes(), "an untouched sandbox has changes"
    inode = await output_of(sandbox, "stat -c %i deep/down/d.txt")
    await output_of(sandbox, "mv deep higher; mv lib swap; mv data lib; mv swap data; mv higher/down moved")
    assert await output_of(sandbox, "stat -c %i moved/down/d.txt") == inode, "mv had to copy the folder"
    before = await output_of(sandbox, _LISTING)
    grader = factory.keep(await sandbox.hand_over())
    assert (after := await output_of(grader, _LISTING)) == before, f"{before} became {after}"


async def a_lone_change_deep_in_the_tree_is_found(factory: SandboxFactory) -> None:
    """Check that a change is found when it keeps the file's size, and nothing around it has changed."""
    sandbox = await factory.start()
    await output_of(sandbox, "echo -n D > deep/down/d.txt")
    path = f"{sandbox.image.workdir}/deep/down/d.txt"
    assert (await sandbox.snapshot()).read(path) == b"D", "the change was lost"


async def a_hostile_end_state_is_made_harmless(factory: SandboxFactory) -> None:
    """Check that links to hidden paths, special files and oversized or deep trees are left out."""
    sandbox = await factory.start(limits=SandboxLimits(disk_mb=16))
    await output_of(
        sandbox,
        """echo fine > good; mkdir -m 000 closed; mkfifo pipe
        mknod device c 1 5 2> /dev/null; ln -s /tests/expected answer; ln -s / top; ln -s loop loop
        ln -s top/tests/expected chain; ln -s /var/run/../tests aside; ln -s /dev/stdin input
        ln -s /.gymwright own
        ln -s ../../proc/self/root/tests detour; ln -s /tmp t; ln -s t/../tests climb
        for n in 1 2 3; do truncate -s 11M sparse$n; done; mkdir -p $(printf 'd/%.0s' {1..300})""",
    )
    grader = factory.keep(await sandbox.hand_over())
    found = set((await output_of(grader, "ls")).split())
    assert {"good", "closed", "sparse1", "t", "top", "loop"} <= found, found
    assert not found & {"answer", "chain", "aside", "input", "own", "detour", "climb"}, found
    assert not found & {"pipe", "device", "sparse3"}, found
    assert await output_of(grader, "find d | wc -l") == "63"
    assert any("answer" in note for note in (await sandbox.snapshot()).notes), (
        "what was left out is not named"
    )


async def a_snapshot_of_a_live_sandbox_is_of_one_moment(factory: SandboxFactory) -> None:
    """Check that processes are frozen during a snapshot, and go on after it."""
    sandbox = await factory.start()
    await output_of(sandbox, "(while :; do echo >> a; echo >> z; done) >&- 2>&- & head -c 3M /dev/zero > m")
    await output_of(
        sandbox, "until [[ -s z ]]; do sleep 0.01; done"
    )  # a busy machine may not have run it yet
    snapshot, workdir = await sandbox.snapshot(), sandbox.image.workdir
    first, last = (len(snapshot.read(f"{workdir}/{name}") or b"") for name in "az")
    assert first and first - last in (0, 1), f"{first} and {last} lines were written"
    await output_of(sandbox, "rm a; until [ -e a ]; do sleep 0.01; done")


async def the_whole_tree_can_be_shown_read_only(factory: SandboxFactory) -> None:
    """Check that a grader can have the agent's tree at `AGENT_ROOT`, read-only and without hidden paths."""
    sandbox = await factory.start()
    await output_of(
        sandbox,
        "echo set > /etc/setting; ln -s /etc/setting link; rm gone.txt; mkdir /tests; echo x > /tests/t",
    )
    await sandbox.stop()
    grader = await factory.start(await sandbox.snapshot(Selection(["/"], movable=True)))
    assert (
        await output_of(
            grader, 'cd "$AGENT_ROOT$PWD"; cat link keep.txt; test ! -e gone.txt -a ! -e /agent/tests'
        )
        == "set\nkept"
    )
    assert not (await grader.run("test -e /etc/setting || touch /agent/etc/other")).ok


async def only_what_the_rule_allows_is_reached(factory: SandboxFactory) -> None:
    """Check that this machine is reached only through the proxy, and only at an address on the list."""

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.write(b"HTTP/1.0 200 OK\r\n\r\n" + b"." * 300_000 + await reader.readline())
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1") as server:
        port = server.sockets[0].getsockname()[1]
        closed, listed = (
            await factory.start(),
            await factory.start(network=Network("allowlist", ["127.0.0.1"])),
        )
        for sandbox in (closed, listed):
            assert not (await sandbox.run(f"exec 3<> /dev/tcp/127.0.0.1/{port}")).ok, (
                "the host was reached directly"
            )
        ask = "exec 3<> /dev/tcp/127.0.0.1/${http_proxy##*:}; printf '%s HTTP/1.1\\r\\n\\r\\n'"
        assert (await output_of(listed, f"{ask} 'GET http://127.0.0.1:{port}/a?b' >&3; cat <&3")).endswith(
            "GET /a?b HTTP/1.1"
        )
        assert (
            await output_of(listed, f"{ask} 'CONNECT 127.0.0.1:{port}' >&3; echo in >&3; cat <&3")
        ).endswith(".in")
        assert "403" in await output_of(listed, f"{ask} 'CONNECT localhost:{port}' >&3; cat <&3")
        assert listed.refused == [f"localhost:{port}"], listed.refused


async def sandboxes_beside_one_another_share_only_a_network(factory: SandboxFactory) -> None:
    """Check that sandboxes started with `beside` share their ports, and no file or process."""

    def greet(connection: socket.socket) -> None:
        with connection:
            connection.sendall(b"hello")

    first = await factory.start()
    second = await factory.start(beside=first)
    ports = [await sandbox.listen(greet) for sandbox in (first, second)]
    call = "cat < /dev/tcp/$HOSTNAME/{}".format
    assert await output_of(first, call(ports[1])) == await output_of(second, call(ports[0])) == "hello"
    mark = uuid.uuid4().hex
    leave = f"tee -a mark /dev/shm/mark /etc/hosts /etc/resolv.conf <<< {mark}; (exec -a {mark} sleep 60) &"
    look = "cat mark /dev/shm/mark /etc/hosts /etc/resolv.conf /proc/[0-9]*/cmdline"
    await output_of(first, leave)
    assert mark not in (await second.run(look)).text, "a file or a process is shared"
    await first.stop()
    third = await factory.start(beside=second)
    await second.run("kill -KILL -1")
    await output_of(second, "true")
    assert await output_of(third, call(ports[1])) == "hello", "the port did not outlast a kill"


async def a_stalled_download_holds_up_no_other(factory: SandboxFactory) -> None:
    """Check that a connection which is never read does not block another."""
    size, sending = 100 * MIB, list[asyncio.Task[None]]()

    async def send(connection: socket.socket) -> None:
        with connection, suppress(OSError):
            connection.setblocking(False)
            for _ in range(size // MIB):
                await asyncio.get_running_loop().sock_sendall(connection, bytes(MIB))

    sandbox = await factory.start()
    port = await sandbox.listen(lambda connection: sending.append(asyncio.create_task(send(connection))))
    address = f"/dev/tcp/127.0.0.1/{port}"
    assert await output_of(sandbox, f"exec 3< {address}; wc -c < {address}") == str(size)
    await asyncio.wait_for(asyncio.gather(*sending), 60)  # the stalled one hears that its client has gone


async def another_user_has_only_its_own_rights(factory: SandboxFactory) -> None:
    """Check that a command for another user obeys permissions, and that owners reach the grader."""
    sandbox = await factory.start()
    await output_of(sandbox, "echo secret > private; chmod 600 private; mkdir theirs; chown nobody theirs")
    result = await sandbox.run("id -un; touch theirs/mine; cat private", user="nobody")
    assert result.text.startswith("nobody\n") and "secret" not in result.text and not result.ok, result
    grader = factory.keep(await sandbox.hand_over())
    assert await output_of(grader, "stat -c %U theirs/mine private") == "nobody\nroot"


SandboxCheck = Callable[[SandboxFactory], Awaitable[None]]
SANDBOX_CHECKS: list[SandboxCheck] = [
    commands_give_their_output_and_status,
    files_are_read_and_written_exactly,
    background_work_lasts_and_stays_out_of_later_output,
    nothing_of_the_host_or_a_neighbour_shows,
    the_limits_hold,
    nothing_inside_looks_like_a_failure_outside,
    a_stopped_sandbox_runs_nothing,
    the_hand_over_is_faithful_and_no_wider,
    the_hand_over_of_everything_keeps_what_ordinary_work_needs,
    an_images_folders_can_be_renamed,
    a_lone_change_deep_in_the_tree_is_found,
    a_hostile_end_state_is_made_harmless,
    a_snapshot_of_a_live_sandbox_is_of_one_moment,
    the_whole_tree_can_be_shown_read_only,
    only_what_the_rule_allows_is_reached,
    sandboxes_beside_one_another_share_only_a_network,
    a_stalled_download_holds_up_no_other,
    another_user_has_only_its_own_rights,
]


async def check_backend(
    backend: Backend | str, image: Image | None = None, checks: list[SandboxCheck] = SANDBOX_CHECKS
) -> None:
    """Run the checks on a back end, given as for `get_backend`. Raises `AssertionError` at the first failure.

    The image needs bash, coreutils, findutils and a user called nobody.
    """
    backend = get_backend(backend)
    with tempfile.TemporaryDirectory() as folder:
        for name, text in FILES.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_text(text)
        for check in checks:
            async with AsyncExitStack() as closing:
                try:
                    await check(SandboxFactory(backend, replace(image or Image(), files=folder), closing))
                except AssertionError as failure:
                    raise AssertionError(f"{backend.name} fails {check.__name__}: {failure}") from failure
