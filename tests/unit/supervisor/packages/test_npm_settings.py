"""The installer gets a user's .npmrc as variables, and npm must make the same of both."""

import json
import os
import subprocess

from paddock_supervisor.packages.registries import NPM_PREFIX, npm_settings

NPMRC = r"""
; fetch-retries=7
  # fetch-timeout=7
ignore-scripts
strict-ssl = false;a comment
ca[]="first\nline"
ca[]="second\nline"
cert="one\ntwo"
python='/opt/my python # 3'
nodedir=/opt/a\;b\#c # a comment
disturl="quoted" ; and a comment
noproxy=${HOSTS}
@corp:registry = "http://127.0.0.1:1/a=b"
[section]
legacy-peer-deps=true
"""


def test_npm_reads_the_variables_as_it_reads_the_file(scratch):
    (scratch / "npmrc").write_text(NPMRC)
    common = {"PATH": os.environ["PATH"], "HOME": str(scratch), "HOSTS": "a.test #b"}

    def settings(variables):
        command = [
            "npm",
            "config",
            "list",
            "--json",
            "--no-update-notifier",
            "--globalconfig=/none",
        ]
        listed = subprocess.check_output(command, env=common | variables, cwd=scratch)
        return json.loads(listed) | {"userconfig": None}

    from_file = settings({NPM_PREFIX + "userconfig": str(scratch / "npmrc")})
    assert from_file.pop("section") and from_file["ignore-scripts"] is True
    variables = {NPM_PREFIX + key: value for key, value in npm_settings(NPMRC, common).items()}
    assert settings(variables) == from_file
