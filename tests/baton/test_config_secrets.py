"""Secrets in a cluster file or on the command line arrive whole, and are never printed or lost."""

import itertools
import string

import pytest

from baton import ConfigError, load_config
from baton.config_file import parse_override
from orchestrator.cli import main, serve
from orchestrator.frontends.access import AccessPolicy

SECRET = "hunter7f3a9c"


@pytest.fixture
def load(tmp_path):
    def load_text(text, overrides=None):
        path = tmp_path / "cluster.yaml"
        path.write_text(text)
        return load_config(path, overrides)

    return load_text


def assert_hides_the_secret(error):
    """Checks the error and all that it is chained to, even those that a traceback leaves out."""
    while error:
        assert "7f3a9c" not in f"{error} {error!r}"
        error = error.__cause__ or error.__context__


@pytest.mark.parametrize("written", ["${MY_KEY}", "'${MY_KEY}'", "$MY_KEY"])
def test_the_key_may_come_from_a_variable(load, monkeypatch, written):
    monkeypatch.setenv("MY_KEY", "a$b${NOT_AGAIN}")
    assert load(f"api_key: {written}").api_key == "a$b${NOT_AGAIN}"


@pytest.mark.parametrize("value", [None, ""])
def test_a_variable_that_is_missing_or_empty_is_named(load, monkeypatch, value):
    monkeypatch.delenv("MY_KEY", raising=False)
    if value is not None:
        monkeypatch.setenv("MY_KEY", value)
    with pytest.raises(
        ConfigError, match="line 1, column 10: api_key names the environment variable MY_KEY"
    ):
        load("api_key: ${MY_KEY}")
    assert load("api_key: ${MY_KEY}", {"api_key": "other"}).api_key == "other"


def test_other_settings_take_variables_too_but_a_template_keeps_its_dollars(load, monkeypatch):
    monkeypatch.setenv("ROOT", "/srv")
    monkeypatch.setenv("PORT", "9000")
    config = load(
        "model: ${ROOT}/m\nport: ${PORT}\nchat_template: ${ROOT}/t.jinja\napi_key: pa$$word$"
    )
    assert (config.model, config.port, config.chat_template) == ("/srv/m", 9000, "/srv/t.jinja")
    assert config.api_key == "pa$$word$"
    template = (
        "{% set api_key = 1 %}Pay ${{ price }}, or ${ROOT}. "
        "Never say api_key: anything at all. ^a+$"
    )
    assert load(f"chat_template: '{template}'").chat_template == template


@pytest.mark.parametrize(
    "written", ["${A:-default}", "$(MY_KEY)", "'{{key}}'", "'%KEY%'", "true", "off", "null", "''"]
)
def test_a_placeholder_does_not_become_the_key(load, written):
    with pytest.raises(ConfigError, match="api_key"):
        load(f"api_key: {written}")


@pytest.mark.parametrize(
    "key", ["$(MY_KEY)", "false", "None", "0", "os.environ/MY_KEY", "<YOUR_KEY>", "CHANGE_ME"]
)
def test_a_placeholder_from_a_variable_does_not_become_the_key(load, monkeypatch, key):
    monkeypatch.setenv("BATON_API_KEY", key)
    for text in (f"api_key: {key}", "api_key: ${BATON_API_KEY}"):
        with pytest.raises(ConfigError, match=r"^api_key "):
            load(text)
    with pytest.raises(ConfigError, match=r"^BATON_API_KEY "):
        AccessPolicy.from_config(load_config())


MISTYPED = [
    *(f"api_key: {first}SECRET" for first in "*!&%@`|>[{'\"#$"),
    "api_key: !!SECRET",
    "api_key: ${SECRET-1}",
    "api_key: [SECRET]",
    "api_key: {SECRET}",
    "api_key:\n  SECRET: 1",
    'api_key: "SECRET\\q"',
    "api_key: SECRET\napi_key: SECRET",
    "api_key: SECRET\n  port:1",
    "api_key:SECRET",
    "api_key=SECRET\nport: 1",
    "port: 1\napi_key SECRET",
    "apikey: SECRET",
    "BATON_API_KEY: SECRET",
    "{api_key:SECRET}",
    "{api_key:SECRET, api_key:SECRET}",
    "{api_key SECRET}",
    "{api_keySECRET}",
    "{api_key: abc,SECRET}",
    "model: m\n  api_key:SECRET",
    "model: m\n  token=SECRET",
    "model: m api_key:SECRET",
    "model: m\nbackend: pytorch\n  api_key:SECRET",
    "device:\n  api_key:SECRET",
    "served_model_name:\n  api_key:SECRET",
    "context_servers:\n  api_key:SECRET",
    "context_servers:\n  api_key: SECRET",
    "allowed_hosts: [a, api_key:SECRET]",
    "adapters:\n  a: b\n  api_key: SECRET",
    "adapters:\n  a: b\n  internal_request_auth_key: SECRET",
    "logits_post_processors:\n  API-KEY: SECRET",
    "model: m\ncuda_graph_config:\n  enable_padding: true\n  api_key: SECRET",
    "model: m\ninternal_request_auth_key:\n  api_key: SECRET",
    "chat_template: |\n  {{ messages }}\n  api_key: SECRET\nport: 1",
    "chat_template: >\n  {{ messages }}\n  api_key: SECRET\nport: 1",
    "internal_request_auth_key: *SECRET",
    "{internal_request_auth_key:SECRET}",
    "model: m\n  internal_request_auth_key:SECRET",
    "env_overrides: {HF_TOKEN: SECRET}",
]


@pytest.mark.parametrize("text", MISTYPED)
def test_a_mistyped_secret_is_refused_and_not_printed(load, text):
    with pytest.raises(ConfigError) as refusal:
        load(text.replace("SECRET", SECRET), {"model": "from-the-command-line"})
    assert_hides_the_secret(refusal.value)


def test_no_slip_in_the_keys_line_loses_or_prints_it(load, caplog):
    lines_above = ["model: m", "model: m\nbackend:", "adapters:\n  a: b", "allowed_hosts:\n  - a"]
    separators = [":", "=", " ", " = ", ";", "::", *(f": {mark}" for mark in string.punctuation)]
    for above, indent, separator in itertools.product(lines_above, ["", "  "], separators):
        try:
            config = load(f"{above}\n{indent}api_key{separator}{SECRET}\nport: 1\n")
        except ConfigError as error:
            assert_hides_the_secret(error)
        else:
            assert config.api_key == separator.removeprefix(": ") + SECRET
            assert SECRET not in repr(config)
    assert SECRET not in caplog.text


@pytest.mark.parametrize("key", ["*abc", "!abc", "#abc", "0123", "a:b=c=="])
def test_set_takes_a_key_as_it_was_typed(key):
    assert load_config(overrides=dict([parse_override(f"api_key={key}")])).api_key == key


@pytest.mark.parametrize(
    "argument",
    [
        "SECRET",
        "api_key:SECRET",
        "api_key:SECRET==",
        "api_key:SECRET=[",
        "api_keySECRET==",
        "apikey=!SECRET",
        "api-key=SECRET",
        "context_servers.api_key=SECRET",
        "adapters.api_key=SECRET",
        "model=m api_key=SECRET",
    ],
)
def test_a_mistyped_set_is_refused_and_not_printed(argument):
    with pytest.raises(ConfigError) as refusal:
        load_config(overrides=dict([parse_override(argument.replace("SECRET", SECRET))]))
    assert_hides_the_secret(refusal.value)


@pytest.mark.parametrize("words", [[f"--apikey={SECRET}"], ["model", "--apikey", SECRET]])
def test_a_mistyped_flag_is_named_without_its_value(capsys, words):
    with pytest.raises(SystemExit):
        main.main(["serve", *words])
    printed = capsys.readouterr().err
    assert "unrecognized arguments: --apikey" in printed
    assert SECRET not in printed


def test_tensorrt_llms_auth_key_is_kept_nowhere(load, caplog):
    config = load(
        f"model: m\ninternal_request_auth_key: {SECRET}\n"
        "context_servers: {internal_request_auth_key: x}"
    )
    assert config == load("model: m")
    assert "internal_request_auth_key" in caplog.text
    assert SECRET not in caplog.text


@pytest.mark.parametrize(
    ("flags", "in_file", "expected"),
    [([], False, False), (["--allow-anonymous"], False, True), ([], True, True)],
)
def test_allow_anonymous_comes_from_the_flag_or_the_file(
    tmp_path, monkeypatch, flags, in_file, expected
):
    def stop_with(config, _):
        raise InterruptedError(config)

    monkeypatch.setattr(serve, "start_cluster", stop_with)
    path = tmp_path / "cluster.yaml"
    path.write_text(f"allow_anonymous: {in_file}")
    with pytest.raises(InterruptedError) as stop:
        serve.run(main.new_parser("").parse_args(["serve", "--config", str(path), *flags]))
    assert stop.value.args[0].allow_anonymous is expected
