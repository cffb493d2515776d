"""Keeps images as folders in the cache. Each layer is unpacked once, and a task's files lie over them."""

import asyncio
import json
import os
import tarfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, NamedTuple

from gymwright.sandbox.bubblewrap.connection import Mount, Supervisor
from gymwright.sandbox.bubblewrap.host import HostImage
from gymwright.sandbox.bubblewrap.stacks import HeldParts, Stack, layers_in
from gymwright.sandbox.cache import BOUND_VARIABLE, Hold, kept, trim_cache
from gymwright.sandbox.command import RESIDENT_SHELLS
from gymwright.sandbox.errors import ImageError, SandboxError
from gymwright.sandbox.images import AGENT_FOLDERS, DigestRecord, ImageConfig, cached_json, fetch, locked
from gymwright.sandbox.packing import Packer, digest_of, folder_digest
from gymwright.sandbox.protocol import PreparedImage, explaining_file_errors
from gymwright.sandbox.renaming import Copies
from gymwright.sandbox.spec import Image
from gymwright.utils.cache import cache_folder

USERS_REMEDY = (
    "install newuidmap (sudo apt-get install uidmap), and give your account ids to spare "
    "(sudo usermod --add-subuids 100000-165535 --add-subgids 100000-165535 $USER)"
)


class UserAccount(NamedTuple):
    """A user of an image, with the ids and the home folder that its commands get."""

    uid: int
    gid: int
    groups: list[int]
    home: str
    name: str


@dataclass(frozen=True)
class Accounts:
    """An image's users, as the text of its /etc/passwd and /etc/group."""

    passwd: str
    group: str
    count: int
    """How many ids a sandbox may use here."""

    def find(self, user: str) -> UserAccount:
        """Return the account of a user, given as in a Dockerfile: a name or number, and perhaps `:group`.

        Raises `SandboxError` if the image has no such user, or if its ids cannot be mapped here.
        """
        name, _, group = user.partition(":")
        groups = _rows(self.group, 4)
        entry = next((row for row in _rows(self.passwd, 7) if name in (row[0], row[2])), None)
        login, _, uid, own_gid, _, home, _ = entry or (None, "", name, "0", "", "/", "")
        gid = next((number for title, _, number, _ in groups if title == group), group) or own_gid
        if not (uid.isdigit() and gid.isdigit()):
            raise SandboxError(f"the image has no user {user!r}")
        if max(int(uid), int(gid)) >= self.count:
            remedy = USERS_REMEDY if self.count == 1 else f"ids go up to {self.count - 1}"
            raise SandboxError(f"a sandbox cannot have the user {user!r} here; {remedy}")
        others = [int(number) for _, _, number, members in groups if login in members.split(",")]
        return UserAccount(int(uid), int(gid), [int(gid), *others], home, login or uid)


def _rows(table: str, width: int) -> list[list[str]]:
    rows = [line.split(":") for line in table.splitlines()]
    return [row for row in rows if len(row) == width and row[2].isdigit()]


_LAYOUT = 4
_NO_SHELL = "the image has no bash and no sh to run commands with; use one that has a shell"
_HOSTS = "127.0.0.1 localhost sandbox\n::1 localhost\n"


@dataclass(frozen=True)
class RootFilesystem:
    """The handle of a prepared image on bubblewrap: its layers, mounts and users."""

    stack: Stack | None
    """The layers that were pulled or built. The cache may lose them while no sandbox holds them."""
    folders: Sequence[str]
    """What lies over those, from the bottom up. It is kept, as the files that it came from may change."""
    copies: Copies
    mounts: Sequence[Mount]
    accounts: Accounts
    source: Image = field(repr=False)

    async def hold(self) -> HeldParts:
        """Hold the stack in the cache, and first unpack again what that has lost. Raises `ImageError`."""
        if not (stack := self.stack):
            return HeldParts([], 0)

        def restore() -> HeldParts:
            with explaining_file_errors():
                return ImageCache(Supervisor.get(), overlay=stack.overlay).restore(self.source, stack.digest)

        return stack.hold() or await asyncio.to_thread(restore)


class ImageLabel(NamedTuple):
    """Identifies an unpacked image to another machine."""

    record: str
    digest: str
    description: bytes
    """Its configuration and its layers' keys, as JSON."""


class ImageCache:
    """The unpacked images in the user's cache. Every method blocks."""

    def __init__(self, supervisor: Supervisor, *, overlay: bool = True) -> None:
        """Without `overlay`, each image is one folder, which a sandbox can copy."""
        self._supervisor, self._overlay = supervisor, overlay and supervisor.overlay
        # Owners on disk depend on how ids are mapped.
        name = f"{_LAYOUT}-{os.geteuid()}-{supervisor.users}"
        self._folder = Path(os.path.realpath(cache_folder("roots", name)))

    def prepare(self, image: Image) -> PreparedImage:
        """Unpack an image and its task's files, unless they are cached. Raises `ImageError` on failure."""
        self._make_folder()
        if image.is_host:
            folder = self._host(host := HostImage(image))
            return self._prepared(image, _Base(folder.name, [str(folder)]), None, host.config, host.mounts)
        stack, held = self._unpacked(image)
        with held:
            config = ImageConfig.read(json.loads(self._description(stack.digest).read_text())["config"])
            return self._prepared(image, _Base(stack.digest, held.folders), stack, config, ())

    def restore(self, image: Image, digest: str) -> HeldParts:
        """Unpack an image that the cache has lost, and hold it. Raises `ImageError` unless it is the same."""
        self._make_folder()
        stack, held = self._unpacked(image)
        if stack.digest != digest:
            held.release()
            raise ImageError(
                f"{image.build or image.name} was removed from the full cache, and has changed since this "
                f"process prepared it; run it again, or raise {BOUND_VARIABLE}"
            )
        trim_cache()
        return held

    def label(self, image: Image) -> ImageLabel:
        """Unpack an image unless it is cached, keep it for this process's life, and return its label."""
        self._make_folder()
        stack, held = self._unpacked(image)
        with held:
            _keep(held)
        trim_cache()
        description = self._description(stack.digest).read_bytes()
        return ImageLabel(DigestRecord(image).path.name, stack.digest, description)

    def export(self, label: ImageLabel, out: IO[bytes]) -> None:
        """Write the image that `label` returned to a file, which `adopt` reads on another machine."""
        if not (held := self._hold(label.digest)):
            raise ImageError(f"the image {label.digest:.19} is no longer in the cache")
        with held:
            self._supervisor.ask("export", held.folders, descriptors=[out.fileno()])

    def adopt(self, label: ImageLabel, exported: IO[bytes] | None) -> bool:
        """Unpack what `export` wrote, if it is given, and return whether the image is now here.

        If it is, the image's name or Dockerfile stands for it from then on, so nothing is pulled or built.
        It is kept for this process's life, since this machine may have no way to make it again.
        """
        self._make_folder()
        if not (held := self._hold(label.digest)) and exported:
            self._describe(label.digest, label.description)
            held = self._stack(label.digest).adopt(self._supervisor, exported)
        if not held:
            return False
        with held, locked(record := cache_folder("images", label.record)):
            _keep(held)
            record.write_text(label.digest)
        return True

    def clear(self) -> None:
        """Remove every unpacked image."""
        if self._folder.parent.exists():
            self._supervisor.ask("remove", str(self._folder.parent))

    def _prepared(
        self, image: Image, base: "_Base", stack: Stack | None, config: ImageConfig, mounts: Sequence[Mount]
    ) -> PreparedImage:
        """Lay the task's files and the project's layers over a base, and describe the result."""
        shell = "bash" if image.is_host else self._shell(base, config.env["PATH"])
        passwd, group = self._supervisor.ask("inspect", base.folders, ["/etc/passwd", "/etc/group"])
        accounts = Accounts(passwd, group, self._supervisor.users)
        workdir, user = config.workdir_for(image), config.user_for(image)
        account = accounts.find(user)
        above = [str(self._task_layer(base, image, workdir, (account.uid, account.gid)))]
        above += [str(part) for layer in image.layers for part in self._layer(base, Path(layer))]
        record = self._folder / f"{digest_of(above)[:32]}.copies"
        copies = cached_json(record, lambda: self._supervisor.ask("copies", base.folders, above, workdir))
        folders = above if stack else [*base.folders, *above]
        root = RootFilesystem(stack, folders, Copies(*copies), mounts, accounts, image)
        config = replace(config, env={"HOME": "/root", **config.env})
        return config.prepared(image, stack.digest if stack else None, root, shell)

    def _shell(self, base: "_Base", search_path: str) -> str:
        for name in RESIDENT_SHELLS:
            if self._supervisor.ask("has_program", base.folders, name, search_path):
                return name
        raise ImageError(_NO_SHELL)

    def _make_folder(self) -> None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def _host(self, host: HostImage) -> Path:
        with locked(folder := kept(self._folder / f"host-{host.key}")):
            if not folder.exists():
                with Hold([empty := self._folder / "empty"]):
                    empty.mkdir(exist_ok=True)
                    self._extend(folder, [str(empty)], host.pack())
        return folder

    def _unpacked(self, image: Image) -> tuple[Stack, HeldParts]:
        """Unpack an image unless it is cached, and hold it. It goes by the digest of its configuration.

        That digest covers the layers, and every tool agrees on it.
        """
        found: dict[str, HeldParts | None] = {}

        def is_unpacked(digest: str) -> bool:
            found[digest] = found.get(digest) or self._hold(digest)
            return bool(found[digest])

        with DigestRecord(image) as record, Hold([archive := record.path.with_suffix(".tar")]):
            # `clear` removes the description too, and then an image is built afresh.
            known = record.digest if record.digest and self._description(record.digest).exists() else None
            try:
                digest = fetch(image, known, is_unpacked, archive)
                record.digest, held = (digest, found.pop(digest)) if digest else self._unpack(archive)
            finally:
                archive.unlink(missing_ok=True)
                for unused in filter(None, found.values()):
                    unused.release()
        assert held
        return self._stack(record.digest), held

    def _unpack(self, archive: Path) -> tuple[str, HeldParts]:
        try:
            digest, config = ImageConfig.in_archive(archive)
            layers, settings = layers_in(archive), json.loads(config).get("config")
        except (tarfile.TarError, LookupError, ValueError) as error:
            raise ImageError(f"the image's archive cannot be read: {error!r}") from error
        if not layers:
            raise ImageError(_NO_SHELL)
        if held := self._hold(digest):
            return digest, held
        keys = [layer.key for layer in layers]
        self._describe(digest, json.dumps({"config": settings, "keys": keys}).encode())
        stack = Stack(digest, keys, self._folder, self._overlay)
        with archive.open("rb") as file:
            return digest, stack.unpack(self._supervisor, file, layers)

    def _description(self, digest: str) -> Path:
        return self._folder / f"{digest.removeprefix('sha256:')}.json"

    def _describe(self, digest: str, description: bytes) -> None:
        with locked(file := self._description(digest)):
            (draft := file.with_suffix(".draft")).write_bytes(description)
            draft.replace(file)

    def _stack(self, digest: str) -> Stack:
        keys = json.loads(self._description(digest).read_text())["keys"]
        return Stack(digest, keys, self._folder, self._overlay)

    def _hold(self, digest: str) -> HeldParts | None:
        return self._stack(digest).hold() if self._description(digest).exists() else None

    def _task_layer(self, base: "_Base", image: Image, workdir: str, owner: tuple[int, int]) -> Path:
        """Return the layer that holds the work directory, the task's files and what every sandbox needs."""
        files = Path(image.files) if image.files else None
        key = digest_of([base.name, workdir, owner, files and folder_digest(files)])
        with locked(folder := kept(self._folder / f"world-{key[:32]}")):
            if not folder.exists():
                with Packer() as packer:
                    packer.files({"/etc/hosts": _HOSTS, "/etc/resolv.conf": ""})
                    for path in ("/proc", "/dev"):
                        packer.folder(path)
                    for path in AGENT_FOLDERS:
                        packer.folder(path, 0o777)
                    packer.owner = owner
                    if workdir != "/" and not self._supervisor.ask("has_folder", base.folders, workdir):
                        packer.folder(workdir)
                    if files:
                        packer.copy_all(files, workdir)
                self._extend(folder, base.folders, packer)
        return folder

    def _layer(self, base: "_Base", snapshot: Path) -> list[Path]:
        """Return a snapshot as two layers, its removals and then its files, as one path can be in both."""
        with locked(folder := kept(self._folder / f"layer-{digest_of([base.name, snapshot.name])[:32]}")):
            removals = kept(folder.with_suffix(".removals"))
            for part, request in {removals: "hide", folder: "extend"}.items():
                if not part.exists():
                    with snapshot.open("rb") as file:
                        self._supervisor.ask(request, str(part), base.folders, descriptors=[file.fileno()])
        return [removals, folder]

    def _extend(self, folder: Path, base: list[str], packer: Packer) -> None:
        self._supervisor.ask("extend", str(folder), base, descriptors=[packer.snapshot.file.fileno()])


class _Base(NamedTuple):
    """What lies beneath a task's files."""

    name: str
    folders: list[str]


def _keep(held: HeldParts) -> None:
    for part in held.parts:
        kept(part)
