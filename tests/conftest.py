import os
import sys
from contextlib import ExitStack

import pytest

from gymwright import Server
from gymwright.grading.control import CLEAN_RUNS, RETRYING_SECONDS
from gymwright.sandbox import get_backend
from tests.support import engine, images, judges, lab

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_UPDATE_CHECK="1", TRL_EXPERIMENTAL_SILENCE="1")
os.environ["UV_PYTHON_DOWNLOADS"] = "never"
for name in [name for name in os.environ if name.startswith(("OPENREWARD_", "GYMWRIGHT_"))]:
    del os.environ[name]


# `make test-fast` leaves out the tests that have one of these markers or fixtures, or whose ids start so.
NOT_FAST_MARKERS = set(
    "torch thorough agents browser cgroups containers install interop scale trainers".split()
)
NOT_FAST_FIXTURES = {"engine_variables", "model_options"}
NEEDS_TORCH = (
    "tests/trl/",
    "tests/trl/test_adapter.py::test_a_pickled_spec",
    "tests/grading/test_local_models.py",
    "tests/grading/test_reward_model.py",
    "tests/repair/test_reading_rows.py::test_a_hub",
    "tests/cli/test_commands.py::test_a_mistake_is_one_line_and_exit_2[train",
)
NEEDS_A_PEER = (
    "tests/ors/test_peers.py",
    "tests/openreward/test_environments.py::test_the_cli_tools_have",
    "tests/authoring/test_conversations.py::test_a_plain_client",
)
# These start Chromium, or many sandboxes and processes. With them the suite would take nearly twice as long.
TOO_SLOW = (
    "tests/audit/test_attacks.py",
    "tests/cli/test_new.py",
    "tests/cli/test_shell.py",
    "tests/data/test_public_data.py",
    "tests/examples/",
    "tests/grading/test_named_tests.py",
    "tests/openreward/",
    "tests/repair/test_from_repo.py",
    "tests/runs/test_signal.py::test_gsm8ks",
    "tests/tasks/test_blame.py",
    "tests/tasks/test_guard.py",
    "tests/tasks/test_lock.py",
    "tests/tasks/test_settings.py",
)
# Exceptions to the lists above. Where several entries match a test, the longest one decides.
FAST = ("tests/trl/test_adapter.py", "tests/trl/test_stopping.py")
# Starting a container takes a second, so all cases on the engine take half an hour. Without `FULL=1`, only
# the first case of each of these tests runs there. They cover what differs on an engine.
ALWAYS_ON_THE_ENGINE = {
    "test_the_reference_earns_1_and_the_untouched_world_0",
    "test_a_cheat_that_works_in_the_agents_sandbox_earns_0",
    "test_a_runaway_agent_is_graded_on_what_it_left",
    "test_an_agents_sandbox_killed_from_outside_is_invalid",
    "test_an_agent_that_kills_process_1_is_still_graded",
    "test_by_default_the_grader_gets_work_from_anywhere_with_no_reference_to_show_where",
    "test_agent_and_verifier_run_as_their_own_users",
    "test_a_program_in_any_language_cannot_write_the_reward",
    "test_sidecars_start_in_order_and_the_agent_and_the_grader_reach_them_by_name",
    "test_they_download_once_and_nobody_else_gains_a_network",
    "test_every_transport_and_what_an_agent_can_do_to_it",
}
# Slow cases of which a close relative always runs. A test is listed if its id has all of an entry's words.
VARIANTS_ONLY_IN_FULL = (
    "audit/test_auditing.py test_a_served_task_folder",
    "audit/test_bundled.py test_every_example_passes[web",
    "cli/test_commands.py test_a_short_run_of_invalid_rollouts",
    "cli/test_commands.py test_interrupting_train",
    "cli/test_new.py test_a_git_folder",
    f"cli/test_shell.py {engine.NAME}",
    "examples/ test_it_conforms web",
    "examples/ test_references_earn_one repair",
    f"grading/ test_on_both_back_ends {engine.NAME}",
    f"harness/test_command.py {engine.NAME}",
    "repair/test_from_repo.py test_a_repository_becomes_tasks",
    f"runs/test_regrade.py {engine.NAME}",
    f"sandbox/test_images.py test_a_build_takes {engine.NAME}",
    "scale/test_ray.py test_an_actor_that_is_blocked",
    "tasks/test_blame.py test_a_loop_is_graded False",
    "tasks/test_blame.py test_a_script_that_dies_by_chance [reference",
    "tasks/test_blame.py test_right_answers_that_are_graded_together_pass[cases",
    "tasks/test_check.py test_tests_that_never_ran memory-reference",
    "tasks/test_guard.py test_reading_a_hidden_test_as_a_traceback_would [cp",
    "tasks/test_guard.py test_tampering_with_pytest pytest-reference",
    "tasks/test_protection.py test_no_change_to_the_graders_tools -reference",
    "tasks/test_services.py -reference]",
    "trl/test_harnessed.py test_mini_swe_agents_tokens",
    "trl/test_ranks.py test_the_ranks_share_the_hosts_limit",
    "trl/test_ranks.py test_too_many_invalid_rollouts",
    "trl/test_task_folders.py test_a_step_through_the_spec[True",
)


def is_listed_as_not_fast(test_id):
    """Return whether the lists above leave a test, or a whole file, out of `make test-fast`."""
    matches = [
        start for start in (*NEEDS_TORCH, *NEEDS_A_PEER, *TOO_SLOW, *FAST) if test_id.startswith(start)
    ]
    return bool(matches) and max(matches, key=len) not in FAST


def is_fast(item):
    """Return whether `make test-fast` runs this test."""
    return not (
        NOT_FAST_MARKERS & {marker.name for marker in item.iter_markers()}
        or NOT_FAST_FIXTURES & set(item.fixturenames)
        or is_listed_as_not_fast(item.nodeid)
    )


def only_in_full(items):
    """Yield the tests that need `FULL=1`: the listed variants, and most container tests."""
    for words in map(str.split, VARIANTS_ONLY_IN_FULL):
        yield from (item for item in items if all(word in item.nodeid for word in words))
    seen = set()
    for item in filter(lambda item: item.get_closest_marker("containers"), items):
        if item.originalname in seen or item.originalname not in ALWAYS_ON_THE_ENGINE:
            yield item
        seen.add(item.originalname)


def pytest_configure(config):
    """Block the train extra under `-m fast`, so that a test which needs it fails even if it is installed."""
    if config.option.markexpr == "fast":
        sys.modules.update(dict.fromkeys(["accelerate", "datasets", "peft", "torch", "transformers", "trl"]))


def pytest_ignore_collect(collection_path, config):
    """Under `-m fast`, do not even import the files that are left out, since some of them import torch."""
    if config.option.markexpr == "fast" and collection_path.is_file():
        return is_listed_as_not_fast(collection_path.relative_to(config.rootpath).as_posix()) or None
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Mark each test with the suite that runs it.

    Task folders in containers are slow, so they have their own suite. The other tests that use the container
    engine share one worker, so that the engine starts only once.
    """
    for item in items:
        backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
        if backend == engine.NAME and item.path.parent.name == "tasks":
            item.add_marker(pytest.mark.containers)
            item.add_marker(pytest.mark.timeout(600))
        elif "engine_variables" in item.fixturenames and item.path.parent.name != "tasks":
            item.add_marker(pytest.mark.xdist_group("engine"))
        if is_fast(item):
            item.add_marker(pytest.mark.fast)
    if not os.environ.get("FULL"):
        left_out = set(only_in_full(items))
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("GYMWRIGHT_IMAGE_TOOL", "skopeo")  # the one that keeps no state on the machine
    monkeypatch.setenv("GYMWRIGHT_STORE", str(tmp_path / "store"))
    for known in ("_keys", "_variables"):  # a process remembers the secrets that it has been given
        monkeypatch.setattr(f"gymwright.core.secrets.{known}", set())
    lab.reset()
    yield
    lab.GATE.set()


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory):
    yield tmp_path_factory.mktemp("cache")
    # Files of other users, which an ordinary user cannot remove without the supervisor.
    for cache in tmp_path_factory.getbasetemp().glob("**/gymwright/roots"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("XDG_CACHE_HOME", str(cache.parents[1]))
            get_backend("bubblewrap").clear_cache()


@pytest.fixture
def sandboxed(isolated, shared_cache, monkeypatch):
    """For tests that start sandboxes: images are unpacked once for all of them."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(shared_cache))
    # Most graders here never fail by chance, and to rule that out would take most of their tests' time.
    monkeypatch.setattr("gymwright.grading.control.CLEAN_RUNS", 2)
    monkeypatch.setattr("gymwright.grading.control.RETRYING_SECONDS", 0)


@pytest.fixture
def all_control_runs(sandboxed, monkeypatch):
    """For sandboxed tests of graders that fail by chance: a control runs as often as it does for users."""
    monkeypatch.setattr("gymwright.grading.control.CLEAN_RUNS", CLEAN_RUNS)
    monkeypatch.setattr("gymwright.grading.control.RETRYING_SECONDS", RETRYING_SECONDS)


@pytest.fixture
def registry(isolated, tmp_path, monkeypatch):
    """Publishes small images for bubblewrap to pull, into a cache that starts empty."""
    published = images.Registry(tmp_path / "registry")
    for name, value in published.variables.items():
        monkeypatch.setenv(name, value)
    yield published
    get_backend("bubblewrap").clear_cache()


@pytest.fixture(scope="session")
def engine_variables():
    with engine.engine() as variables:
        yield variables


@pytest.fixture
def with_engine(sandboxed, engine_variables, monkeypatch):
    """The engine has `engine.IMAGE`, and is the tool that bubblewrap takes images from."""
    for name, value in {**engine_variables, "GYMWRIGHT_IMAGE_TOOL": engine.NAME}.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(params=["bubblewrap", engine.NAME])
def backend(request, with_engine, monkeypatch):
    monkeypatch.setenv("GYMWRIGHT_SANDBOX", request.param)
    return get_backend()


@pytest.fixture
def serve():
    """Serve environments, or a Server, on a real socket; gives the URL."""
    with ExitStack() as stack:

        def start(*environments, **options):
            ready = (
                environments[0] if isinstance(environments[0], Server) else Server(environments, **options)
            )
            return stack.enter_context(ready.listen())

        yield start
        lab.GATE.set()


@pytest.fixture
def judge(monkeypatch):
    """A scripted model behind both APIs, and the default judge. It passes everything until told otherwise."""
    with judges.serving() as scripted:
        monkeypatch.setenv("GYMWRIGHT_JUDGE_MODEL", "scripted")
        monkeypatch.setenv("GYMWRIGHT_JUDGE_URL", f"{scripted.url}/v1")
        monkeypatch.setenv("GYMWRIGHT_PATIENCE", "0")  # or a fault that lasts would be waited out
        yield scripted


@pytest.fixture(params=["in process", "over HTTP"])
def place(request, serve):
    """A target for an environment, each way: whatever holds in process must hold over the wire."""
    return serve if request.param == "over HTTP" else lambda environment, **_: environment
