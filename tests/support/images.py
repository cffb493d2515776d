"""Images made from layers in memory, and a stand-in for skopeo that hands out their archives."""

import hashlib
import io
import json
import os
import re
import shutil
import subprocess
import tarfile
from functools import cache
from pathlib import Path

_SKOPEO = """#!/bin/sh
name=${2#docker://}; echo "$name" >> "${0%/*}/pulled"
exec cp "${0%/*}/$name.tar" "${3#docker-archive:}"
"""


def layer(entries):
    """Return a layer. Each path has its content, or the fields of its `TarInfo`; a folder's ends in `/`."""
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w") as archive:
        for path, given in entries.items():
            entry, fields = tarfile.TarInfo(path), given if isinstance(given, dict) else {"content": given}
            entry.type, entry.mode = tarfile.DIRTYPE if path.endswith("/") else tarfile.REGTYPE, 0o755
            content = fields.get("content", b"")
            entry.size, entry.mtime = len(content), 1_000_000
            for name in fields.keys() - {"content"}:
                setattr(entry, name, fields[name])
            archive.addfile(entry, io.BytesIO(content))
    return out.getvalue()


def symlink(target):
    return {"type": tarfile.SYMTYPE, "linkname": target}


def hard_link(target):
    return {"type": tarfile.LNKTYPE, "linkname": target}


@cache
def system_layer():
    """Return a layer with this machine's bash and a few programs, in which /bin is a link."""
    programs = [shutil.which(name) for name in "bash cat find mkdir realpath rm sort".split()]
    listing = subprocess.run(["ldd", *programs], capture_output=True, text=True, check=True).stdout
    files = {f"usr/bin/{Path(path).name}": Path(path).read_bytes() for path in programs}
    files |= {path[1:]: Path(path).read_bytes() for path in re.findall(r"(/\S+) \(0x", listing)}
    return layer(
        {
            "bin": symlink("usr/bin"),
            "etc/passwd": b"root:x:0:0::/root:/bin/bash\n",
            "tmp/": {"mode": 0o1777},
            **files,
        }
    )


def write_archive(file, layers):
    """Write an image as `docker save` does."""
    digests = [hashlib.sha256(each).hexdigest() for each in layers]
    config = {"architecture": "amd64", "os": "linux", "config": {}}
    config["rootfs"] = {"type": "layers", "diff_ids": [f"sha256:{each}" for each in digests]}
    manifest = [{"Config": "config.json", "Layers": [f"{each}.tar" for each in digests]}]
    members = {f"{digest}.tar": each for digest, each in zip(digests, layers, strict=True)}
    members |= {"config.json": json.dumps(config).encode(), "manifest.json": json.dumps(manifest).encode()}
    file.write_bytes(layer(members))


class Registry:
    """A folder of archives, from which `Image(name)` is pulled once `variables` are set."""

    def __init__(self, folder):
        self._folder = folder
        folder.mkdir()
        (folder / "skopeo").write_text(_SKOPEO)
        (folder / "skopeo").chmod(0o755)
        (folder / "pulled").touch()
        self.variables = {"PATH": f"{folder}:{os.environ['PATH']}", "GYMWRIGHT_IMAGE_TOOL": "skopeo"}

    def publish(self, name, *layers):
        """Offer an image with these layers over `system_layer`, and return its name."""
        write_archive(self._folder / f"{name}.tar", [system_layer(), *layers])
        return name

    @property
    def pulled(self):
        """The name of each pull so far."""
        return (self._folder / "pulled").read_text().split()
