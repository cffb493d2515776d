"""Ordinary programs work in a sandbox."""

import pytest

from gymwright.sandbox import Image, SandboxLimits, SandboxSpec, get_backend, start_sandbox
from gymwright.sandbox.packing import Packer
from gymwright.sandbox.renaming import BUDGET_BYTES, choose_copies
from tests.support.engine import IMAGE, NAME, compilers_image, require
from tests.support.tasks import write_files

HEAP = """class Heap {
  public static void main(String[] none) { System.out.println(Runtime.getRuntime().maxMemory() >> 20); }
}"""


@pytest.fixture(
    params=["bubblewrap", pytest.param(NAME, marks=[pytest.mark.containers, pytest.mark.timeout(1200)])]
)
async def with_compilers(request, sandboxed):
    """A sandbox of 1 GiB with javac and gcc: the machine's on bubblewrap, and an image's on the engine."""
    backend = get_backend(request.param)
    if request.param == "bubblewrap":
        require("javac", "gcc")
        image = Image()
    else:
        request.getfixturevalue("with_engine")
        image = Image(compilers_image())
        backend.check()
        if NAME == "podman" and not backend.diagnostics()[0].ok:
            pytest.skip("without a memory cgroup, Podman can limit only each process's address space")
    async with await backend.start(SandboxSpec(image, SandboxLimits(memory_mb=1024))) as sandbox:
        yield sandbox


async def say(sandbox, command, **options):
    result = await sandbox.run(command, **options)
    assert result.ok, result
    return result.text.strip()


async def test_low_ports_renaming_and_large_reservations(backend, tmp_path):
    dockerfile = f"""FROM {IMAGE}
RUN mkdir -p /data/raw /var/www/html/css /work/src /work/large/part && ln -s /work /app \\
 && touch /work/src/a /work/large/part/b && truncate -s 40M /work/large/blob"""
    image = Image(build=write_files(tmp_path / "build", {"Dockerfile": dockerfile}))
    async with await backend.start(SandboxSpec(image, SandboxLimits(memory_mb=256))) as sandbox:
        for user in ("root", "nobody"):
            await say(sandbox, "python3 -c \"import socket; socket.create_server(('', 80))\"", user=user)
        if all(each.ok for each in backend.diagnostics() if each.subject == "memory cgroup"):
            await say(sandbox, "python3 -c 'import mmap; mmap.mmap(-1, 2**31, mmap.MAP_PRIVATE)'")
        if backend.name != "podman":
            rename = "python3 -c 'import os, sys; [os.rename(old, old + \"2\") for old in sys.argv[1:]]'"
            await say(sandbox, f"{rename} src large/part /data/raw /data /var/www/html")


async def test_an_image_without_bash_runs_commands_with_sh(backend, tmp_path):
    image = Image(build=write_files(tmp_path / "build", {"Dockerfile": f"FROM {IMAGE}\nRUN rm /bin/bash"}))
    with Packer() as packer:
        packer.files({"/srv": "a file where a folder was"})
    async with (
        await backend.start(SandboxSpec(Image(IMAGE))) as main,
        await backend.start(SandboxSpec(image), changes=[packer.snapshot], beside=main) as sandbox,
    ):
        assert sandbox.image.shell == "sh"
        await sandbox.write_file("new/file", content := bytes(range(256)))
        assert await sandbox.read_file("new/file") == content
        assert await say(sandbox, "printf '%s' 'a\\n\nb' \"$A\"", env={"A": "c"}) == "a\\n\nbc"
        assert await say(sandbox, "id -un; pwd", user="nobody") == "nobody\n/app"
        await say(
            sandbox, "python3 -m http.server 80 > /dev/null 2>&1 & test -f /srv && grep localhost /etc/hosts"
        )
        assert (await sandbox.run("sleep 4321 | cat", timeout=0.3)).timed_out
        assert (await sandbox.run("pgrep -f 'sleep 432[1]' || exit 3")).exit_code == 3
        await say(main, "until (: < /dev/tcp/localhost/80) 2> /dev/null; do sleep 0.05; done")


def test_copies_begin_with_the_work_directory_and_stay_in_the_budget():
    folders = "/app /app/src /app/.git /app/data /flat /srv /srv/a /mounted /mounted/a /usr /usr/a".split()
    sizes = {"/app/.git/pack": 1, "/app/src/a": 0.6, "/app/data/a": 0.7, "/srv/a/a": 0.5, "/flat/a": 0}
    listing = [(path, True, 0) for path in folders]
    listing += [(path, False, int(share * BUDGET_BYTES)) for path, share in sizes.items()]
    assert choose_copies(listing, "/app", ["/mounted"]).folders == ["/app/src"]


async def test_a_jvm_sizes_its_heap_from_the_sandboxs_limit(with_compilers):
    await with_compilers.write_file("Heap.java", HEAP)
    assert 200 < int(await say(with_compilers, "javac Heap.java && java Heap")) <= 256
    await say(with_compilers, "java -XX:MaxRAM=64g -version")


async def test_sanitizer_builds_run(with_compilers):
    await with_compilers.write_file("a.c", "int main() { return 0; }")
    await say(with_compilers, "gcc -fsanitize=address a.c && ./a.out")


async def test_npm_runs_and_no_other_global_package_shows(sandboxed):
    """This is about the `host` image, which only bubblewrap has."""
    require("npm")
    async with await start_sandbox() as sandbox:
        await say(sandbox, "npm --version && ! touch /usr/lib/node_modules/new")
        assert await say(sandbox, "ls /usr/lib/node_modules 2> /dev/null; true") in ("npm", "")
