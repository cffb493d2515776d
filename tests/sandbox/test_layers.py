"""An image's layers add, replace and remove files, on every back end, and are no part of a snapshot."""

from dataclasses import replace

import pytest

from gymwright.sandbox import Image, SandboxSpec, Selection
from gymwright.sandbox.bubblewrap.backend import Bubblewrap
from gymwright.tasks.repair.layers import with_layer
from tests.support.engine import IMAGE
from tests.support.tasks import write_files


async def assert_layered(backend, image, folder):
    image = replace(
        image, files=write_files(folder, dict.fromkeys(["kept", "gone", "old/a", "old/deep/b"], "1"))
    )
    image = await with_layer(
        backend, image, "make it", "rm -r gone old /etc/group; mkdir old; echo 2 > old/c"
    )
    image = await with_layer(backend, image, "make it", "echo 3 >> old/c")
    async with await backend.start(SandboxSpec(image)) as sandbox:
        seen = await sandbox.run("find . -type f | sort; cat old/c; ls /etc | grep -x group; rm kept")
        changes = (await sandbox.snapshot(Selection(["/app", "/etc/group"]))).changes()
    remade = ["group"] * (backend.name == "podman")  # which gives every container that file
    assert seen.text.split() == ["./kept", "./old/c", "2", "3", *remade] and changes == ["/app/kept"]


async def test_layers_of_an_image(backend, tmp_path):
    await assert_layered(backend, Image(IMAGE), tmp_path / "files")


@pytest.mark.parametrize("overlay", [True, False])
async def test_layers_of_the_host_image(sandboxed, tmp_path, overlay):
    await assert_layered(Bubblewrap(overlay=overlay), Image(), tmp_path / "files")
