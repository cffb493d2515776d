"""Images share their layers in the cache, and the cache stays within its bound."""

import gzip
import os
import subprocess
import sys
import tempfile
from random import Random

import pytest

from gymwright.sandbox import Image, ImageError, SandboxError, SandboxSpec, Selection
from gymwright.sandbox.bubblewrap.backend import Bubblewrap
from gymwright.sandbox.bubblewrap.connection import Supervisor
from gymwright.sandbox.bubblewrap.images import ImageCache
from gymwright.sandbox.cache import Hold, kept, trim_cache
from gymwright.utils.cache import cache_folder
from tests.support.images import hard_link, layer, symlink, system_layer

LOOK = r"""find / \( -path /proc -o -path /dev -o -path /sys -o -path /logs -o -path /etc \) -prune -o \
\( -type d -printf '%p %m %U:%G\n' -o -printf '%p %y %m %U:%G %s %n %T@ %l\n' \) | sort
[ /linked -ef /data/file ] && cat /linked /bin/tool"""
LOWER = {
    "app/emptied/gone": b"",
    "app/gone": b"",
    "app/remade/gone": b"",
    "app/turned/gone": b"",
    "data/": {"mode": 0o2750, "uid": 7, "gid": 8},
    "data/file": b"linked ",
    "old/inner/file": b"1",
    "old/inner/": {"mode": 0o700},
    "old/": {"uid": 9},
    "was-a-file": b"",
    "was-a-folder/gone": b"",
}
UPPER = {
    "app/emptied/new": b"",
    "app/emptied/.wh..wh..opq": b"",
    "app/.wh.gone": b"",
    "app/.wh.remade": b"",
    "app/remade/new": b"",
    "app/turned": symlink("/data"),
    "bin/tool": b"through a link",
    "data/new": b"",
    "linked": hard_link("data/file"),
    "old/inner/": {"mode": 0o711},
    "was-a-file/": {},
    "was-a-folder": b"",
}
LAST = {"app/turned/": {}, "bin/.wh.mkdir": b"", ".wh.never-there": b""}


async def look(backend, name, command=LOOK):
    """Return what a command prints in an image, and the changes that its sandbox reports."""
    async with await backend.start(SandboxSpec(Image(name))) as sandbox:
        result = await sandbox.run(command, output_bytes=2**20)
        assert result.ok, result
        return result.text, (await sandbox.snapshot(Selection(["/"]))).changes()


def unpacked(name):
    """Return how many files of this name the cache has."""
    return len(list(cache_folder("roots").rglob(name)))


async def test_shared_layers_look_like_the_image_unpacked_whole(registry, tmp_path, monkeypatch):
    registry.publish("base", layer(LOWER))
    registry.publish("task", layer(LOWER), gzip.compress(layer(UPPER)), layer(LAST))
    base = await look(Bubblewrap(), "base", "find /app /data /old -printf '%p %m %n\n'")
    seen, changes = await look(Bubblewrap(), "task")
    assert unpacked("bash") == 1 and not changes
    assert "gone" not in seen and "/usr/bin/mkdir" not in seen and seen.endswith("linked through a link")
    assert await look(Bubblewrap(), "base", "find /app /data /old -printf '%p %m %n\n'") == base
    assert await look(Bubblewrap(overlay=False), "task") == (seen, [])
    times = await look(Bubblewrap(), "task", "find /old /old/inner -maxdepth 0 -printf '%Ts '")
    assert times[0] == "1000000 1000000 "

    with tempfile.TemporaryFile() as exported:
        label = (driver := ImageCache(Supervisor.get())).label(Image("task"))
        driver.export(label, exported)
        driver.clear()
        assert not driver.adopt(label, None) and driver.adopt(label, exported)
    pulled = registry.pulled
    assert await look(Bubblewrap(), "task") == (seen, []) and registry.pulled == pulled


async def test_a_base_of_very_many_layers_is_shared(registry):
    sizes = Random(0).sample(range(1, 200), 120)
    base = [layer({f"n/{n}": bytes(512 * size), f"n/.wh.{n - 2}": b""}) for n, size in enumerate(sizes)]
    base.append(layer({"last": b""}))
    for name in "abcd":
        registry.publish(name, *base, layer({"own": name.encode()}), layer({"more": bytes(200_000)}))
        assert (await look(Bubblewrap(), name, "echo /n/*; cat /own"))[0] == f"/n/118 /n/119\n{name}"
    assert unpacked("bash") == 1 and unpacked("last") <= 2


async def test_an_image_cannot_plant_a_layer_under_anothers_digest(registry, tmp_path):
    registry.publish("honest", honest := layer({"word": b"right"}))
    archive = (tmp_path / "registry/honest.tar").read_bytes()
    forged = archive.replace(honest, layer({"word": b"wrong"})).replace(b"amd64", b"arm64")
    (tmp_path / "registry/forged.tar").write_bytes(forged)
    for name, word in {"forged": "wrong", "honest": "right"}.items():
        assert (await look(Bubblewrap(), name, "cat /word"))[0] == word


@pytest.fixture
def bound(monkeypatch):
    """Sets the cache's bound in bytes. An entry may go as soon as nothing holds it."""
    monkeypatch.setattr("gymwright.sandbox.cache.RECENT_SECONDS", -1)
    monkeypatch.setattr("gymwright.sandbox.cache._PAUSE_PER_SCAN", 0)
    return lambda size: monkeypatch.setenv("GYMWRIGHT_CACHE_GB", str(size / 1e9))


async def test_the_image_used_longest_ago_goes_and_is_made_again(registry, bound):
    backend, size = Bubblewrap(), 2_000_000
    bound(len(system_layer()) + 2.7 * size)
    for name in "abc":
        registry.publish(name, layer({f"of-{name}": bytes(size)}))
    for name in "abac":
        await look(backend, name, f"[ -s /of-{name} ]")
    assert [unpacked(f"of-{name}") for name in "abc"] == [1, 0, 1]
    await look(backend, "b", "[ -s /of-b ]")
    assert registry.pulled == [*"abcb"] and [unpacked(f"of-{name}") for name in "abc"] == [0, 1, 1]

    registry.publish("a", layer({"of-a": b"the tag has moved"}))
    with pytest.raises(ImageError, match="a was removed from the full cache, and has changed"):
        await look(backend, "a")


async def test_a_sandboxs_image_stays(registry, bound):
    backend = Bubblewrap()
    bound(0)
    first, second = (Image(registry.publish(name, layer({f"of-{name}": b"a"}))) for name in "ab")
    async with await backend.start(SandboxSpec(first)) as running:
        await backend.prepare(second)
        assert (await running.run("cat /of-a")).text == "a" and not unpacked("of-b")


def entries(*names):
    """Make entries of the cache, all used long ago, and return their paths."""
    paths = [cache_folder(name) for name in names]
    for path in paths:
        with Hold([path]):
            path.mkdir(parents=True)
            (path / "file").write_bytes(b"content")
        os.utime(path, (0, 0))
    return paths


HOLDER = """import pathlib, sys
from gymwright.sandbox.cache import kept
print(kept(pathlib.Path(sys.argv[1])), flush=True); input()"""


def test_all_goes_but_what_a_live_process_holds_or_has_just_used(monkeypatch):
    monkeypatch.setattr("gymwright.sandbox.cache._PAUSE_PER_SCAN", 0)
    monkeypatch.setenv("GYMWRIGHT_CACHE_GB", "0")
    ours, draft, theirs, recent = entries("layers/ours", "layers/ours.partial", "trees/theirs", "rows/recent")
    others = entries("roots/3-0-1/old", "repositories/a.git", "downloads/a", "checks/a.tar", "sent/a")
    with subprocess.Popen([sys.executable, "-c", HOLDER, theirs], stdin=-1, stdout=-1) as holder:
        holder.stdout.readline()
        for path in (kept(ours), theirs):
            os.utime(path, (0, 0))
        recent.touch()
        trim_cache()
        holder.kill()
    assert all(path.exists() for path in (ours, draft, theirs, recent))
    assert not any(path.exists() for path in others)
    entries("layers/new")
    trim_cache()
    assert not list(theirs.parent.iterdir())


def test_a_removal_that_was_cut_short_is_finished(bound, monkeypatch):
    bound(0)
    [entry] = entries("checks/a.tar")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("shutil.rmtree", lambda _: os.kill(os.getpid(), 2))
        trim_cache()
    assert not entry.exists() and list(entry.parent.iterdir())
    bound(1e9)
    [new] = entries("checks/b.tar")
    trim_cache()
    assert list(entry.parent.iterdir()) == [new]


@pytest.mark.parametrize("text", ["20GB", "-1", "nan"])
def test_a_bound_that_is_no_size_is_refused(text, monkeypatch):
    monkeypatch.setenv("GYMWRIGHT_CACHE_GB", text)
    with pytest.raises(SandboxError, match="GYMWRIGHT_CACHE_GB must be a number from 0 up"):
        trim_cache()
