"""What can be checked of the images without a Docker engine."""

import json
import re
import subprocess
import sys
import tomllib
from collections import defaultdict
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement

from rlcli.config.keys import parse_flags
from tests.support.runs import ROOT

SERVICES = yaml.safe_load((ROOT / "docker/compose.yaml").read_text())["services"]


def instructions(image):
    """By keyword, the arguments of each instruction in the last stage."""
    text = re.sub(r"\\\n|^#.*", "", (ROOT / f"docker/{image}.Dockerfile").read_text(), flags=re.MULTILINE)
    found = defaultdict(list)
    for keyword, arguments in re.findall(r"^(\w+) +(.*)", text, re.MULTILINE):
        if keyword.upper() == "FROM":
            found.clear()
        found[keyword.upper()].append(arguments)
    return found


@pytest.mark.parametrize("image", ["cpu", "cuda"])
def test_an_image_runs_without_root_and_exposes_no_port(image):
    found = instructions(image)
    assert int(found["USER"][-1].partition(":")[0]) != 0
    assert not found["EXPOSE"]


@pytest.mark.parametrize("image", ["cpu", "cuda"])
def test_an_images_default_command_works_and_the_extras_that_it_installs_exist(image):
    found = instructions(image)
    program, *arguments = json.loads(found["ENTRYPOINT"][-1]) + json.loads(found["CMD"][-1])
    result = subprocess.run([Path(sys.executable).with_name(program), *arguments], capture_output=True, text=True)
    assert (result.returncode, "train" in result.stdout) == (0, True)
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for listed in re.findall(r"/opt/rlcli\[(.*?)]", " ".join(found["RUN"])):
        assert set(listed.split(",")) <= extras.keys()


def test_the_trainer_reaches_the_server_at_a_port_that_is_not_published(project):
    assert not any({"ports", "network_mode", "user"} & service.keys() for service in SERVICES.values())
    flags = [word for word in SERVICES["trainer"]["command"][2:] if word != "--resume"]
    [(service, port)] = [address.split(":") for address in project.config(parse_flags(flags)).vllm.servers]
    assert f"--port={port}" in SERVICES[service]["command"]


@pytest.mark.parametrize(
    "pins", ["constraints.txt", "docker/cuda-constraints.txt", "tests/versions/oldest.txt", "tests/versions/newest.txt"]
)
def test_pins_lie_within_the_declared_ranges(pins):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = project["dependencies"] + [one for extra in project["optional-dependencies"].values() for one in extra]
    ranges = {requirement.name.lower(): requirement.specifier for requirement in map(Requirement, declared)}
    pinned = dict(re.findall(r"^([\w-]+)==(\S+)", (ROOT / pins).read_text().lower(), re.MULTILINE))
    assert {"torch", "transformers"} <= pinned.keys()
    assert [name for name, version in pinned.items() if name in ranges and version not in ranges[name]] == []
