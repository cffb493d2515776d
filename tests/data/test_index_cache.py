"""A large file's rows are read once, and again whenever it changes."""

import os

import pytest

from gymwright import load
from gymwright.tasks import index_cache
from gymwright.tasks.data import index
from gymwright.utils.cache import cache_folder


@pytest.fixture
def reads(monkeypatch):
    monkeypatch.setattr(index, "MIN_CACHED_BYTES", 0)
    monkeypatch.setattr(index_cache, "SETTLED_NS", 0)
    seen, real = [], index.Index._build
    monkeypatch.setattr(index.Index, "_build", lambda self: seen.append(real(self)))
    return seen


async def paid_for(answer, target):
    async with load(target) as gym, gym.open("train", 0) as episode:
        return (await episode.finish(answer)).reward, gym.info.digest


async def test_the_cache_follows_the_file_and_the_settings(reads, tmp_path, caplog):
    (file := tmp_path / "sums.csv").write_text("question,answer,other\nOne and one?,2,7\nBlank?,,7\n")
    first = await paid_for("2", file)
    assert await paid_for("2", file) == first and first[0] == len(reads) == 1
    assert caplog.text.count("1 left out") == 2
    assert (await paid_for("7", f"{file}#answer=other"))[0] == 1
    before = file.stat()
    file.write_text(file.read_text().replace(",2,", ",3,"))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))  # as `cp -p` would
    assert (await paid_for("3", file))[0] == 1 and len(reads) == 3
    for saved in cache_folder("indexes").iterdir():
        saved.write_bytes(saved.read_bytes()[:-20])
    assert (await paid_for("3", file))[0] == 1 and len(reads) == 4
