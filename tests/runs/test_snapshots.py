"""Large snapshots, whose files are stored once."""

from random import Random

import pytest

from gymwright.core.secrets import Redactor
from gymwright.runs.snapshots import SPLIT_BYTES, Snapshots
from gymwright.sandbox import BadSnapshot
from gymwright.sandbox.packing import Packer


def packed(files):
    with Packer() as packer:
        packer.files(files, 0o644)
    return packer.snapshot


def library(seed=0):
    random = Random(seed)
    sizes = [0, 1, 511, 512, 513, SPLIT_BYTES, 2**20 + 1, *(random.randrange(8000) for _ in range(600))]
    return {
        f"/app/lib/{'deep/' * (number % 30)}{number}": random.randbytes(size)
        for number, size in enumerate(sizes)
    }


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.gz"))


def test_rollouts_share_their_files_and_each_comes_back_whole(tmp_path):
    store, files, random, sizes = Snapshots(tmp_path), library(), Random(1), []
    for number in range(8):
        own = {random.choice(list(files)[7:]): b"edited", "/app/answer": b"%d" % number}
        shuffled = dict(random.sample(list((files | own).items()), len(files) + 1))
        digest = store.put(packed(shuffled), Redactor(), set())
        with (stored := store.get(digest)).open() as archive:
            assert {f"/{entry.name}": archive.extractfile(entry).read() for entry in archive} == shuffled
        assert len(stored.changes()) == 608
        sizes.append(size_of(tmp_path))
    assert sizes[-1] < 1.6 * sizes[0]


def test_a_sweep_keeps_the_packs_that_are_still_named_and_a_lost_one_is_an_error(tmp_path):
    store = Snapshots(tmp_path)
    kept = store.put(packed(library()), Redactor(), set())
    alone = size_of(tmp_path)
    store.put(
        packed(library() | {f"/other{name}": text for name, text in library(1).items()}), Redactor(), set()
    )
    store.keep_only(lambda: [kept])
    assert size_of(tmp_path) == alone and len(store.get(kept).changes()) == 607
    next(tmp_path.rglob("*.pack.gz")).unlink()
    with pytest.raises(BadSnapshot, match="cannot be read"):
        store.get(kept)
