"""Which variables are secret, and where their values may go."""

import os

import pytest

from taktio._guard import Secrets, child_environment, protect, protect_value, quote, redact, scrub

VALUE = "dummy-0123456789abcdef"
SECRET = """OPENAI_API_KEY AWS_SECRET_ACCESS_KEY AWS_ACCESS_KEY_ID AWS_SESSION_TOKEN GITHUB_TOKEN PGPASSWORD
    MYSQL_PWD SECRET_KEY_BASE STRIPE_KEY npm_config__authToken AWS_BEARER_TOKEN_BEDROCK SENTRY_DSN DB_PASS
    SLACK_WEBHOOK_URL API_KEY_2 GH_PAT AZURE_STORAGE_CONNECTION_STRING""".split()  # noqa: SIM905
PLAIN = """OLDPWD TOKENIZERS_PARALLELISM MAX_TOKENS KEYBOARD GIT_CONFIG_KEY_0 GIT_AUTHOR_NAME SSH_AUTH_SOCK
    PASSWORD_STORE_DIR CACHE_KEY ITEM_KEY PYTHON_KEYRING_BACKEND DATABASE_URL COMPASS""".split()  # noqa: SIM905


@pytest.mark.parametrize("name", SECRET + PLAIN)
def test_children_and_records_follow_one_rule(name, monkeypatch):
    monkeypatch.setenv(name, VALUE)
    is_secret = name in SECRET
    assert (name not in child_environment()) is is_secret
    assert redact(f"<{VALUE}>") == (f"<${name}>" if is_secret else f"<{VALUE}>")
    assert quote(VALUE) == ("[key]" if is_secret else VALUE)


def test_an_address_is_secret_if_it_holds_a_password(monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "postgres://app:dummy-password@db.invalid/app")
    assert "DATABASE_URL" not in child_environment()
    assert redact(os.environ["DATABASE_URL"]) == "$DATABASE_URL"


def test_the_users_own_commands_lose_only_models_keys_and_protected_variables(monkeypatch):
    names = {"GH_TOKEN", "OPENAI_API_KEY", "GUARD_TEST_TRUSTED"}
    for name in names:
        monkeypatch.setenv(name, VALUE)
    protect("GUARD_TEST_TRUSTED", None)
    assert names & child_environment(trusted=True).keys() == {"GH_TOKEN"}
    assert names & child_environment(["OPENAI_"]).keys() == {"OPENAI_API_KEY"}


def test_a_variable_protected_late_is_known_to_a_record_that_is_open_already(monkeypatch):
    monkeypatch.setenv("GUARD_TEST_LATE", f"{VALUE}\n")
    secrets = Secrets()
    assert redact(VALUE, secrets) == VALUE
    assert secrets.get("GUARD_TEST_LATE") == VALUE.encode()
    protect_value(VALUE)
    assert redact(VALUE, secrets) == "$GUARD_TEST_LATE"
    assert "GUARD_TEST_LATE" not in child_environment()


def test_placeholders_stay_and_a_secret_within_another_leaves_nothing(monkeypatch):
    monkeypatch.setenv("A_TOKEN", VALUE)
    monkeypatch.setenv("B_TOKEN", f"{VALUE}-and-more")
    monkeypatch.setenv("POSTGRES_PASSWORD", "postgres")
    assert redact(f"postgres {VALUE}-and-more \udc80") == "postgres $B_TOKEN \\udc80"


@pytest.mark.parametrize(
    "text",
    [
        "cannot reach postgres://app:{}@db.invalid/app",
        "401 for https://api.invalid/v1?q=tea&api_key={}&page=2",
        "headers were {{'Authorization': 'Bearer {}'}}",
        "Settings(user='app', password='{}')",
        '{{"client_secret": "{}"}}',
        "bad key sk-{}",
    ],
)
def test_an_errors_text_loses_what_looks_like_a_secret(text):
    assert VALUE not in (scrubbed := scrub(text.format(VALUE)))
    assert scrubbed[:7] == text.format("")[:7]


def test_an_ordinary_error_keeps_its_words():
    text = "unexpected token: foo, in basic arithmetic at https://docs.invalid/?page=2; KeyError: 'password'"
    assert scrub(text) == text


@pytest.mark.parametrize(
    "value",
    [
        "smtp://app:dummy-password@mail.invalid",
        "Server=db.invalid;User Id=app;Password=dummy-password;",
        "sk-dummy-0123456789abcdef",
        "ghp_dummy0123456789abcdef",
        "Authorization=Bearer dummy-0123456789",
        "-----BEGIN PRIVATE KEY-----\ndummy\n-----END PRIVATE KEY-----",
    ],
)
def test_a_value_that_looks_like_a_secret_is_one_under_any_name(value, monkeypatch):
    monkeypatch.setenv("PRODUCTION", value)
    monkeypatch.setenv("GIT_CONFIG_VALUE_0", value)  # git would refuse to run without it.
    assert child_environment().keys() & {"PRODUCTION", "GIT_CONFIG_VALUE_0"} == {"GIT_CONFIG_VALUE_0"}
    assert child_environment(trusted=True)["PRODUCTION"] == value
    assert redact(value) == "$PRODUCTION"


@pytest.mark.parametrize(
    "value",
    ["/srv/sk-learn-experiments-2026/bin", "sk_SK.UTF-8", "hf_text_classification_job", "http://a:80/@b"],
)
def test_ordinary_values_are_inherited(value, monkeypatch):
    monkeypatch.setenv("ORDINARY", value)
    assert child_environment()["ORDINARY"] == value
