"""What the files that an agent changed were before. A snapshot alone holds only what they became."""

import asyncio
import io
import tarfile
import threading
from collections import OrderedDict
from collections.abc import Sequence

from gymwright.sandbox.protocol import Sandbox
from gymwright.sandbox.snapshot import Selection, Snapshot

MAX_FILES = 200
MAX_FILE_BYTES = 256 * 1024
MAX_REMEMBERED = 1024

_remembered: OrderedDict[tuple[str, str], bytes | None] = OrderedDict()
"""By image and path, so that a task's rollouts start one more sandbox between them."""
_remembering = threading.Lock()


async def originals(sandbox: Sandbox, start: Snapshot, end: Snapshot) -> Snapshot:
    """`start` is from after set-up. A file that is too large to compare is left out."""
    before, after = await asyncio.gather(
        asyncio.to_thread(small_files, start), asyncio.to_thread(small_files, end)
    )
    set_up = set(await asyncio.to_thread(start.changes))
    from_image = await _in_image(sandbox, [path for path in after if path not in set_up][:MAX_FILES])
    return await asyncio.to_thread(_packed, {**from_image, **before})


def small_files(snapshot: Snapshot) -> dict[str, bytes]:
    """By path."""
    with snapshot.open() as archive:
        files = (entry for entry in archive if entry.isreg() and entry.size <= MAX_FILE_BYTES)
        readers = ((entry, archive.extractfile(entry)) for entry in files)
        return {
            f"/{entry.name}": file.read()
            for _, (entry, file) in zip(range(10 * MAX_FILES), readers, strict=False)
            if file
        }


async def _in_image(sandbox: Sandbox, paths: Sequence[str]) -> dict[str, bytes]:
    image = repr(sandbox.image.handle)
    with _remembering:
        known = {path: _remembered[image, path] for path in paths if (image, path) in _remembered}
    if unknown := [path for path in paths if path not in known and path.isprintable()]:
        async with await sandbox.backend.start(sandbox.spec, sandbox.image) as fresh:
            found = await asyncio.to_thread(small_files, await fresh.snapshot(Selection(unknown, whole=True)))
        known |= {path: found.get(path) for path in unknown}
        with _remembering:
            _remembered.update({(image, path): known[path] for path in unknown})
            while len(_remembered) > MAX_REMEMBERED:
                _remembered.popitem(last=False)
    return {path: content for path, content in known.items() if content is not None}


def _packed(files: dict[str, bytes]) -> Snapshot:
    """With no times, so that a store keeps equal ones once."""
    snapshot = Snapshot()
    with tarfile.open(fileobj=snapshot.file, mode="w", format=tarfile.PAX_FORMAT) as archive:
        for path, content in sorted(files.items()):
            entry = tarfile.TarInfo(path.lstrip("/"))
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    snapshot.file.flush()
    return snapshot
