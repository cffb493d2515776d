"""Keeps images as folders in the cache. Each is unpacked once, and a task's files are a layer over it."""

import json
import os
import tarfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, NamedTuple

from gymwright.sandbox.bubblewrap.connection import Mount, Supervisor
from gymwright.sandbox.bubblewrap.host import HostImage
from gymwright.sandbox.command import RESIDENT_SHELLS
from gymwright.sandbox.errors import ImageError, SandboxError
from gymwright.sandbox.images import AGENT_FOLDERS, DigestRecord, ImageConfig, cached_json, fetch, locked
from gymwright.sandbox.packing import Packer, digest_of, folder_digest
from gymwright.sandbox.protocol import PreparedImage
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


_LAYOUT = 3
_HOSTS = "127.0.0.1 localhost sandbox\n::1 localhost\n"


@dataclass(frozen=True)
class RootFilesystem:
    """The handle of a prepared image on bubblewrap: its layers, mounts and users."""

    folders: Sequence[str]
    copies: Copies
    mounts: Sequence[Mount]
    accounts: Accounts


class ImageLabel(NamedTuple):
    """Identifies an unpacked image to another machine."""

    record: str
    digest: str
    config: bytes


class ImageCache:
    """The unpacked images in the user's cache. Every method blocks."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        # Owners on disk depend on how ids are mapped.
        name = f"{_LAYOUT}-{os.geteuid()}-{supervisor.users}"
        self._folder = Path(os.path.realpath(cache_folder("roots", name)))

    def prepare(self, image: Image) -> PreparedImage:
        """Unpack an image and its task's files, unless they are cached. Raises `ImageError` on failure."""
        self._make_folder()
        mounts: Sequence[Mount] = ()
        if image.is_host:
            host = HostImage(image)
            digest, base, config, mounts = None, self._host(host), host.config, host.mounts
        else:
            digest = self._unpacked(image)
            base = self._base(digest)
            config = ImageConfig.read(json.loads(base.with_suffix(".json").read_text()).get("config"))
        shell = "bash" if image.is_host else self._shell(base, config.env["PATH"])
        passwd, group = self._supervisor.ask("inspect", str(base), ["/etc/passwd", "/etc/group"])
        accounts = Accounts(passwd, group, self._supervisor.users)
        workdir, user = config.workdir_for(image), config.user_for(image)
        account = accounts.find(user)
        task_layer = self._task_layer(base, image, workdir, (account.uid, account.gid))
        folders = [str(base), str(task_layer)]
        folders += [str(part) for layer in image.layers for part in self._layer(base, Path(layer))]
        record = self._folder / f"{digest_of(folders)[:32]}.copies"
        copies = cached_json(record, lambda: self._supervisor.ask("copies", folders, workdir))
        root = RootFilesystem(folders, Copies(*copies), mounts, accounts)
        return replace(config, env={"HOME": "/root", **config.env}).prepared(image, digest, root, shell)

    def label(self, image: Image) -> ImageLabel:
        """Unpack an image unless it is cached, and return its label."""
        self._make_folder()
        digest = self._unpacked(image)
        return ImageLabel(
            DigestRecord(image).path.name, digest, self._base(digest).with_suffix(".json").read_bytes()
        )

    def export(self, label: ImageLabel, out: IO[bytes]) -> None:
        """Write an unpacked image to a file, which `adopt` reads on another machine."""
        self._supervisor.ask("export", str(self._base(label.digest)), descriptors=[out.fileno()])

    def adopt(self, label: ImageLabel, exported: IO[bytes] | None) -> bool:
        """Unpack what `export` wrote, if it is given, and return whether the image is now here.

        If it is, the image's name or Dockerfile stands for it from then on, so nothing is pulled or built.
        """
        self._make_folder()
        with locked(folder := self._base(label.digest)):
            if exported and not folder.exists():
                folder.with_suffix(".json").write_bytes(label.config)
                self._supervisor.ask("adopt", str(folder), descriptors=[exported.fileno()])
        if folder.exists():
            with locked(record := cache_folder("images", label.record)):
                record.write_text(label.digest)
        return folder.exists()

    def clear(self) -> None:
        """Remove every unpacked image."""
        if self._folder.parent.exists():
            self._supervisor.ask("remove", str(self._folder.parent))

    def _shell(self, base: Path, search_path: str) -> str:
        for name in RESIDENT_SHELLS:
            if self._supervisor.ask("has_program", str(base), name, search_path):
                return name
        raise ImageError("the image has no bash and no sh to run commands with; use one that has a shell")

    def _make_folder(self) -> None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def _host(self, host: HostImage) -> Path:
        with locked(folder := self._folder / f"host-{host.key}"):
            if not folder.exists():
                (empty := self._folder / "empty").mkdir(exist_ok=True)
                self._extend(folder, empty, host.pack())
        return folder

    def _unpacked(self, image: Image) -> str:
        """Unpack an image unless it is cached, and return the digest of its configuration.

        That digest covers the layers, and every tool agrees on it.
        """
        with DigestRecord(image) as record:
            archive = record.path.with_suffix(".tar")
            try:
                record.digest = fetch(image, record.digest, self._has, archive) or self._unpack(archive)
            finally:
                archive.unlink(missing_ok=True)
            return record.digest

    def _base(self, digest: str) -> Path:
        return self._folder / digest.removeprefix("sha256:")

    def _has(self, digest: str) -> bool:
        return self._base(digest).exists()

    def _unpack(self, archive: Path) -> str:
        try:
            digest, config = ImageConfig.in_archive(archive)
        except (tarfile.TarError, LookupError, ValueError) as error:
            raise ImageError(f"the image's archive cannot be read: {error!r}") from error
        with locked(folder := self._base(digest)), archive.open("rb") as file:
            if not folder.exists():
                folder.with_suffix(".json").write_bytes(config)
                self._supervisor.ask("unpack", str(folder), descriptors=[file.fileno()])
        return digest

    def _task_layer(self, base: Path, image: Image, workdir: str, owner: tuple[int, int]) -> Path:
        """Return the layer that holds the work directory, the task's files and what every sandbox needs."""
        files = Path(image.files) if image.files else None
        key = digest_of([base.name, workdir, owner, files and folder_digest(files)])
        with locked(folder := self._folder / f"world-{key[:32]}"):
            if not folder.exists():
                with Packer() as packer:
                    packer.files({"/etc/hosts": _HOSTS, "/etc/resolv.conf": ""})
                    for path in ("/proc", "/dev"):
                        packer.folder(path)
                    for path in AGENT_FOLDERS:
                        packer.folder(path, 0o777)
                    packer.owner = owner
                    if workdir != "/" and not self._supervisor.ask("has_folder", str(base), workdir):
                        packer.folder(workdir)
                    if files:
                        packer.copy_all(files, workdir)
                self._extend(folder, base, packer)
        return folder

    def _layer(self, base: Path, snapshot: Path) -> list[Path]:
        """Return a snapshot as two layers, its removals and then its files, as one path can be in both."""
        with locked(folder := self._folder / f"layer-{digest_of([base.name, snapshot.name])[:32]}"):
            removals = folder.with_suffix(".removals")
            for part, request in {removals: "hide", folder: "extend"}.items():
                if not part.exists():
                    with snapshot.open("rb") as file:
                        self._supervisor.ask(request, str(part), str(base), descriptors=[file.fileno()])
        return [removals, folder]

    def _extend(self, folder: Path, base: Path, packer: Packer) -> None:
        self._supervisor.ask("extend", str(folder), str(base), descriptors=[packer.snapshot.file.fileno()])
