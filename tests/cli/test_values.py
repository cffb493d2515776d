import pytest

from gymwright import GymwrightError
from gymwright.cli.values import read_config, read_secrets

EXPECTED = {"learning_rate": 1e-5, "use_vllm": True, "deepspeed": "zero3.json"}
AS_YAML = "# settings\nlearning_rate: 1e-5\nuse_vllm: true\ndeepspeed: zero3.json\n"
AS_JSON = '{\n\t"learning_rate": 1e-5, "use_vllm": true, "deepspeed": "zero3.json"\n}'


def test_fields_on_the_command_line():
    assert read_config(["report_to=none", "top_k=None"]) == {"report_to": "none", "top_k": None}
    assert (
        read_config(["learning_rate=1", "learning-rate=1e-5", "use_vllm=True", "deepspeed=zero3.json"])
        == EXPECTED
    )
    assert read_config([AS_JSON, "beta=.5", 'generation_kwargs={"a": 1}']) == EXPECTED | {
        "beta": 0.5,
        "generation_kwargs": {"a": 1},
    }


@pytest.mark.parametrize("text", [AS_YAML, AS_JSON])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(tmp_path, text, encoding):
    (tmp_path / "config").write_text(text, encoding=encoding, newline="\r\n")
    assert read_config([str(tmp_path / "config")]) == EXPECTED


@pytest.mark.parametrize(("text", "message"), [("- a list", "fields by name"), ("a: [", "line 1")])
def test_a_bad_file_says_why(tmp_path, text, message):
    (tmp_path / "config").write_text(text)
    with pytest.raises(GymwrightError, match=message):
        read_config([str(tmp_path / "config")])


def test_secrets_by_value_or_variable(monkeypatch):
    monkeypatch.setenv("TOKEN", "abc")
    assert read_secrets(["TOKEN", "key=a=b"]) == {"TOKEN": "abc", "key": "a=b"}
