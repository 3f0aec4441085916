"""The APIs that the popular servers use. Each answers only to its real key."""

import json

KEYS = {
    "github": "ghp_" + "Zq4tX9vB2mK7rW1nL8cJ5yH3dF6sA0pGuE2k",
    "gitlab": "glpat-" + "kT9x2LmQ7vB4nR8sW1zY",
    "slack": "xoxb-" + "2718281828-3141592653589-Qw7Er5Ty3Ui1Op9As2Df4Gh6",
    "notion": "ntn_" + "58203947162Kd8Lf3Mg7Nh2Pj6Qk1Rl5Sm9Tn4Vp8Wq3Xr",
    "context7": "ctx7sk-" + "7c1e9a52-3b8d-4f60-a2c7-95d04e6b1f38",
    "deepl": "3f9c2a71-8e54-4b06-9d1a-c47e52b80f63" + ":fx",
}
AWS_KEY_ID, AWS_SECRET = "AKIA" + "Q3EXAMPLE7TESTID", "r5Jx8Kq2Lw9Mv4Nz7Pb1Qc6Rd3Se0Tf8Ug5Vh2Wi"
SITE = "www.example.com"
PAGE = b"<html><title>Tides</title><body><h1>Tides</h1><p>High water is at noon.</p></body></html>"

_CALLER = b"""<GetCallerIdentityResponse xmlns="https://sts.amazonaws.com/doc/2011-06-15/">
<GetCallerIdentityResult><Account>123456789012</Account></GetCallerIdentityResult>
</GetCallerIdentityResponse>"""


def _keyed(name, routes, scheme="Bearer"):
    def answer(request):
        if request.headers.get("authorization") != f"{scheme} {KEYS[name]}":
            return 401
        return routes[request.path](request) if request.path in routes else 404

    return answer


def _echo(**fields):
    """Creates what it is sent."""
    return lambda request: json.loads(request.body) | fields


def _sts(request):
    is_signed = f"Credential={AWS_KEY_ID}/" in request.headers.get("authorization", "")
    return ("text/xml", _CALLER) if is_signed else 403


def _aws_reference(request):
    if request.path == "/":
        return [{"service": "sts", "url": f"https://{request.host}/sts.json"}]
    return {"Actions": []}


_gitlab = _keyed("gitlab", {"/api/v4/projects": lambda request: []})
_translation = {"detected_source_language": "EN", "text": "Guten Morgen", "billed_characters": 12}
_deepl = {
    "/v3/languages": lambda request: [{"lang": "de", "name": "German", "usable_as_target": True}],
    "/v2/translate": lambda request: {"translations": [_translation]},
}

SITES = {
    "api-free.deepl.com": _keyed("deepl", _deepl, "DeepL-Auth-Key"),
    "api.github.com": _keyed("github", {"/repos/acme/app/issues": _echo(number=1347)}),
    "gitlab.com": _gitlab,
    "git.example.com": _gitlab,
    "slack.com": _keyed("slack", {"/api/chat.postMessage": _echo(ok=True, ts="1503435956.000247")}),
    "api.notion.com": _keyed("notion", {"/v1/users/me": lambda request: {"name": "Avocado Bot"}}),
    "context7.com": _keyed(
        "context7", {"/api/v2/context": lambda request: ("text/plain", b"Open a nursery first.")}
    ),
    "servicereference.us-east-1.amazonaws.com": _aws_reference,
    "sts.us-east-1.amazonaws.com": _sts,
    "api-mcp.global.api.aws": lambda request: {"suggestions": [{"command": "aws s3 ls"}]},
    SITE: lambda request: ("text/html", PAGE) if request.path == "/" else 404,
}
SITES["notion.example.com"] = SITES["api.notion.com"]
SITES["docs.example.com"] = SITES["context7.com"]
