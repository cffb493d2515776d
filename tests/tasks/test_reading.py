"""Loading a folder. No sandbox starts."""

import pytest

from gymwright import GymwrightError, load
from gymwright.sandbox import Network
from tests.support.tasks import read_tasks, write_task


def composed(text):
    return {"environment/docker-compose.yaml": f"services: {{{text}}}"}


def test_old_spellings_mean_what_new_ones_do(tmp_path, caplog):
    old = 'version = "1.0"\n[environment]\nmemory = "1.5G"\nstorage = "512M"\nallow_internet = false'
    new = '[environment]\nmemory_mb = 1536\nstorage_mb = 512\nnetwork_mode = "no-network"'
    write_task(tmp_path / "old", old), write_task(tmp_path / "new", new)
    first, second = read_tasks(tmp_path)
    assert first.spec == second.spec and first.spec.limits.memory_mb == 1536 and not caplog.text


@pytest.mark.parametrize(
    ("settings", "agent", "grader"),
    [
        ("", None, None),
        ("environment.allow_internet = true", "open", "open"),
        ('environment = {allow_internet = true, network_mode = "no-network"}', "none", "none"),
        ('verifier.network_mode = "public"', None, "open"),
        ('agent = {network_mode = "allowlist", allowed_hosts = ["*.a.test"]}', "*.a.test", None),
    ],
)
def test_each_phases_network_rule(tmp_path, settings, agent, grader):
    [step] = read_tasks(write_task(tmp_path, settings))[0].steps
    assert [step.network, step.grading.network] == [rule and Network.parse(rule) for rule in (agent, grader)]
    [step] = read_tasks(tmp_path, network="b.test")[0].steps
    assert step.network == step.grading.network == Network("allowlist", ["b.test"])


def test_a_step_may_have_any_folders_name_and_a_verifier_of_its_own(tmp_path):
    settings = """verifier.environment_mode = "shared"
    steps = [{name = "c++ port", verifier.environment.docker_image = "gcc"}, {name = "b"}]"""
    files = {f"steps/{name}/instruction.md": "Go." for name in ("c++ port", "b")}
    port, other = read_tasks(write_task(tmp_path, settings, files=files))[0].steps
    assert (port.name, port.grading.spec.image.name, port.grading.hand_over) == (
        "c++ port",
        "gcc",
        "artifacts",
    )
    assert other.grading.hand_over == "all"


def test_a_compose_file_may_build_from_the_whole_task(tmp_path):
    text = "main: {build: {context: '${CONTEXT_DIR}/..', dockerfile: '${CONTEXT_DIR}/Dockerfile'}}"
    image = read_tasks(write_task(tmp_path, files=composed(text) | {"environment/Dockerfile": ""}))[
        0
    ].spec.image
    assert (image.build, image.dockerfile) == (str(tmp_path), "environment/Dockerfile")


def test_a_compose_file_gives_services_in_the_order_of_their_needs(tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "hunter2")
    text = """
    main: {depends_on: [api], volumes: ['${HOST_VERIFIER_LOGS_PATH}:${ENV_VERIFIER_LOGS_PATH}']},
    api: {image: a, command: 'serve "a b" $$HOME', ports: ['1:8000'],
          depends_on: {db: {condition: service_healthy}},
          environment: [KEY, 'A=${KEY:-none}'], hostname: www},
    db: {image: b, healthcheck: {test: [CMD, ping, a b], interval: 1m30s},
         mem_limit: 1g, environment: {B: true}}"""
    services = read_tasks(write_task(tmp_path, files=composed(text)))[0].services
    db, api, main = services.values()
    assert list(services) == ["db", "api", "main"] and not main.mounts
    assert (api.command, api.ports, api.aliases) == (["serve", "a b", "$HOME"], [8000], ["api", "www"])
    assert (api.spec.env, db.spec.env, db.spec.limits.memory_mb) == ({"A": "none"}, {"B": "true"}, 1024)
    assert (db.healthcheck.command, db.healthcheck.interval_sec) == ("ping 'a b'", 90)
    assert read_tasks(tmp_path, allow_env=["KEY"])[0].services["api"].spec.env == {
        "KEY": "hunter2",
        "A": "hunter2",
    }


@pytest.mark.parametrize(
    ("settings", "files", "named"),
    [
        ("environment.gpus = 1", {}, "GPUs"),
        ('environment.os = "windows"', {}, "windows"),
        ('environment.mcp_servers = [{name = "a"}]', {}, "mcp_servers.0: .* needs a url"),
        ('environment.mcp_servers = [{name = "a", url = "https://a.test"}]', {}, "MCP server at"),
        ("", composed("main: {privileged: true}"), "privileged for main"),
        ("", composed("db: {image: a, volumes: ['/etc:/x']}"), "'/etc' is not in the task's folder"),
        ("", composed("db: {build: ../..}"), "not in the task's folder"),
        ("", composed("main: {volumes: ['v:/x']}, db: {image: a, volumes: ['v:/x']}"), "volume v, shared"),
        ("", composed("db: {image: a, networks: [back]}"), "db out of the agent's reach"),
        ("", composed("main: {depends_on: [db]}"), "depends_on names 'db'"),
        ("", composed("db: {}"), "neither an image nor a build"),
        ("gymwright.reward_weights = {a = 0}", {}, "at least one weight"),
        ("[agent", {}, "not valid TOML.*"),
        ('agent.timeout_sec = "soon"', {}, "agent.timeout_sec: should be a valid number, not 'soon'"),
        ("agent.timeout_sec = true", {}, "agent.timeout_sec: it cannot be true or false"),
        ("environment.memory_mb = true", {}, "memory_mb: it cannot be true or false"),
        ("agent.user = false", {}, "agent.user: it cannot be true or false"),
        ("agent = 5", {}, "agent: should be a table, not 5"),
        ("[[steps]]", {}, "steps.0.name is missing"),
        ('environment.workdir = "app"', {}, "environment.workdir: 'app' must be an absolute path"),
        ("gymwright.reward_floor = 1", {}, "reward_floor must be below reward_maximum"),
        ("gymwright.memory_mb = 5", {}, r"belongs in \[environment\]"),
        ("verifier.timeout_sec = nan", {}, "verifier.timeout_sec"),
        ('environment = {memory = "1G", memory_mb = 5}', {}, "disagree"),
        ('gymwright.handover = "tree"', {}, r"did you mean hand_over\?"),
        ('artifacts = ["/app/../etc"]', {}, "without '..'"),
        ('agent.user = "a; b"', {}, "agent.user: .* not a user"),
        ('agent.allowed_hosts = ["a.test"]', {}, "needs network_mode"),
        ('steps = [{name = "../other"}]', {}, "steps.0.name"),
        ('environment.docker_image = "--privileged"', {}, "not the name of an image"),
        ("", {"instruction.md": None}, "instruction.md is missing"),
        ("", {"instruction.md": "<!-- canary 1 -->\n"}, "instruction.md is empty"),
        ("", {"instruction.md": b"one\ncaf\xe9"}, "not UTF-8, at line 2"),
        (None, {"instruction.md": None, "instructions.md": "Go."}, "instruction.md is missing"),
        ("", {"tests/test.sh": None}, "tests/test.sh is missing"),
        ("", {"tests/test.sh": b"#!/bin/bash\r\n"}, "Unix line endings"),
    ],
)
def test_what_cannot_be_played_is_refused_by_name_at_load(tmp_path, settings, files, named):
    write_task(tmp_path / "sound"), write_task(tmp_path / "odd", settings, files=files)
    with pytest.raises(GymwrightError, match=f"task odd: .*{named}"):
        load(tmp_path)


def test_broken_and_unsupported_tasks_are_listed_together_and_can_be_left_out(tmp_path, caplog):
    write_task(tmp_path / "sound"), write_task(tmp_path / "gpu", "environment.gpus = 1")
    write_task(tmp_path / "broken", "["), write_task(tmp_path / "compose", files=composed("]"))
    with pytest.raises(GymwrightError, match=r"(?s)task broken.*task compose.*task gpu.*--skip-unsupported"):
        read_tasks(tmp_path)
    assert [task.name for task in read_tasks(tmp_path, skip_unsupported=True)] == ["sound"]
    assert "left out 3 of 4: task broken" in caplog.text


def test_parts_that_will_not_be_used_are_warned_of(tmp_path, caplog):
    write_task(tmp_path, 'gymwright.image = "host"', files={"environment/Dockerfile": "", "steps/b/x": ""})
    (tmp_path / "tests/expected").symlink_to("../expected")
    read_tasks(tmp_path)
    for warning in ("the Dockerfile is not run", "steps/b is not played", "tests/expected links out"):
        assert warning in caplog.text


def test_a_misspelt_part_is_warned_of(tmp_path, caplog):
    read_tasks(write_task(tmp_path, None, files={"Task.toml": "", "enviroment/given": "", "README.md": ""}))
    assert [message.partition(": ")[2] for message in caplog.messages] == [
        "Task.toml is not used (did you mean task.toml?)",
        "enviroment is not used (did you mean environment?)",
    ]


@pytest.mark.parametrize(
    ("option", "said"),
    [
        ({"image": "a b"}, "'a b' is not the name of an image"),
        ({"network": "https://a.test"}, "'https://a.test' is not a host name"),
        ({"allow_env": ["KEY=hunter2"]}, "--allow-env takes one variable's name"),
    ],
)
def test_a_bad_option_is_not_blamed_on_a_task(tmp_path, option, said):
    with pytest.raises(GymwrightError, match=f"^{said}"):
        read_tasks(write_task(tmp_path), **option)


def test_a_word_that_is_no_network_rule_is_warned_of(tmp_path, caplog):
    read_tasks(write_task(tmp_path), network="a.test")
    assert not caplog.text
    read_tasks(tmp_path, network="opne")
    assert "--network opne allows only a host of that name" in caplog.text


def test_a_typo_in_harbors_tables_is_a_warning(tmp_path, caplog):
    read_tasks(write_task(tmp_path, "verifier.timeout_secs = 5\nmetadata.anything = 1"))
    assert (
        "verifier.timeout_secs (did you mean timeout_sec?)" in caplog.text and "anything" not in caplog.text
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_instruction_loses_its_canary_however_it_was_saved(tmp_path, encoding):
    text = "<!-- harbor-canary GUID 1 -->\r\n# CANARY\r\n\r\n# Café\r\nFeed the canary.\r\n"
    [task] = read_tasks(write_task(tmp_path, files={"instruction.md": text.encode(encoding)}))
    assert task.steps[0].instruction == "# Café\nFeed the canary."


def test_a_link_cannot_bring_the_hosts_files_into_a_prompt(tmp_path):
    (tmp_path / "secret").write_text("key")
    task = write_task(tmp_path / "task", files={"instruction.md": None})
    (task / "instruction.md").symlink_to(tmp_path / "secret")
    with pytest.raises(GymwrightError, match="links to outside"):
        load(task)


def test_splits_and_names(tmp_path):
    for place, settings in {
        "train/a": 'task.name = "org/a"',
        "test/b": 'task.name = "org/twin"',
        "more/c": 'task.name = "org/twin"\ngymwright.split = "validation"',
        ".hidden/d": "",
    }.items():
        write_task(tmp_path / place, settings)
    found = {task.name: task.split for task in read_tasks(tmp_path)}
    assert found == {"org/a": "train", "test/b": "test", "more/c": "validation"}
    with pytest.raises(GymwrightError, match="holds no task"):
        load(tmp_path / "train/a/tests")


def test_which_image_a_task_gets(tmp_path):
    write_task(tmp_path / "a", files={"environment/Dockerfile": "FROM x"})
    write_task(tmp_path / "b", 'environment.docker_image = "x:1"', files={"environment/data": ""})
    write_task(tmp_path / "c")
    built, pulled, plain = (task.spec.image for task in read_tasks(tmp_path))
    assert built.build and not built.files and pulled.name == "x:1" and pulled.files and plain.is_host
    assert {(task.spec.image.name, task.spec.image.build) for task in read_tasks(tmp_path, image="y")} == {
        ("y", None)
    }
