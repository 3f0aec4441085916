"""Installs the packages of npx and uvx commands once, and runs them without their launcher.

Begin at `server_package.py`. npm and uv do the resolving and the installing, in a `Staging` folder
and under a uid of their own. The daemon then copies the result into the `PackageStore`.
"""
