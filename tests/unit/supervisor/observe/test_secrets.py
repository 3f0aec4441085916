"""How long a secret stays hidden after it has been replaced."""

from msgspec.structs import replace

from paddock_protocol.servers import Material
from paddock_supervisor.base.redaction import Redactor
from paddock_supervisor.observe.secrets import ServerSecrets
from tests.support.launching import record_of


def token(number):
    return f"ghp_{number:032}"


def record_with(number):
    return replace(record_of("true"), material=Material(env={"TOKEN": token(number)}))


def masked(secrets):
    return {credential.value for credential in secrets.masker.credentials}


def test_former_secrets_pile_up_only_while_a_connection_may_hold_them():
    secrets = ServerSecrets(record_with(0), Redactor())
    with secrets.connected():
        for number in range(1, 200):
            secrets.update(record_with(number))
        assert masked(secrets) == set(map(token, range(200)))
    with secrets.connected():
        secrets.update(record_with(200))
    assert set(map(token, range(180, 201))) <= masked(secrets) <= set(map(token, range(136, 201)))
