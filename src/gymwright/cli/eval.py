"""`gymwright eval`."""

import asyncio
import json
import os
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from enum import StrEnum, auto
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from gymwright.cli import flags
from gymwright.cli.values import read_config, read_secrets
from gymwright.core.errors import GymwrightError, Unsupported
from gymwright.targets import load

if TYPE_CHECKING:
    from gymwright.models import Policy
    from gymwright.runs.summary import Summary

_MODEL = "Model"


class PolicyName(StrEnum):
    OPENAI = auto()
    ANTHROPIC = auto()
    LOCAL = auto()
    REFERENCE = auto()
    NOOP = auto()


def eval(
    target: flags.OneTarget,
    model: Annotated[
        str | None, Option(help="Its name at the API, on the Hub, or a folder.", rich_help_panel=_MODEL)
    ] = None,
    base_url: Annotated[
        str | None, Option(help="Such as http://127.0.0.1:8000/v1.", rich_help_panel=_MODEL)
    ] = None,
    policy: Annotated[
        PolicyName | None,
        Option(
            help="What plays.",
            show_default="local for owner/name with no URL; else openai",
            rich_help_panel=_MODEL,
        ),
    ] = None,
    model_key: Annotated[
        str | None,
        Option(envvar="GYMWRIGHT_MODEL_KEY", help="The key for --base-url.", rich_help_panel=_MODEL),
    ] = None,
    temperature: Annotated[float | None, Option(min=0, help="For sampling.", rich_help_panel=_MODEL)] = None,
    max_tokens: Annotated[int, Option(min=1, help="Of one reply.", rich_help_panel=_MODEL)] = 4096,
    request: Annotated[
        list[str] | None, Option(help="Another field of each request, as name=value.", rich_help_panel=_MODEL)
    ] = None,
    chat_template: Annotated[
        str | None, Option(help="For a local model: a Jinja file, or one of TRL's.", rich_help_panel=_MODEL)
    ] = None,
    group: Annotated[int, Option(min=1, help="Rollouts of each task.")] = 1,
    split: Annotated[str, Option(help="The split to play.")] = "train",
    num_tasks: Annotated[int | None, Option(min=1, help="Play its first tasks only.")] = None,
    selection: flags.SelectionFile = None,
    seed: Annotated[int, Option(help="For episodes.")] = 0,
    reward: flags.RewardRule = None,
    concurrency: flags.Concurrency = 16,
    retries: Annotated[int, Option(min=0, help="More attempts at an invalid rollout.")] = 2,
    timeout: flags.Timeout = 3600,
    store: flags.StoreFolder = None,
    resume: Annotated[bool, Option("--resume", help="Go on with the last run of this same command.")] = False,
    as_json: flags.AsJSON = False,
    harness: flags.HarnessOptions = None,
    agent: flags.AgentCommand = None,
    agent_files: flags.AgentFiles = None,
    env_name: flags.EnvName = None,
    api_key: flags.ApiKey = None,
    author_key: flags.AuthorKey = None,
    secret: flags.SecretValues = None,
    sandbox: flags.SandboxName = None,
    image: flags.ImageName = None,
    network: flags.NetworkRule = None,
    allow_env: flags.AllowEnv = None,
    skip_unsupported: flags.SkipUnsupported = False,
) -> None:
    """Play a model through an environment, and store every rollout."""
    from gymwright.cli.progress import RunProgress, described, table
    from gymwright.harness import HarnessSettings, agent_for
    from gymwright.runs import Evaluation, Store, TaskSelection, evaluate
    from gymwright.runs.origin import origin_of

    options = flags.task_options(sandbox, image, network, allow_env, skip_unsupported)
    options |= {"env_name": env_name, "api_key": api_key, "author_key": author_key}
    settings = HarnessSettings.of(read_config(harness or (), "--harness")).model_dump(exclude_unset=True)
    sampling = {"temperature": temperature, "max_tokens": max_tokens}
    chosen = policy or _likely_policy(model, base_url)

    async def run() -> "Summary":
        async with load(target, **options) as gym:
            if chosen == PolicyName.REFERENCE and not gym.info.has_reference:
                raise Unsupported(f"{gym.info.name} has no reference, or gives it only with --author-key")
            selected = TaskSelection.read(selection).of(gym.info) if selection else None
            plan = Evaluation(
                split=selected.split if selected else split,
                num_tasks=num_tasks,
                indices=selected.indices if selected else None,
                group=group,
                seed=seed,
                dense=reward == flags.Reward.SUM if reward else None,
                retries=retries,
                concurrency=concurrency,
                timeout=timeout,
                secrets=read_secrets(secret or ()),
                keys=[api_key, author_key],
            )
            await gym.check_split(plan.split)
            made = _policy(
                chosen,
                model,
                base_url,
                model_key,
                sampling,
                read_config(request or (), "--request"),
                chat_template,
            )
            player, origin = agent_for(made, settings, agent, agent_files), origin_of(gym, target, options)
            with Store(store) as kept, progress:
                return await evaluate(gym, player, kept, plan, origin=origin, resume=resume, watch=progress)

    progress = RunProgress()
    try:
        with redirect_stdout(sys.stderr):  # environments print; standard output is the report's
            summary = asyncio.run(run())
    except (KeyboardInterrupt, GymwrightError):
        if progress.run and progress.done:
            print(f"Run {progress.run.id} is kept as far as it got; add --resume to go on.", file=sys.stderr)
        raise
    print(json.dumps(asdict(summary)) if as_json else table(described(summary)))
    if summary.invalid > summary.rollouts / 2:
        raise Exit(1)


def _likely_policy(model: str | None, base_url: str | None) -> PolicyName:
    is_local = (
        model
        and ("/" in model or Path(model).is_dir())
        and not (base_url or os.environ.get("OPENAI_BASE_URL"))
    )
    return PolicyName.LOCAL if is_local else PolicyName.OPENAI


def _policy(
    name: PolicyName,
    model: str | None,
    base_url: str | None,
    key: str | None,
    sampling: dict[str, Any],
    extra: dict[str, Any],
    chat_template: str | None,
) -> "Policy":
    from gymwright.models import Endpoint, Noop, Reference

    if name in (PolicyName.REFERENCE, PolicyName.NOOP):
        return Noop() if name == PolicyName.NOOP else Reference()
    if not model:
        raise GymwrightError("say what is to play: --model with --base-url, or --policy reference or noop")
    if name == PolicyName.LOCAL:
        from gymwright.models.local import load_local

        return load_local(model, chat_template=chat_template, **sampling)
    if chat_template:
        raise GymwrightError("--chat-template is for a local model; give a server its own when you start it")
    api: Any = name.value
    if not (
        base_url or key or any(os.environ.get(f"{api.upper()}_{part}") for part in ("API_KEY", "BASE_URL"))
    ):
        raise GymwrightError(f"give {model}'s server with --base-url, or set {api.upper()}_API_KEY")
    endpoint = Endpoint(model, base_url, api, key, timeout=600, extra=extra, **sampling)
    endpoint.require()
    return endpoint
