"""Helm, the image and the other things that tests/setup/deploy provides."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import click
import pytest
import yaml

from afterpod.cli.flags import takes
from support import REPO

TOOLS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "afterpod-deploy")
CHART = REPO / "conf" / "chart"
REPOSITORY = "localhost/afterpod"


def _missing(what):
    reason = f"{what} is missing: run tests/setup/deploy"
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def program(name):
    path = os.pathsep.join([str(TOOLS / "bin"), os.environ["PATH"]])
    return shutil.which(name, path=path) or _missing(name)


def run(*command, check=True, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def template(values, release="afterpod", namespace="afterpod", check=True):
    values = {"image": {"repository": REPOSITORY}, **values}
    command = [program("helm"), "template", release, CHART, "-n", namespace, "-f", "-"]
    return run(*command, input=json.dumps(values), check=check)


def settings_from(settings, flags):
    """Parse flags as the verb that takes these settings would."""
    taken = []
    verb = click.command()(takes(settings)(lambda parsed: taken.append(parsed)))
    verb.main(flags, standalone_mode=False)
    return taken[0]


def rendered(values, **options):
    """The chart's objects."""
    return list(filter(None, yaml.safe_load_all(template(values, **options).stdout)))


def build_image(dockerfile, tag, folder, *arguments, source=REPO):
    """Builds on a Debian with Python, and gives the path of the image's archive."""
    if not (TOOLS / "base.tar").exists():
        _missing("the base image")
    # A store of its own, which goes with the folder.
    buildah = [program("buildah"), "--root", folder / "store", "--runroot", folder / "run"]
    base = run(*buildah, "from", "scratch").stdout.strip()
    run(*buildah, "add", base, TOOLS / "base.tar", "/")
    run(*buildah, "commit", "--rm", "--disable-compression", base, "localhost/base")
    options = ["--isolation=chroot", "--pull-never", "--build-arg=BASE=localhost/base"]
    options += [*_access_to_the_index(), *arguments, "-t", tag]
    run(*buildah, "build", *options, "-f", source / "docker" / dockerfile, source)
    archive = folder / "image.tar"
    run(*buildah, "push", tag, f"docker-archive:{archive}:{tag}")
    run(*buildah, "rmi", "--all", "--force")
    return archive


def _access_to_the_index():
    """The build fetches from the index that this machine's pip uses, and trusts what it trusts."""
    lines = run(sys.executable, "-m", "pip", "config", "list").stdout.splitlines()
    # The environment's settings are listed first, and outrank those of files.
    for line in reversed(lines):
        name, _, value = line.partition("=")
        if name.endswith(".index-url"):
            yield f"--build-arg=PIP_INDEX_URL={value.strip(chr(39))}"
    if Path("/etc/ssl/certs").is_dir():
        yield "--volume=/etc/ssl/certs:/etc/ssl/certs:ro"
