"""A real container engine, a Debian image and a registry, none of which touches the machine's own."""

import fcntl
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

IMAGE = "localhost/test-debian:1"
NAME = "docker" if os.geteuid() == 0 else "podman"
_KEPT = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gymwright-tests"
_UNPACKED = Path(__file__).parents[2] / ".tools/usr"
os.environ["PATH"] += f":/usr/sbin:{_UNPACKED}/bin:{_UNPACKED}/sbin"

# The daemon has its own mounts, network and processes, and its cgroups lie beneath ours.
_DOCKERD = """set -e
mount -t tmpfs none /run
ip link set lo up
if [ "$(stat -f -c %T /sys/fs/cgroup)" = tmpfs ]; then
  umount --recursive /sys/fs/cgroup
  mount -t tmpfs none /sys/fs/cgroup
  for controller in $(cut -d: -f2 /proc/self/cgroup | grep -v =); do
    mkdir /sys/fs/cgroup/$controller && mount -t cgroup -o $controller none /sys/fs/cgroup/$controller
  done
fi
echo {} > "$0/daemon.json"
dockerd --config-file "$0/daemon.json" --data-root "$0/data" --exec-root "$0/run" --pidfile "$0/pid" \
  --host "unix://$0/socket" --iptables=false --ip-masq=false --exec-opt native.cgroupdriver=cgroupfs \
  --cgroup-parent "/$1" &
read -r _ || true
kill $!
wait
find /sys/fs/cgroup -depth -type d -path "*/$1*" -delete"""


def require(*programs):
    for program in programs:
        assert shutil.which(program), f"{program} is missing; run `make test`"


def run(*words, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, f"{words}: {done.stderr[-2000:]}"
    return done.stdout.strip()


def debian_archive(name="debian-3", packages="python3,python3-pytest,procps,curl,nginx-light"):
    """Return a root file system, made once for each user and `name` from the machine's package sources."""
    require("mmdebstrap")
    _KEPT.mkdir(parents=True, exist_ok=True)
    with (_KEPT / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (archive := _KEPT / f"{name}.tar").exists():
            flags = ["--variant=essential", f"--include={packages}", "--format=tar"]
            flags += [
                f"--dpkgopt=path-exclude=/usr/share/{part}/*" for part in ("doc", "man", "locale", "info")
            ]
            flags += ["--dpkgopt=path-include=/usr/share/man/man1"]  # a JDK's installer makes links there
            with (partial := _KEPT / f"{name}.partial").open("wb") as out:
                subprocess.run(["mmdebstrap", "--quiet", *flags, "bookworm", "-"], stdout=out, check=True)
            partial.rename(archive)
    return archive


def compilers_image():
    """Give the engine an image with a JDK and gcc, and return its name. The first call takes minutes."""
    name = "localhost/test-compilers:1"
    if not run(NAME, "images", "--quiet", name):
        run(NAME, "import", debian_archive("compilers-1", "default-jdk-headless,gcc,libc6-dev"), name)
    return name


@contextmanager
def engine():
    """Docker as root, and rootless Podman otherwise. Gives the variables that point a client at it."""
    folder = Path(tempfile.mkdtemp(prefix="gw"))
    start = docker_daemon if NAME == "docker" else _podman
    try:
        with start(folder) as variables:
            run(NAME, "import", debian_archive(), IMAGE, env=os.environ | variables)
            yield variables
    finally:
        shutil.rmtree(folder, ignore_errors=True)  # Podman's is gone already


@contextmanager
def docker_daemon(folder):
    """A daemon that keeps its socket and its images in the folder, and leaves them there."""
    require("dockerd", "docker", "ip")
    variables = {"DOCKER_HOST": f"unix://{folder}/socket", "DOCKER_BUILDKIT": "0"}
    apart = ["unshare", "--mount", "--net", "--cgroup", "--pid", "--fork", "--mount-proc"]
    with (folder / "log").open("w") as log:
        command = [*apart, "bash", "-c", _DOCKERD, folder, f"gymwright-tests-{folder.name}"]
        daemon = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True
        )
    try:
        deadline = time.monotonic() + 60
        while subprocess.run(["docker", "info"], env=os.environ | variables, capture_output=True).returncode:
            assert daemon.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()[-3000:]
            time.sleep(0.2)
        yield variables | {"TEST_ENGINE_NETWORK": f"/proc/{daemon.pid}/ns/net"}
    finally:
        daemon.communicate(timeout=120)


@contextmanager
def _podman(folder):
    require("podman", "runc", "newuidmap")
    with container_storage(folder) as variables:
        store = run("podman", "info", "--format={{.Store.GraphRoot}}", env=os.environ | variables)
        assert store.startswith(str(folder)), f"the tests would remove your containers in {store}"
        try:
            yield variables
        finally:
            run("podman", "rm", "--all", "--force", "--time=0", env=os.environ | variables)


@contextmanager
def container_storage(folder):
    """Gives the variables that make Podman and buildah keep all their state in the folder."""
    (folder / "run").mkdir(parents=True)
    (folder / "storage.conf").write_text(
        f'[storage]\ndriver = "overlay"\ngraphroot = "{folder}/data"\nrunroot = "{folder}/run/containers"\n'
        f'rootless_storage_path = "{folder}/data"\n'  # an ordinary user's Podman ignores `graphroot`
        '[storage.options.overlay]\nskip_mount_home = "true"\n'
    )
    (folder / "containers.conf").write_text(
        '[engine]\nruntime = "runc"\ncgroup_manager = "cgroupfs"\nevents_logger = "file"\n'
        '[containers]\nnetns = "host"\n'  # for builds; a network of their own would need /dev/net/tun
    )
    variables = {
        "CONTAINERS_STORAGE_CONF": str(folder / "storage.conf"),
        "CONTAINERS_CONF": str(folder / "containers.conf"),
        "XDG_RUNTIME_DIR": str(folder / "run"),
    }
    try:
        yield variables
    finally:
        as_owner = ["buildah", "unshare"] if os.geteuid() else []
        run(*as_owner, "rm", "-rf", folder / "data", env=os.environ | variables)
        for holder in folder.glob("run/libpod/tmp/pause.pid"):  # of rootless Podman's user namespace
            os.kill(int(holder.read_text()), signal.SIGTERM)
        shutil.rmtree(folder)


@contextmanager
def registry(folder, inside=()):
    """Debian's registry on loopback. `inside` is a command prefix that enters another network."""
    require("docker-registry")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    folder.mkdir(exist_ok=True)
    settings = (
        f"version: 0.1\nstorage: {{filesystem: {{rootdirectory: {folder}}}}}\nhttp: {{addr: '{address}'}}\n"
    )
    (folder / "config.yml").write_text(settings)
    command = [*inside, "docker-registry", "serve", folder / "config.yml"]
    bare = {"PATH": os.environ["PATH"]}  # it takes every REGISTRY_ variable for a setting
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=bare) as server,
    ):
        try:
            deadline = time.monotonic() + 30
            while "listening on" not in (folder / "log").read_text():
                assert time.monotonic() < deadline, (folder / "log").read_text()
                time.sleep(0.05)
            yield address
        finally:
            server.kill()
