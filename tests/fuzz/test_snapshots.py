"""A damaged or odd archive is refused or read safely, and nothing is written outside its place."""

import gzip
import io
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gymwright.core.secrets import Redactor
from gymwright.runs.snapshots import Snapshots
from gymwright.sandbox import SandboxSpec, Selection, Snapshot, get_backend
from gymwright.sandbox.bubblewrap.supervisor.tree import FOLDER, Tree, opened
from gymwright.sandbox.engine.snapshots import split_for_cp
from gymwright.sandbox.errors import BadSnapshot
from gymwright.sandbox.originals import Contents
from gymwright.sandbox.snapshot import SnapshotWriter
from tests.support.fuzzing import assert_one_line, damaged, fuzz

FILE, DIRECTORY, LINK, HARD_LINK = tarfile.REGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE
KINDS = [FILE, DIRECTORY, LINK, HARD_LINK, tarfile.CHRTYPE, tarfile.FIFOTYPE]
HEADER_KINDS = [tarfile.XHDTYPE, tarfile.XGLTYPE, tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_SPARSE, b"?"]
FILES = {"app/a": b"first", f"app/{'long' * 40}": b"x" * 600, "app/é": b"last"}


def header(name, kind=FILE, linkname="", **fields):
    entry = tarfile.TarInfo(name)
    entry.type, entry.linkname = kind, linkname
    for field, value in fields.items():
        setattr(entry, field, value)
    return entry


def member(name, kind=FILE, linkname="", content=b"", **fields):
    """Its header need not be true."""
    entry = header(name, kind, linkname, **{"size": len(content), **fields})
    form = tarfile.GNU_FORMAT if "size" in fields else tarfile.PAX_FORMAT
    return entry.tobuf(form) + content + bytes(-len(content) % tarfile.BLOCKSIZE)


def tar(*members):
    return b"".join(members) + bytes(2 * tarfile.BLOCKSIZE)


GOOD = tar(*(member(name, content=content) for name, content in FILES.items()))


def snapshot_of(content):
    snapshot = Snapshot()
    snapshot.file.write(content)
    snapshot.file.flush()
    return snapshot


def contents(snapshot):
    return {path[1:]: snapshot.read(path) for path in snapshot.changes()}


def read_every_way(content, folder):
    """Its files, or None if it is refused. What one reader takes, all must."""
    snapshot, redactor = snapshot_of(content), Redactor({"token": "first"})
    try:
        snapshot.changes()
    except BadSnapshot as refusal:
        assert_one_line(refusal)
        return None
    found, store = contents(snapshot), Snapshots(folder)
    restored = store.get(store.put(snapshot, redactor, set()), redactor)
    assert Contents(restored).entries == Contents(snapshot).entries
    for line in split_for_cp(snapshot, io.BytesIO(), "/place").listing:  # what an engine is told to clear
        assert ".." not in line[:-1].split("/") and line.count("\0") == 1
    return found


def paths(*parts):
    return st.lists(st.sampled_from(parts), min_size=1, max_size=3).map("/".join)


odd_names = st.sampled_from(["a", "b"]) | paths("a", "b", "a", "b", ".", "..", "", "\udcff", "é\0", "x" * 120)
pax_keys = st.sampled_from("size mtime uid path linkpath hdrcharset GNU.sparse.map GNU.sparse.size".split())
pax_values = st.sampled_from(["", "a", "-1", "-512", "nan", "1e99", "9" * 30, "0,1", "\0"])
odd_fields = {
    "size": st.sampled_from([-512, -1024, -1, 1, 513, 2**40, 2**70]),
    "mtime": st.sampled_from([-1, 2**70]),
    "uid": st.sampled_from([-5, 2**40]),
    "mode": st.just(0o7777),
    "pax_headers": st.dictionaries(pax_keys, pax_values, min_size=1, max_size=2),
}


@st.composite
def odd_members(draw):
    kind = draw(st.sampled_from(KINDS) | st.sampled_from([FILE, *HEADER_KINDS]))
    odd = {
        name: draw(odd_fields[name]) for name in draw(st.lists(st.sampled_from(list(odd_fields)), max_size=1))
    }
    content = draw(st.binary(max_size=4)) if kind in (FILE, *HEADER_KINDS) else b""
    return member(draw(odd_names), kind, draw(odd_names), content, **odd)


@fuzz(120)
@given(st.lists(odd_members(), min_size=1, max_size=4).map(lambda members: tar(*members)))
def test_an_odd_archive_is_refused_or_suits_every_reader(tmp_path, content):
    read_every_way(content, tmp_path)


@fuzz(100)
@given(damaged(st.just(GOOD)))
def test_a_damaged_archive_never_loses_files_quietly(tmp_path, content):
    found = read_every_way(content, tmp_path)
    assert found is None or len(found) == len(FILES)


REFUSED = {
    "empty": b"",
    "cut between two files": GOOD[:1024],
    "cut within a file": member("a", content=b"x" * 600)[:700],
    "a later header is damaged": tar(member("a"), b"?" + member("b")[1:]),
    "a later header is wiped": tar(member("a"), bytes(512), member("b")),
    "a size leads back to its own header": tar(member("a"), member("b", size=-512)),
    "a header is larger than memory": tar(member("a", tarfile.XHDTYPE, size=2**50)),
    "a hard link to nothing": tar(member("a", HARD_LINK, "b")),
    "a hard link to a loop": tar(member("a", LINK, "a"), member("b", HARD_LINK, "a")),
    "a name climbs": tar(member("../a")),
    "a name holds a null": tar(member("é\0a")),
    "a time is no number": tar(member("a", pax_headers={"mtime": "nan"})),
}


@pytest.mark.parametrize("how", REFUSED)
def test_what_is_refused(tmp_path, how):
    assert read_every_way(REFUSED[how], tmp_path) is None


async def test_a_sandbox_refuses_the_same_and_takes_none_of_it(sandboxed):
    backend, spec = get_backend("bubblewrap"), SandboxSpec()
    async with await backend.start(spec, await backend.prepare(spec.image)) as sandbox:
        for content in REFUSED.values():
            with pytest.raises(BadSnapshot):
                await sandbox.put(snapshot_of(content))
        assert (await sandbox.run("test ! -e /a")).ok


@fuzz(60)
@given(st.data())
def test_a_stored_snapshot_comes_back_whole_or_not_at_all(data):
    with tempfile.TemporaryDirectory() as folder:
        store = Snapshots(Path(folder))
        digest = store.put(snapshot_of(GOOD), Redactor(), set())
        [file] = Path(folder).rglob("*.gz")
        packed = st.just(file.read_bytes())
        file.write_bytes(data.draw(damaged(packed) | damaged(st.just(GOOD)).map(gzip.compress)))
        with suppress(BadSnapshot):
            assert contents(store.get(digest)) == FILES


@pytest.mark.parametrize("content", [b"", gzip.compress(tar(member("another")))], ids=["emptied", "swapped"])
def test_a_stored_snapshot_must_have_its_digest(tmp_path, content):
    digest = (store := Snapshots(tmp_path)).put(snapshot_of(GOOD), Redactor(), set())
    next(tmp_path.rglob("*.gz")).write_bytes(content)
    with pytest.raises(BadSnapshot):
        store.get(digest)


OUTSIDE = "<outside>"  # stands for the absolute path of a folder of the test's own
ways_out = st.sampled_from([OUTSIDE, f"{OUTSIDE}/kept", "../outside", "../outside/kept", "..", "a/kept", "a"])
ways_out |= paths("a", "b", "..", "outside", "kept")


@fuzz(120)
@given(st.lists(st.tuples(ways_out, st.sampled_from([*KINDS, LINK]), ways_out), min_size=1, max_size=6))
@example([("a", LINK, OUTSIDE), ("a/kept", FILE, "")])
@example([("a", LINK, "../outside"), ("a", DIRECTORY, ""), ("../outside/kept", tarfile.CHRTYPE, "")])
@example([("a", LINK, f"{OUTSIDE}/kept"), ("b", HARD_LINK, "a"), ("b", FILE, "")])
def test_nothing_is_written_outside_the_root(entries):
    """With no check before it, as an image's layers are unpacked."""
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, *"deep", "root")
        root.mkdir(parents=True)
        (outside := root.with_name("outside")).mkdir()
        (outside / "kept").write_text("kept")

        def surroundings():
            others = (path for path in Path(scratch).rglob("*") if not path.is_relative_to(root))
            return {p: ((s := p.lstat()).st_mode, s.st_nlink, s.st_size, s.st_mtime_ns) for p in others}

        before = surroundings()
        with opened(str(root), FOLDER) as descriptor:
            for name, kind, target in entries:
                name, target = (path.replace(OUTSIDE, str(outside)) for path in (name, target))
                content = tar(member(name, kind, target, b"written" * (kind == FILE)))
                with tarfile.open(fileobj=io.BytesIO(content)) as archive, suppress(OSError):
                    Tree(descriptor, 1).apply(archive)
        assert surroundings() == before


left_paths = paths("app", "app", "tests", "logs", "verifier", "\udcff", "a\nb", "x" * 120).map("/{}".format)
left = st.tuples(
    st.sampled_from(KINDS),
    left_paths | paths("..", "app", "tests", "."),
    st.sampled_from([0, -1, 0.5, 2**62]),
)


@fuzz(80)
@given(st.dictionaries(left_paths, left, max_size=6))
@example({"/app": (FILE, "", 0), "/app/b": (HARD_LINK, "/app", 0)})
def test_whatever_an_agent_leaves_is_written_readably(tmp_path, found):
    snapshot, files = Snapshot(), {}
    writer = SnapshotWriter(snapshot.file, selection := Selection(["/"]), 2**20)
    for path, (kind, target, time) in found.items():
        content = repr(path).encode()
        entry = header("", kind, target, mtime=time, mode=0o7777, size=len(content))
        if writer.add(path, entry, io.BytesIO(content) if kind == FILE else None) and kind in (
            FILE,
            HARD_LINK,
        ):
            files[path[1:]] = content if kind == FILE else files[target[1:]]
    writer.close()
    snapshot.file.seek(0)
    read = read_every_way(snapshot.file.read(), tmp_path)
    assert {name: content for name, content in read.items() if content} == files
    assert all(selection.takes(f"/{name}") for name in read)
