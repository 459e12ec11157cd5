"""Reads docker/Dockerfile, and carries it out in a folder, where there is no Docker engine.

    python3 tests/deploy/dockerfile.py FOLDER [BUILD_ARG=VALUE ...]

The folder stands in for the image's root, and this machine's Python and system packages for the base image, so the
steps that change the system are left out. Each stage starts empty, and the context is the last commit.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from string import Template

REPOSITORY = Path(__file__).parents[2]
DOCKER = REPOSITORY / "docker"
OWN_PATHS = re.compile(r"(?<![\w/.])/(opt/aquaserve|src|data)\b")
SYSTEM_STEPS = ("apt-get ", "useradd ")
RUN_TIME_ONLY = ("USER", "VOLUME", "EXPOSE", "HEALTHCHECK", "ENTRYPOINT", "CMD")


def instructions():
    lines = [line for line in (DOCKER / "Dockerfile").read_text().splitlines() if line and not line.startswith("#")]
    return [tuple(line.split(maxsplit=1)) for line in "\n".join(lines).replace("\\\n", " ").splitlines()]


def last_stage():
    """The argument of each instruction that it has just once."""
    steps = instructions()
    return dict(steps[max(i for i, (verb, _) in enumerate(steps) if verb == "FROM") :])


def under(root, text):
    return OWN_PATHS.sub(lambda path: f"{root}{path[0]}", text)


def assignments(text, variables):
    pairs = (word.partition("=") for word in shlex.split(text))
    return {name: Template(value).substitute(variables) for name, _, value in pairs}


def environment(root=""):
    """All that a container's first process is given."""
    return assignments(under(root, last_stage()["ENV"]), {"PATH": os.defpath})


def command(verb):
    text = last_stage()[verb]
    return json.loads(text[text.index("[") :])


def export_context(folder):
    """.dockerignore leaves out everything, and then names what it lets in."""
    admitted = re.findall(r"^!(.+)", (REPOSITORY / ".dockerignore").read_text(), re.MULTILINE)
    archive = subprocess.check_output(["git", "archive", "HEAD", *admitted], cwd=REPOSITORY)
    folder.mkdir()
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)


def build(root, arguments, scratch):
    context, base = scratch / "context", scratch / "bin"
    export_context(context)
    base.mkdir()
    # Not a link, through which a virtual environment would go on looking for its Python.
    (base / "python").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
    (base / "python").chmod(0o755)
    # The rest of the environment stays, since it tells pip how to reach its index.
    outside = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    outside["PATH"] = f"{base}:{os.defpath}"

    stage, variables, folder = None, outside, root
    for verb, text in instructions():
        left_out = verb in RUN_TIME_ONLY or (verb == "RUN" and text.startswith(SYSTEM_STEPS))
        print("left out:" if left_out else "step:", verb, *text.split(), flush=True)
        text = under(root, text)
        if left_out:
            continue
        if verb == "FROM":
            if stage:  # every stage is built at the same path, which a virtual environment remembers
                root.rename(scratch / stage)
            root.mkdir()
            stage, variables, folder = text.split()[-1], outside, root
        elif verb == "ARG":
            variables = variables | {name: arguments.get(name, value) for name, value in assignments(text, {}).items()}
        elif verb == "ENV":
            variables = variables | assignments(text, variables)
        elif verb == "WORKDIR":
            folder = Path(text)
            folder.mkdir(exist_ok=True)
        elif verb == "COPY" and text.startswith("--from="):
            earlier, source, target = text.removeprefix("--from=").split()
            os.renames(scratch / earlier / Path(source).relative_to(root), target)
        elif verb == "COPY":
            *sources, target = text.split()
            subprocess.run(["cp", "-R", *sources, folder / target], cwd=context, check=True)
        elif verb == "RUN":
            subprocess.run(text, shell=True, cwd=folder, env=variables, check=True)
        else:
            sys.exit(f"{verb} can't be carried out here.")


if __name__ == "__main__":
    root = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory(dir=root.parent) as scratch:
        build(root, dict(word.split("=", 1) for word in sys.argv[2:]), Path(scratch))
