"""What a snapshot keeps beyond content: links, extended attributes, and changes anywhere in a large image."""

import io
import struct
import tarfile

import pytest

from gymwright.core.secrets import Redactor
from gymwright.runs.snapshots import Snapshots
from gymwright.sandbox import Image, SandboxSpec, Selection, Snapshot
from gymwright.sandbox.archive import ArchiveWriter, reader_of
from gymwright.sandbox.engine.snapshots import read_survey
from gymwright.sandbox.snapshot import SnapshotWriter, attributes_of, describe
from tests.support.engine import IMAGE

EVERYTHING = Selection(["/"], hidden=("/tests", "/logs/verifier"))
ORDINARY = {
    "/app/bin/a": "/app/scripts/../lib/a",
    "/app/data": "tests/data",
    "/app/log": "/dev/stdout",
    "/app/quiet": "../dev/null",
    "/app/sys": "/usr/include/x86_64-linux-gnu/sys",
    "/app/loop": "loop",
}


def written(entries, selection=EVERYTHING):
    """A snapshot of /app and these entries, each a `TarInfo` or a link's text."""
    snapshot, folder = Snapshot(), tarfile.TarInfo()
    folder.type = tarfile.DIRTYPE
    writer = SnapshotWriter(snapshot.file, selection, 2**20)
    for path, found in {"/app": folder, **entries}.items():
        entry = tarfile.TarInfo() if isinstance(found, str) else found
        if isinstance(found, str):
            entry.type, entry.linkname = tarfile.SYMTYPE, found
        writer.add(path, entry, io.BytesIO())
    writer.close()
    snapshot.notes = writer.notes
    return snapshot


def links_kept(links, selection=EVERYTHING):
    with written(links, selection).open() as archive:
        return {f"/{entry.name}": entry.linkname for entry in archive if entry.issym()}


def file_with(attributes):
    entry = tarfile.TarInfo()
    entry.pax_headers = {f"SCHILY.xattr.{name}": value for name, value in attributes.items()}
    return entry


def test_ordinary_links_keep_their_text():
    assert links_kept(ORDINARY) == ORDINARY
    with_the_root = {"/app/up": "..", "/app/data": "tests/data", "/app/log": "/proc/self/fd/1"}
    assert links_kept(with_the_root) == with_the_root


@pytest.mark.parametrize(
    ("text", "others"),
    [
        ("../tests/expected", {}),
        ("//logs/./verifier", {}),
        ("/dev/stdin", {}),
        ("/dev/stdout/../stdin", {}),
        ("/.gymwright/x", {}),
        ("/var/run/../tests", {}),
        ("/var/run/../logs/verifier/reward.txt", {}),
        ("up/tests/expected", {"/app/up": "/"}),
        ("a/tests", {"/app/a": "b", "/app/b": "/var/run/.."}),
        ("l/verifier", {"/app/l": "/logs"}),
        ("/var/run/up/tests/x", {"/run/up": "/"}),
        ("/var/lock/tests/x", {"/run/lock": "/"}),
        ("/var/run/up/proc/self/root/x", {"/run/up": ".."}),
    ],
)
def test_no_chain_of_links_leads_to_a_hidden_path(text, others):
    assert links_kept({"/app/answer": text, **others}) == others


def test_a_whole_selections_links_stay_within_it():
    links = {"/app/in": "../app/x", "/app/out": "/etc/x", "/app/here": ".", "/app/round": "here/../x"}
    assert set(links_kept(links, Selection(["/app"], whole=True))) == {"/app/in", "/app/here"}


def test_only_harmless_attributes_of_a_bounded_size_are_kept():
    mixed = dict.fromkeys(["user.k", "user.overlay.opaque", "security.capability", "trusted.k"], "y")
    snapshot = written({"/app/mixed": file_with(mixed), "/app/large": file_with({"user.k": "y" * 5000})})
    with snapshot.open() as archive:
        assert [entry.pax_headers for entry in archive] == [{}, {"SCHILY.xattr.user.k": "y"}, {}]
    assert "/app/large" in snapshot.notes[0]


def test_a_store_masks_secrets_in_attributes(tmp_path):
    store, redactor, found = Snapshots(tmp_path), Redactor({"token": "hunter22"}), set()
    digest = store.put(written({"/app/f": file_with({"user.hunter22": "is hunter22"})}), redactor, found)
    assert (
        found == {"token"} and b"hunter22" not in reader_of((kept := store.get(digest)).file.fileno()).read()
    )
    assert kept.changes() == ["/app/f"]
    with (restored := store.get(digest, redactor)).open() as archive:
        assert attributes_of(archive.getmember("app/f")) == {"user.hunter22": b"is hunter22"}, restored


def test_a_forged_survey_gives_only_well_formed_records():
    forged = [b"/a/../tests", b"//a", b"a", b"/d" * 100, b"/fine"]
    answer = b"".join(b"1.0000000000 9999999 0 ,61=62, %s\0" % path for path in forged)
    assert read_survey(answer + b"1.0000000000 0 0 ,6=6, /odd\0\xff") == {
        "/fine": (10**9, 65535, 0, {"a": b"b"})
    }


# Read for the user 1234, beside the usual three entries and the mask.
ACL = struct.pack("<I" + "HHi" * 5, 2, 1, 6, -1, 2, 4, 1234, 4, 0, -1, 16, 4, -1, 32, 0, -1)
WORK = f"""import os
os.makedirs("/srv/shared")
for path in ("/srv/shared/before", "/srv/shared/marked"):
    open(path, "w").close()
os.setxattr("/srv/shared", "system.posix_acl_default", {ACL!r})
os.setxattr("/srv/shared/marked", "system.posix_acl_access", {ACL!r})
for path in ("/srv/shared", "/srv/shared/marked", "/etc/debian_version"):
    os.setxattr(path, "user.k", b"\\0\\xff\\n")
os.link("/usr/bin/base32", "/usr/sbin/twin")
os.makedirs("/usr/share/new")
for number in range(2000):
    open(f"/usr/share/new/{{number}}", "w").write(str(number))
"""
LOOK = """python3 -c "
import os
for path in ('/srv/shared', '/srv/shared/before', '/srv/shared/marked', '/etc/debian_version'):
    print({name: os.getxattr(path, name) for name in sorted(os.listxattr(path))})"
cat /usr/share/new/* /usr/sbin/twin /usr/lib/*/libz.so.1 /usr/bin/zcat | md5sum; ls /usr/bin/yes"""


async def test_changes_all_over_an_image_cross_with_their_attributes(backend, tmp_path):
    spec = SandboxSpec(Image(IMAGE))
    async with await backend.start(spec) as sandbox:
        replace_library = "z=$(realpath /usr/lib/*/libz.so.1); (cat $z; echo) > new; mv new $z"
        disguise = "cd /usr/bin; cp -p zcat /tmp; printf '##' 1<> zcat; touch -r /tmp/zcat zcat; rm yes"
        done = await sandbox.run(f"set -e; python3; {replace_library}; {disguise}", stdin=WORK.encode())
        assert done.ok, done
        before = await sandbox.run(LOOK)
        await sandbox.stop()
        snapshot = await sandbox.snapshot(EVERYTHING)
    assert not snapshot.notes and before.text.count("posix_acl") == 2 and before.text.count("user.k") == 3
    stored = (store := Snapshots(tmp_path)).get(store.put(snapshot, Redactor(), set()))
    refused = tarfile.TarInfo()
    describe(refused, 0, {"system.posix_acl_access": b"nonsense"})
    changes = [stored, written({"/app/forged": refused})]
    async with await backend.start_grader(spec, sandbox.image, changes) as grader:
        assert (await grader.run(LOOK)).text == before.text
        # Stopping a grader must run no program that the agent could have replaced.
        plant = "for p in /usr/bin/{find,perl}; do rm $p; echo 'echo > /app/ran' > $p; chmod +x $p; done"
        assert (await grader.run(f"test -f forged && {plant}")).ok
        await grader.stop()
        assert (await grader.snapshot()).changes() == ["/app/forged"]


async def test_acls_are_set_by_no_program_that_comes_with_them(backend):
    describe(marked := tarfile.TarInfo(), 0, {"system.posix_acl_access": ACL})
    work = written({"/app/marked": marked, "/usr/bin/perl": "false"})
    async with await backend.start(SandboxSpec(Image(IMAGE)), changes=[work]) as sandbox:
        seen = await sandbox.run("""python3 -c 'import os; print(*os.listxattr("/app/marked"))'""")
    assert "system.posix_acl_access" in seen.text


def test_an_open_archive_outlives_the_name_of_its_snapshot():
    def holding(content):
        snapshot, entry = Snapshot(), tarfile.TarInfo("f")
        entry.size = len(content)
        with ArchiveWriter(snapshot.file) as writer:
            writer.add(entry, io.BytesIO(content))
        return snapshot

    with holding(b"mine").open() as archive, holding(b"else").open():
        assert archive.extractfile("f").read() == b"mine"
