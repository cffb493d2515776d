import re
from decimal import Decimal

import pytest

from gymwright.core.errors import DeclarationError
from gymwright.grading import verifiers
from gymwright.grading.verifiers import Forbidden, Number
from tests.support.grading import score


@pytest.mark.parametrize(
    ("written", "said"),
    [
        (
            "Number(1, tolerance='0.1')",
            "tolerance of Number must be a number that is not negative, not '0.1'",
        ),
        ("Math(None)", "expects an expression"),
        ("Math('x', timeout=0)", "timeout of Math must be a positive number"),
        ("Words('3')", "at_least of Words must be a number"),
        ("Pattern(re.compile('a'))", "pattern of Pattern must be text"),
        ("JsonSchema(dict)", "as a dict of plain data"),
        ("Protected(5)", "text, or a list of texts"),
        ("OnlyChanged(['contacts'])", "updated of OnlyChanged must be a mapping"),
        ("Cases(len, [Case([1], 1)])", "function of Cases must be text"),
        ("Cases('f', (Case([n], n) for n in (1, 2)))", "a list of at least one Case"),
        ("Cases('f', [Case([1], 1)], sandbox='python:3')", "must be a SandboxSpec"),
        ("Run('1', 2)", "stdout of Run must be text, not 2"),
        ("Run(args='a b')", "args of Run must be a list of texts"),
        ("Program(['./a'], [Run()])", "command of Program must be text"),
        ("Command('')", "not blank"),
        ("Command('make', '0')", "exit_code of Command must be a whole number"),
        ("Command('make', tests=5)", "tests must be a folder"),
        ("Pytest([5])", "turn_green of Pytest must be text"),
        ("InOrder({'a', 'b'})", "steps of InOrder must be a list"),
        ("Consulted(shown=5)", "shown of Consulted must be text"),
        ("Argument('tool', 'text', None)", "expected a verifier"),
        ("Judge('Good.', 5)", "a model's name, or an Endpoint"),
        ("Judge('Good.', scale=2.5)", "from 1 to 100"),
        ("Pairwise(None)", "criterion of Pairwise must be text"),
        ("RewardModel(None)", "a name on the Hub, or a folder"),
    ],
)
def test_a_wrong_argument_is_refused_when_the_verifier_is_made(written, said):
    with pytest.raises(DeclarationError, match=re.escape(said)):
        eval(written, {**vars(verifiers), "re": re})


async def test_a_decimal_is_a_number_and_a_set_is_a_list():
    assert await score(Number(1, tolerance=Decimal("0.1")), "1.1") == await score(Forbidden({"curl"})) == 1
