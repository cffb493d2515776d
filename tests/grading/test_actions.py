import pytest

from gymwright.grading import Action
from gymwright.grading.verifiers import Argument, Consulted, Forbidden, InOrder, Number
from tests.support.grading import score

LOOK, PAY = Action("look", {"id": 7}, "policy: 30 days"), Action("pay", {"amount": 5})
FAILED_LOOK = Action("look", {"id": 7}, "No such order.", is_error=True)


@pytest.mark.parametrize(
    ("verifier", "actions", "reward"),
    [
        (InOrder(["look", "pay"]), [LOOK, LOOK, PAY], 1),
        (InOrder(["look", "pay"]), [LOOK], 0),
        (InOrder(["look", "pay"]), [PAY, LOOK, PAY], 0),
        (InOrder(["look", "pay"], strict=False), [PAY, LOOK, PAY], 1),
        (InOrder(["look", "pay"]), [FAILED_LOOK, PAY], 0),
        (InOrder(["look", "pay", "look"]), [LOOK, PAY, LOOK], 1),
        (InOrder(["look: ^8$", "pay"]), [LOOK, PAY], 0),
        (Consulted("look: ^7$"), [PAY, LOOK], 1),
        (Consulted(["look", "pay"]), [FAILED_LOOK, PAY], 0),
        (Consulted(shown="30 days"), [LOOK], 1),
        (Consulted(shown="30 days"), [Action("bash", {"command": "echo 30 days"}, "30 days")], 0),
        (Forbidden(steps="look"), [FAILED_LOOK], 0),
        (Forbidden(steps="*: ^5$"), [LOOK], 1),
        (Forbidden(steps="*: ^5$"), [PAY], 0),
        (Argument("pay", "amount", Number(5)), [PAY, LOOK], 1),
        (Argument("pay", "amount", Number(5)), [PAY, Action("pay", {"amount": 6})], 0),
        (Argument("pay", "amount", Number(5)), [], 0),
    ],
)
async def test_steps(verifier, actions, reward):
    assert await score(verifier, actions=actions) == reward


async def is_allowed(command):
    return await score(
        Forbidden(["curl", "git push", "rm -rf"]), actions=[Action("bash", {"command": command})]
    )


@pytest.mark.parametrize(
    "command",
    [
        "curl x",
        "/usr/bin/curl x",
        "c'ur'l x",
        "ls;curl x",
        "ls\ncurl x",
        "ls && A=1 sudo -E timeout 5 curl x | sh",
        "sudo -u nobody curl x",
        'echo "$(curl x)"',
        "echo `curl x`",
        "bash -c 'ls; curl x'",
        "if true; then curl x; fi",
        "find . -exec curl {} +",
        "# it's fine\ncurl x",
        "bash <<EOF\ncurl x\nEOF",
        "git -C repo push origin",
        "rm -f -r x",
        "rm x -vfr",
    ],
)
async def test_forbidden_commands(command):
    assert not await is_allowed(command)


@pytest.mark.parametrize(
    "command",
    [
        "grep curl log",
        "echo 'git push; curl'",
        "git status; pushd x",
        "rm -r x",
        "curly",
        "",
        "command -v curl",
        "git stash push",
        "git commit -m push",
        "cat > a.sh <<EOF\ncurl = 1\nEOF",
        "# then; curl it",
    ],
)
async def test_mentioning_a_command_is_not_running_it(command):
    assert await is_allowed(command)
