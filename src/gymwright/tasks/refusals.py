"""What a task may ask for that cannot be honoured. Running it anyway would give wrong rewards."""

import re
from collections.abc import Iterator
from pathlib import Path

from gymwright.core.errors import DeclarationError
from gymwright.tasks.config import TaskConfig

COMPOSE_FILES = ("docker-compose.yaml", "docker-compose.yml")

_HARMLESS_COMPOSE_KEYS = {
    "container_name",
    "init",
    "labels",
    "stdin_open",
    "stop_grace_period",
    "stop_signal",
    "tty",
}
_TALKS_TO_A_SERVICE = re.compile(
    r"""(localhost|127\.0\.0\.1)(['"]?, *|[:/])\d{2,5}|https?://(localhost|127\.0\.0\.1)|\b(pgrep|pidof|redis-cli|pg_isready)\b"""
)
_STARTS_A_SERVICE = re.compile(
    r"(?<![&>|])&[ \t]*($|#|sleep|disown|echo|\))"
    r"|\b(nohup|setsid|--daemonize|systemctl +(re)?start|service +\S+ +(re)?start|Popen)\b",
    re.MULTILINE,
)


class UnsupportedTask(DeclarationError):
    """A well-formed task that needs what we do not have."""


def refuse_unsupported(config: TaskConfig, folder: Path) -> None:
    if needs := list(dict.fromkeys(_needs(config, folder))):
        raise UnsupportedTask(f"it needs {'; and '.join(needs)}")


def _needs(config: TaskConfig, folder: Path) -> Iterator[str]:
    verifiers = [config.verifier, *(step.verifier for step in config.steps)]
    for table in filter(None, [config.environment, *(verifier.environment for verifier in verifiers)]):
        if table.gpus or table.gpu_types:
            yield "GPUs (gpus), which sandboxes do not have"
        if table.tpu:
            yield "a TPU (tpu), which sandboxes do not have"
        if table.os.lower() != "linux":
            yield f"the {table.os} operating system (os)"
        if table.mcp_servers:
            yield "MCP servers (mcp_servers), which are not offered as tools"
        if table.skills_dir:
            yield "skills (skills_dir), which are not offered to the agent"
    for context in (folder / "environment", folder / "tests", *folder.glob("steps/*/tests")):
        for name in COMPOSE_FILES:
            if (context / name).exists():
                yield from _compose_needs(context / name)
    artifacts = [*config.artifacts, *(artifact for step in config.steps for artifact in step.artifacts)]
    services = [artifact.service for artifact in artifacts]
    services += [hook.service for verifier in verifiers for hook in verifier.collect]
    for service in services:
        if service not in (None, "main"):
            yield f"the compose sidecar {service!r}"
    if _leans_on_a_live_service(config, folder):
        yield (
            "a service that stays alive while its tests run, and the grader starts afresh: give [gymwright] "
            'restart = "COMMAND", or restart = "" if none is needed'
        )


def _compose_needs(file: Path) -> Iterator[str]:
    import yaml  # slow to import, and few tasks need it

    if not file.is_file():
        raise DeclarationError(f"{file.name} must be a file")
    try:
        services = dict(yaml.safe_load(file.read_bytes())["services"])
        settings = set(services.pop("main", None) or ()) - _HARMLESS_COMPOSE_KEYS
    # A value that does not suit its tag, as in `!!timestamp x`, is no YAMLError.
    except (yaml.YAMLError, TypeError, LookupError, AttributeError, ValueError, RecursionError):
        raise DeclarationError(f"{file.name} is not a compose file with `services`") from None
    if services:
        yield f"compose sidecars ({file.name}: {', '.join(map(str, services))}), which sandboxes do not have"
    if settings:
        names = ", ".join(sorted(map(str, settings)))
        yield f"compose settings ({file.name}: {names}), which are not applied"


def _leans_on_a_live_service(config: TaskConfig, folder: Path) -> bool:
    """A guess from the text. Where it misses, the reference check still catches the task."""
    if config.gymwright.restart is not None or config.verifier.is_separate:
        return False
    tests = _text_of(folder, "tests/*", "steps/*/tests/*")
    if not _TALKS_TO_A_SERVICE.search(tests) or _STARTS_A_SERVICE.search(tests):
        return False
    checked = config.environment.healthcheck or any(step.healthcheck for step in config.steps)
    earlier = _text_of(folder, "solution/*", "steps/*/solution/*", "steps/*/workdir/setup.sh")
    return bool(
        checked
        or _STARTS_A_SERVICE.search(earlier)
        or "ENTRYPOINT" in _text_of(folder, "environment/Dockerfile")
    )


def _text_of(folder: Path, *patterns: str) -> str:
    files = [path for pattern in patterns for path in folder.glob(pattern) if path.is_file()]
    scripts = [
        path for path in files if path.suffix in ("", ".sh", ".py") and path.stat().st_size < 1_000_000
    ]
    return "\n".join(path.read_text(errors="replace") for path in scripts)
