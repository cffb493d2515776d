"""Builds a Python project's world with uv: its dependencies as of a date, and then its own install step.

All of it runs in sandboxes that reach only the package index. Each part is a cached layer, which tasks share.
"""

import asyncio
import email
import os
import re
import shlex
import ssl
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date
from pathlib import Path
from tarfile import open as open_tar
from urllib.parse import urlsplit

from packaging.utils import canonicalize_name

from gymwright.sandbox import Backend, Image, Network, Sandbox, Snapshot
from gymwright.sandbox.errors import ImageError
from gymwright.sandbox.interpreters import uv_program
from gymwright.sandbox.packing import Packer, fingerprint, walk
from gymwright.sandbox.snapshot import OWN_FOLDER
from gymwright.tasks.repair.layers import cached, changes_in, must_run, start_build, with_layer
from gymwright.tasks.repair.requirements import first_day_of, is_installable, pythons_for, requirements_of
from gymwright.tasks.task import PythonProject

EDITABLE_SINCE = date(2023, 1, 1)
"""Older build tools cannot install a project in place."""
MAX_WITHDRAWN = 4
"""How many times to resolve as of the date, each time exempting a package whose old releases are gone."""
SLOW_TO_COMPILE_BYTES = 2**19

_INDEX_VARIABLES = ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL")
_PYPI = ("pypi.org", "files.pythonhosted.org")
_VERSION_VARIABLES = """SETUPTOOLS_SCM_PRETEND_VERSION PDM_BUILD_SCM_VERSION PBR_VERSION
POETRY_DYNAMIC_VERSIONING_BYPASS UV_DYNAMIC_VERSIONING_BYPASS""".split()
_TOO_NEW = re.compile(
    r"`([\w.-]+)` was filtered by `exclude-newer`.*? published at (\d{4}-\d\d-\d\d)", re.DOTALL
)
_CERTIFICATES = f"{OWN_FOLDER}/index.pem"
_PIP = "$uv --quiet --no-config --cache-dir /tmp/uv pip"
# The start of a script, up to its first `uv pip`. This machine's uv may not run in an engine's containers.
_UV = f"""set -e; uv={OWN_FOLDER}/uv; export UV_PYTHON=$(command -v python)
$uv --version &> /dev/null || {{ python -m pip install --quiet --target /tmp/own uv; uv=/tmp/own/bin/uv; }}
{_PIP} """
# Older back ends of Poetry and Flit cannot install in place. Only the metadata and scripts of their wheel are
# kept, since its modules would be a copy of the code.
_INSTALL = f"""{_UV} install --no-deps --link-mode copy $DATED --editable . 2> /tmp/error && exit
grep -q "has no attribute 'build_editable'" /tmp/error || {{ cat /tmp/error; exit 1; }}
{_PIP} install --no-deps --link-mode copy $DATED --target /tmp/wheel .
folder() {{ python -I -c "import sysconfig; print(sysconfig.get_path('$1'))"; }}
cp -R /tmp/wheel/*.dist-info "$(folder purelib)"
[ ! -d /tmp/wheel/bin ] || cp -R /tmp/wheel/bin/. "$(folder scripts)"
printf '%s\\n' "$PWD/src" "$PWD" > "$(folder purelib)/project.pth"
"""
_COMPILE = (
    r"python -m compileall -qq -j 0 --invalidation-mode checked-hash -x '/(tests?|docs?)/|/test_' . || true"
)


async def resolve(
    backend: Backend,
    image: Image,
    day: date,
    version: str,
    extra: Sequence[str] = (),
    python: str | None = None,
) -> PythonProject:
    """Choose a Python, and pin the dependencies of the project in `image.files` as they were on a day.

    `python` is tried first, and `extra` are more requirements. A project that is older than its Python gets
    that Python's first packages. Raises `ImageError` if the project cannot be installed.
    """
    tree = Path(image.files or "")
    image = await _with_python(backend, image, python, await asyncio.to_thread(pythons_for, tree, day))
    assert image.python
    project = PythonProject(image.python, max(day, first_day_of(image.python)), version)
    layers = await _install_step(backend, image, project)
    name, own = await asyncio.to_thread(_metadata, layers[0]) if layers else ("", [])
    wanted = [*await asyncio.to_thread(requirements_of, tree, own), *extra, "pytest"]
    wanted = [each for each in wanted if canonicalize_name(re.split(r"[^\w.-]", each)[0]) != name]
    return replace(project, requirements=tuple(await _pinned(backend, project, sorted(set(wanted)), name)))


async def built(backend: Backend, image: Image, project: PythonProject) -> Image:
    """Return the image with the project installed and compiled."""
    return await compiled(backend, await installed(backend, image, project))


async def installed(backend: Backend, image: Image, project: PythonProject) -> Image:
    """Return the image with the project's dependencies, and with the project installed in place."""
    bare, pins = Image(python=project.python), "\n".join(project.requirements)

    async def install() -> Snapshot:
        async with await _start_uv(backend, bare) as sandbox:
            # The date is for the tools that build source packages. A pin may be newer than it.
            words = "install --no-deps --compile-bytecode --link-mode copy -r /tmp/pins"
            script = f"cat > /tmp/pins; {_UV} {words} {_tools_of(project)} 2> /dev/null || {_PIP} {words}"
            await must_run(sandbox, "install the project's dependencies", script, pins)
            return await changes_in(sandbox)

    dependencies = await cached(["dependencies", await _identity(backend, bare), pins], install)
    return replace(image, layers=[str(dependencies), *map(str, await _install_step(backend, image, project))])


async def compiled(backend: Backend, image: Image) -> Image:
    """Return the image with bytecode for the project in `image.files`, if that is slow to compile."""
    sources = await asyncio.to_thread(list, Path(image.files or "").rglob("*.py"))
    if sum(path.lstat().st_size for path in sources) < SLOW_TO_COMPILE_BYTES:
        return image
    return await with_layer(backend, image, "compile the project", _COMPILE)


async def _with_python(backend: Backend, image: Image, first: str | None, allowed: Sequence[str]) -> Image:
    """Return the image on the first of these Pythons that can be had."""
    failures = []
    for version in sorted(allowed, key=lambda each: each != first):
        try:
            await backend.prepare(Image(python=version))
            return replace(image, python=version)
        except ImageError as error:
            failures.append(error)
    raise (
        failures[0] if failures else ImageError("the project allows no Python from 3.8 on; give it an image")
    )


async def _install_step(backend: Backend, image: Image, project: PythonProject) -> list[Path]:
    """Return the layer that installs the project itself, if it has such a step.

    Trees that differ only in their modules share it, so it keeps no copy of those.
    """
    tree = Path(image.files or "")
    if not is_installable(tree):
        return []

    def inputs() -> dict[str, str]:
        paths = {name: path for name, path in walk(tree) if name == "setup.py" or not name.endswith(".py")}
        return {name: fingerprint(path) for name, path in paths.items()}

    async def install_with(tools: str) -> Snapshot:
        async with await _start_uv(backend, image) as sandbox:
            versions = dict.fromkeys(_VERSION_VARIABLES, project.version)
            await must_run(
                sandbox, "install the project", f"DATED={shlex.quote(tools)}\n{_INSTALL}", **versions
            )
            return await changes_in(sandbox, "*/__pycache__", f"{sandbox.image.workdir}/build/lib*")

    async def install() -> Snapshot:
        try:
            return await install_with(tools := _tools_of(project))
        except ImageError:  # a project may not have caught up with the stricter tools of its day
            if (older := _tools_of(replace(project, as_of=EDITABLE_SINCE))) != tools:
                with suppress(ImageError):
                    return await install_with(older)
            raise

    below = await _identity(backend, Image(python=project.python))
    key = ["install", below, image.workdir, project.as_of, project.version, await asyncio.to_thread(inputs)]
    return [await cached(key, install)]


async def _pinned(
    backend: Backend, project: PythonProject, wanted: Sequence[str], own_name: str
) -> list[str]:
    """Return exact versions of these requirements and of theirs, but not of the project, which may be one."""
    itself = shlex.quote(own_name or "gymwright")
    script = f"{_UV} compile --no-header --no-annotate --no-emit-package {itself} -o /tmp/pins"

    async def pin() -> str:
        async with await _start_uv(backend, Image(python=project.python)) as sandbox:
            what, listed = "resolve the project's dependencies", "\n".join(wanted)
            dated = f"--exclude-newer {project.as_of}"
            for _ in range(MAX_WITHDRAWN):
                try:
                    return await must_run(sandbox, what, f"{script} {dated} -; cat /tmp/pins", listed)
                except ImageError as error:
                    if not (withdrawn := _TOO_NEW.search(str(error))):
                        break
                    dated += f" --exclude-newer-package {withdrawn[1]}={withdrawn[2]}"
            return await must_run(sandbox, what, f"{script} -; cat /tmp/pins", listed)

    pins = await cached(["pins", script, project.python, project.as_of, wanted, own_name], pin)
    return re.findall(r"^[\w.-]+==\S+$", pins.read_text(), re.MULTILINE)


def _tools_of(project: PythonProject) -> str:
    """Return uv's flag for the date of build tools and wheels. Another index may not give dates."""
    return "" if _own_index() else f"--exclude-newer {max(project.as_of, EDITABLE_SINCE)}"


def _own_index() -> str | None:
    return next(filter(None, map(os.environ.get, _INDEX_VARIABLES)), None)


async def _identity(backend: Backend, image: Image) -> list[str]:
    return [backend.name, repr((await backend.prepare(image)).handle)]


async def _start_uv(backend: Backend, image: Image) -> Sandbox:
    """Start a sandbox that has uv, and reaches only PyPI and the index that this machine's variables name."""
    index, certificates = _own_index(), ssl.get_default_verify_paths().cafile

    def pack() -> Snapshot:
        with Packer() as packer:
            packer.copy(Path(uv_program()).resolve(), f"{OWN_FOLDER}/uv")
            packer.files({_CERTIFICATES: Path(certificates).read_bytes()} if certificates else {})
        return packer.snapshot

    files, hosts = await asyncio.to_thread(pack), [*_PYPI, *filter(None, [urlsplit(index or "").hostname])]
    sandbox = await start_build(backend, image, Network("allowlist", hosts))
    sandbox.env |= dict.fromkeys(["SSL_CERT_FILE", "PIP_CERT"] if certificates else [], _CERTIFICATES)
    sandbox.env |= dict.fromkeys(_INDEX_VARIABLES[::2], index) if index else {}
    try:
        await sandbox.put(files)
    except BaseException:
        await sandbox.close()
        raise
    return sandbox


def _metadata(layer: Path) -> tuple[str, list[str]]:
    """Return the name and the requirements of the distribution that a layer installs."""
    with open_tar(layer) as archive:
        for entry in archive:
            if re.search(r"-packages/[^/]+\.dist-info/METADATA$", entry.name) and (
                file := archive.extractfile(entry)
            ):
                fields = email.message_from_bytes(file.read())
                return canonicalize_name(str(fields["Name"])), list(
                    map(str, fields.get_all("Requires-Dist", []))
                )
    raise ImageError("the project's install step installed nothing")
