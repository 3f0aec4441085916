import pytest

from paddock_protocol.errors import AuthenticationRequired
from tests.support.oauth_bench import Bench
from tests.support.oauth_site import Answer


async def lack(credentials, scope):
    challenge = f'Bearer error="insufficient_scope", scope="{scope}"'
    with pytest.raises(AuthenticationRequired, match=f"lacks the scope `{scope}`"):
        await credentials.challenged(403, challenge, await credentials.headers())


@pytest.mark.parametrize(
    ("configured", "challenged", "of_server", "of_provider", "expected"),
    [
        (["mine"], "asked", ["listed"], None, "mine"),
        ([], "asked", ["listed"], None, None),
        (None, "asked too", ["listed"], None, "asked too"),
        (None, "", ["listed", "all"], ["others"], "listed all"),
        (None, "", None, ["others", "offline_access"], None),
        (None, "asked", None, ["offline_access"], "asked offline_access"),
    ],
)
async def test_selection(site, provider, configured, challenged, of_server, of_provider, expected):
    site.scope = challenged
    site.metadata["scopes_supported"] = of_server
    provider.metadata["scopes_supported"] = of_provider
    query = await Bench(site.url, oauth={"scopes": configured}).query()
    assert query.get("scope") == expected
    assert query.get("prompt") == ("consent" if "offline_access" in (expected or "") else None)


async def test_a_step_up_asks_for_the_old_scopes_and_all_new_ones(site, provider):
    site.metadata["scopes_supported"] = ["read", "write", "admin"]
    bench = Bench(site.url, oauth={"scopes": ["read"]})
    credentials = await bench.login()
    await lack(credentials, "write")
    await lack(credentials, "admin")
    await bench.login()
    bench.restart()
    assert (await bench.query())["scope"] == "read write admin"
    assert (len(provider.registrations), provider.refreshes) == (1, [])


@pytest.mark.parametrize(("limited", "registrations"), [(True, 2), (False, 1)])
async def test_a_client_limited_to_its_scopes_is_replaced(
    bench, site, provider, limited, registrations
):
    site.scope = "read"
    provider.registration_reply = {} if limited else {"scope": None}
    await lack(await bench.login(), "write")
    assert (await bench.query())["scope"] == "read write"
    assert len(provider.registrations) == registrations


async def test_a_logout_forgets_what_the_old_grant_lacked(bench, site):
    site.scope = "read"
    await lack(await bench.login(), "admin")
    bench.record = bench.record.without_credentials()
    assert (await bench.query())["scope"] == "read"


async def test_a_plain_403_is_no_reason_to_refresh(bench, provider):
    credentials = await bench.login()
    assert not await credentials.challenged(403, "Bearer", await credentials.headers())
    assert not provider.refreshes


async def refreshed(bench, credentials):
    before = await credentials.headers()
    bench.skipped += 7200
    return await credentials.headers() != before


@pytest.mark.parametrize(
    ("asked", "granted", "repeated"),
    [
        ("", None, None),
        ("read write", None, "read write"),
        ("read write", ["read"], "read write"),
        ("read write", "read", "read"),
        ("api://a/.default offline_access", "api://a/read", "api://a/read offline_access"),
    ],
)
async def test_a_refresh_repeats_the_scope(bench, site, provider, asked, granted, repeated):
    site.metadata["scopes_supported"] = asked.split()
    provider.token_reply["scope"] = granted
    credentials = await bench.login()
    provider.token_reply["scope"] = "narrower"
    assert await refreshed(bench, credentials)
    assert await refreshed(bench, credentials)
    assert [form.get("scope") for form in provider.refreshes] == [repeated] * 2


async def test_a_refresh_repeats_an_overridden_scope(bench, provider):
    bench.override(authorizationParams={"scope": "mine"})
    assert await refreshed(bench, await bench.login())
    assert provider.refreshes[0]["scope"] == "mine"


@pytest.mark.parametrize("error", ["invalid_scope", "invalid_request"])
async def test_a_provider_that_refuses_the_scope_is_asked_without(bench, site, provider, error):
    site.scope = "read"
    credentials = await bench.login()
    provider.faults["/token"] = lambda request: (
        Answer(400, {"error": error}) if "scope" in request.form else provider.answer(request)
    )
    assert await refreshed(bench, credentials)
