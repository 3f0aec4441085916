"""A package that no public registry has, for npx and for uvx."""

import json
import tarfile
import zipfile


def publish(folder, url, script):
    """A registry and an index, as static files, with one package that runs this script."""
    launcher = f"#!/bin/sh\nexec /usr/bin/python3 -S {script}\n"
    manifest = {"name": "in-house", "version": "1.0.0", "bin": {"in-house": "run"}}
    (package := folder / "package").mkdir(parents=True)
    (package / "package.json").write_text(json.dumps(manifest))
    (package / "run").write_text(launcher)
    with tarfile.open(folder / "in-house.tgz", "w:gz") as archive:
        archive.add(package, "package")
    versions = {"1.0.0": {**manifest, "dist": {"tarball": f"{url}/in-house.tgz"}}}
    listing = {"name": "in-house", "dist-tags": {"latest": "1.0.0"}, "versions": versions}
    (folder / "in-house").write_text(json.dumps(listing))

    (project := folder / "simple/in-house").mkdir(parents=True)
    files = {
        "in_house-1.0.data/scripts/in-house": launcher,
        "in_house-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: in-house\nVersion: 1.0\n",
        "in_house-1.0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n",
        "in_house-1.0.dist-info/RECORD": "in_house-1.0.data/scripts/in-house,,\n",
    }
    with zipfile.ZipFile(project / "in_house-1.0-py3-none-any.whl", "w") as wheel:
        for name, text in files.items():
            wheel.writestr(name, text)
