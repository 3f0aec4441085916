import base64
import json
import random

import pytest

from paddock_protocol import references
from paddock_protocol.credentials import credentials_of, is_plain
from paddock_protocol.extraction import Extraction
from paddock_protocol.secret_looks import looks_generated

KEY = "9fQ2xL7pVb31mZ0cT8aK4wEr"
JWT = "eyJhbGciOiJIUzI1NiJ9.eyJyb2xlIjoiYWRtaW4ifQ.c2lnbmF0dXJlLTEyMw"
LINE = "MIIEvQIBADANBgkqhkiGAAAAAAAAAAAAAAAAAAAAAAAA"
PEM = f"-----BEGIN PRIVATE KEY-----\n{LINE}\n-----END PRIVATE KEY-----\n"


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [
        ("GITHUB_TOKEN", "anything", "anything"),
        ("PGPASSWORD", "pw", "pw"),
        ("apiKey", "abc", "abc"),
        ("Authorization", "Bearer abc", "abc"),
        ("X-Custom", f"Token {KEY}", KEY),
        ("SOMETHING", KEY, KEY),
        ("AWS_SECRET_ACCESS_KEY", f"/{KEY}/Zx9", f"/{KEY}/Zx9"),
        ("DATABASE_URL", "postgres://app:p%40ss@db/x", "p@ss"),
        ("REDIS_URL", "redis://:a@b@cache", "a@b"),
        ("SENTRY_DSN", f"https://{KEY}@sentry.example/1", KEY),
        ("CONNECTION", "Server=db;Password=abc;User Id=app", "abc"),
        ("ENDPOINT", "https://api.example/mcp?api_key=abc", "abc"),
        ("SLACK_WEBHOOK_URL", f"https://hooks.example/services/T1/{KEY}", KEY),
        ("AUTH_HEADER", "Bearer my-team-token-2024", "my-team-token-2024"),
        ("SOMETHING", "Basic YWRtaW46UzNjcjN0UGFzcw==", "S3cr3tPass"),
        ("DB_PASSWORD", "/Sup3r$ecret!", "/Sup3r$ecret!"),
        ("DB_PASSWORD", "/Sup3r", "/Sup3r"),
        ("DBPASS", "abc", "abc"),
        ("SUPABASE_SERVICE_ROLE", JWT, JWT),
        ("RPC_URL", f"https://rpc.example/v2/{KEY}", KEY),
        ("HEADERS", "X-API-Key: abc", "abc"),
        ("DB_DSN", "app:S3cr3t@tcp(db:3306)/x", "S3cr3t"),
        ("DATABASE_URL", "postgres://app:ab/cd+EF@db", "ab/cd+EF"),
        ("CONN", "Server=x;Password=Ab#1 2&z;Port=1", "Ab#1 2&z"),
        ("CONN", "Server=x; Pwd = abc", "abc"),
        ("SENDGRID", f"SG.abc.{KEY}", KEY),
        ("TELEGRAM", f"123:{KEY}", KEY),
        ("APP", PEM, LINE),
        ("GOOGLE_SERVICE_ACCOUNT", json.dumps({"type": "x", "private_key": PEM}), LINE),
        ("WEBHOOK_SECRET", "https://hooks.example/abc", "https://hooks.example/abc"),
        ("DB_PASSWORD_PROD", "summer_2024", "summer_2024"),
        ("OPENAPI_MCP_HEADERS", f'{{"Authorization": "Bearer {KEY}", "V": "1"}}', KEY),
    ],
)
def test_credentials_are_known_by_name_or_shape(name, value, secret):
    assert secret in {each.value for each in credentials_of(name, value)}
    assert not is_plain(name, value)


@pytest.mark.parametrize(
    ("name", "value", "plain"),
    [
        ("NODE_ENV", "production", True),
        ("MEMORY_FILE_PATH", "/workspace/memory.jsonl", True),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/etc/gcp/key.json", True),
        ("AUTH_MODE", "oauth2-device", True),
        ("TOKEN_URL", "https://login.example/oauth/token", True),
        ("AUTH_AUDIENCE", "https://api.example.com", True),
        ("AUTH_SERVER", "https://login.example/realms/main", True),
        ("TOKEN_ENCODING", "cl100k_base", False),
        ("JWT_ALGORITHM", "RS256", False),
        ("AWS_ACCESS_KEY_ID", "AKIA0123456789ABCDEF", False),
        ("S3_ACCESS_KEY", "AKIA0123456789ABCDEF", False),
        ("USE_AUTH", "true", True),
        ("MODEL", "text-embedding-3-small-2024-01-25", True),
        ("TEAM_ID", "3f2b8c1e-9d4a-4b7e-8a61-0c5d2e7f9a13", False),
        ("GOOGLE_APPLICATION_CREDENTIALS", "credentials.json", True),
        ("REGISTRY", "https://host:8443/@scope/name", False),
        ("SORT_KEY", "created_at", True),
        ("JIRA_PROJECT_KEY", "PLATFORM2", False),
        ("KEY_VAULT", "vault-prod", True),
        ("AUTH_CLIENT_ID", KEY, False),
        ("AZURE_TENANT", "3f2b8c1e-9d4a-4b7e-8a61-0c5d2e7f9a13", False),
        ("GIT_COMMIT", "0123456789abcdef" * 2, False),
        ("PROXY_BYPASS", "intranet", True),
        ("MAX_RESULTS", "50", True),
        ("TEMPERATURE", "0.7", True),
        ("FLAVOUR", "vanilla", True),
        ("SIM_PIN", "1234", False),
        ("FLAVOUR", "hunter2", False),
        ("GREETING", "ThisIsJustAVeryLongCamelCaseName", False),
    ],
)
def test_other_values_are_no_credentials_and_are_plain_only_beyond_doubt(name, value, plain):
    assert list(credentials_of(name, value)) == []
    assert is_plain(name, value) == plain


def test_nearly_every_random_key_looks_generated():
    chance = random.Random(1)
    keys = [base64.urlsafe_b64encode(chance.randbytes(24)).decode() for _ in range(1000)]
    keys += [chance.randbytes(16).hex() for _ in range(1000)]
    assert sum(map(looks_generated, keys)) >= 1990


@pytest.mark.parametrize(
    ("arguments", "hidden"),
    [
        (["--api-key", "abc"], ["--api-key", "${secret:API_KEY}"]),
        (["--token=a&b"], ["--token=${secret:TOKEN}"]),
        (["postgresql://app:pw@db/x"], ["postgresql://app:${secret:URL_PASSWORD}@db/x"]),
        (["-e", "GH_TOKEN=abc"], ["-e", "GH_TOKEN=${secret:GH_TOKEN}"]),
        (["Authorization: Bearer abc"], ["Authorization: Bearer ${secret:AUTHORIZATION}"]),
        (["--url=https://h/?key=abc&v=1"], ["--url=https://h/?key=${secret:KEY}&v=1"]),
        (['{"apiKey": "abc"}'], ['{"apiKey": "${secret:APIKEY}"}']),
        (["--key", "a", "--key", "b"], ["--key", "${secret:KEY}", "--key", "${secret:KEY_2}"]),
        (["-y", KEY, JWT], ["-y", "${secret:ARGUMENT}", "${secret:TOKEN}"]),
        (["-c", "run --api-key abc -v"], ["-c", "run --api-key ${secret:API_KEY} -v"]),
        ([f"--url=wss://h/v2/{KEY}"], ["--url=wss://h/v2/${secret:URL_KEY}"]),
        (["https://h/?config=eyJhIjoxfQ%3D"], ["https://h/?config=${secret:CONFIG}"]),
        (['{"password":"A#1&z"}'], ['{"password":"${secret:PASSWORD}"}']),
        (["app:pw@tcp(db)/x"], ["app:${secret:URL_PASSWORD}@tcp(db)/x"]),
    ],
)
def test_a_credential_in_arguments_becomes_a_reference_that_fills_to_the_same(arguments, hidden):
    extraction = Extraction()
    assert extraction.from_arguments(arguments) == hidden
    assert [references.filled_argument(each, extraction.env) for each in hidden] == arguments
    assert Extraction().from_arguments(hidden) == hidden


@pytest.mark.parametrize(
    "arguments",
    [
        ["-y", "@modelcontextprotocol/server-sequential-thinking@2026.8.31"],
        ["--key-file", "key.pem", "--token", "/run/token", "--no-auth", "serve"],
        ["--auth", "--port", "80", "-e", "GITHUB_PERSONAL_ACCESS_TOKEN"],
        ["-y", "npm-package-search-mcp-server", "hf-mcp-server-for-spaces"],
        ["--auth", "oauth", "--project-key", "PROJ", "--secrets", ".env", "--auth", "-v"],
        ["--rev", "0123456789abcdef" * 2, "a=" * 8000],
        ["--header", "Authorization:${AUTH_HEADER}"],
        ["image@sha256:" + "0123456789abcdef" * 4],
    ],
)
def test_ordinary_arguments_stay(arguments):
    assert Extraction().from_arguments(arguments) == arguments


def test_a_credential_in_a_url_becomes_a_reference():
    extraction = Extraction()
    url = f"https://h/s/{KEY}/mcp?apiKey=a%2Bb&v=1"
    hidden = extraction.from_url(url)
    assert hidden == "https://h/s/$%7Bsecret:URL_KEY%7D/mcp?apiKey=$%7Bsecret:APIKEY%7D&v=1"
    assert references.filled_url(hidden, extraction.env) == url
