"""Work of many files is handed over whole, read once, and not held twice."""

import pytest

from gymwright import load
from gymwright.sandbox import BadSnapshot, SandboxError, SandboxLimits, SandboxSpec, Snapshot, start_sandbox
from gymwright.sandbox.bubblewrap.supervisor.transfer import MANY_ENTRIES
from gymwright.sandbox.originals import MAX_LISTED, Contents, originals
from gymwright.sandbox.packing import Packer
from tests.support.tasks import write_task

pytestmark = pytest.mark.usefixtures("sandboxed")

COUNT = max(MANY_ENTRIES, MAX_LISTED) + 100
MANY = f"mkdir -p new/in; for n in {{1..{COUNT}}}; do echo $n > new/in/$n; done; head -c 15M /dev/zero > big"


async def test_many_files_are_handed_over_and_known_to_be_new():
    async with await start_sandbox() as sandbox:
        assert (await sandbox.run(f"{MANY}; ln -s /tests link")).ok
        snapshot = await sandbox.snapshot()
        assert len(snapshot.changes()) == COUNT + 2 and "/app/link" in snapshot.notes[0]
        assert not Contents(await originals(sandbox, [], snapshot)).entries
        async with await sandbox.hand_over() as grader:
            total = await grader.run("echo $(( $(cat new/in/* | paste -sd+) )); mv new old && ls")
        assert total.text.split() == [str(COUNT * (COUNT + 1) // 2), "big", "old"]
    async with await start_sandbox(SandboxSpec(limits=SandboxLimits(disk_mb=4))) as small:
        with pytest.raises(BadSnapshot, match="No space left"):
            await small.put(snapshot)


async def test_a_snapshot_is_taken_again_only_if_the_files_can_have_changed():
    async with await start_sandbox() as sandbox:
        await sandbox.run("touch a")
        first = await sandbox.snapshot()
        assert await sandbox.snapshot() is first
        with Packer() as packer:
            packer.files({"/app/b": ""})
        await sandbox.put(packer.snapshot)
        assert (await sandbox.snapshot()).changes() == ["/app/a", "/app/b"]
        await sandbox.run("(sleep 0.3; touch c) > /dev/null 2>&1 &")
        for _ in range(100_000):
            if "/app/c" in (snapshot := await sandbox.snapshot()).changes():
                break
        assert snapshot.changes() == ["/app/a", "/app/b", "/app/c"]


async def test_the_agents_files_are_freed_before_grading_and_can_still_be_stored(tmp_path):
    async with load(write_task(tmp_path / "task")) as gym, gym.open("train", 0) as episode:
        await episode.call("bash", {"command": "echo 42 > answer"})
        assert (await episode.finish()).reward == 1
        assert (await episode.workspace.save()).read("/app/answer") == b"42\n"
        with pytest.raises(SandboxError, match="closed"):
            await episode.workspace.sandbox.put(Snapshot.empty())
