"""The short cuts for tar headers give what `tarfile` does."""

import io
import tarfile
from random import Random

import pytest

from gymwright.sandbox import BadSnapshot, Snapshot
from gymwright.sandbox.archive import ArchiveWriter

FIELDS = "name type mode uid gid size mtime linkname uname pax_headers offset offset_data".split()


def random_entry(random):
    def mostly(usual, *others):
        return random.choice([usual] * 12 + [*others])

    length = random.choice([1, 20, 91, 92, 99, 100, 101, 480, 600, 990])
    entry = tarfile.TarInfo(
        mostly("a", "é", "\udcff", "a\n13 uid=1234\n", " ", "~/") + "n" * (length - 1) + "z"
    )
    entry.type = random.choice([tarfile.REGTYPE, tarfile.REGTYPE, tarfile.DIRTYPE, mostly(b"0", b"2", b"3")])
    entry.linkname = "to" * entry.issym()
    entry.size = entry.isreg() * random.choice([0, 1, 511, 512, 513, 9000])
    entry.mode, entry.uid, entry.gid = random.randrange(0o10000), mostly(0, 8**7 - 1, 8**7), mostly(7, 2**31)
    entry.mtime, entry.uname = mostly(1_800_000_000, 0, 8**11, -1, 1.5), mostly("", "root")
    entry.pax_headers = random.choice([{}, {"mtime": "1800000000.000000001"}]) | mostly(
        {}, {"SCHILY.xattr.a": "b"}
    )
    return entry, random.randbytes(entry.size)


@pytest.mark.parametrize("seed", range(5))
def test_archives_are_written_and_read_as_by_tarfile(seed):
    random, snapshot, theirs = Random(seed), Snapshot(), io.BytesIO()
    entries = [random_entry(random) for _ in range(300)]
    with ArchiveWriter(snapshot.file) as ours, tarfile.open(fileobj=theirs, mode="w") as out:
        offsets = [ours.add(entry, io.BytesIO(content)) for entry, content in entries]
        for entry, content in entries:
            out.addfile(entry, io.BytesIO(content))
    snapshot.file.seek(0)
    assert snapshot.file.read() == theirs.getvalue()

    def contents(archive):
        return [
            ([getattr(entry, name) for name in FIELDS], entry.isreg() and archive.extractfile(entry).read())
            for entry in archive
        ]

    with snapshot.open() as read, tarfile.open(fileobj=io.BytesIO(theirs.getvalue())) as expected:
        assert contents(read) == contents(expected)
        assert [entry.offset_data for entry in read.getmembers()] == offsets


def test_a_changed_byte_of_a_header_is_damage():
    entry, whole = tarfile.TarInfo("file"), io.BytesIO()
    entry.pax_headers = {"mtime": "1.5"}
    with ArchiveWriter(whole) as writer:
        start = writer.add(tarfile.TarInfo("first"))
        writer.add(entry)
    for place in [*range(start, start + 148), *range(start + 1024, start + 1024 + 148), start + 1500]:
        damaged, snapshot = bytearray(whole.getvalue()), Snapshot()
        damaged[place] ^= 1
        snapshot.file.write(damaged)
        snapshot.file.flush()
        with pytest.raises(BadSnapshot):
            snapshot.open()


def test_content_that_is_too_short_is_an_error():
    entry = tarfile.TarInfo("file")
    entry.size = 5
    with pytest.raises(OSError, match="shorter"):
        ArchiveWriter(io.BytesIO()).add(entry, io.BytesIO(b"four"))
