"""What must work with no extra, in an environment that holds the plain dependencies and nothing else."""

import json
import subprocess
import sysconfig
import venv
from importlib.metadata import distributions
from pathlib import Path

import pytest

from fleethealth.infra.kafka.broker import free_port
from support.requirements import PLAIN, ROOT, name_of, with_dependencies

RECORDINGS, SCENARIO = ROOT / "tests/recordings", ROOT / "app/eight-hosts"
# One process runs many commands, since most of a command's time goes on imports.
COMMANDS = """
import contextlib, io, json, sys
from fleethealth.cli import main

for arguments in json.loads(sys.argv[1]):
    output = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        status = main(arguments)
    print(json.dumps([status, output.buffer.getvalue().decode()]))
"""
LIBRARIES = """
import importlib, importlib.util, pkgutil
import fleethealth, fleethealth.producers.agent as agent

for name in fleethealth.__all__:
    getattr(fleethealth, name)
modules = [each.name for each in pkgutil.walk_packages(agent.__path__, f"{agent.__name__}.")]
others = "infra.checkpoint_store.s3 streams.scanner.role roles replay.topics recovery.backup recovery.restore"
for name in (*modules, *(f"fleethealth.{each}" for each in others.split())):
    if "gpu_load" not in name and "known_answer_load" not in name:  # these run under the Python that has PyTorch
        importlib.import_module(name)
assert "fleethealth.producers.agent.vendors.dcgm" in modules
print([name for name in ("babel", "numpy", "psutil", "pytest", "rich") if importlib.util.find_spec(name)])
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Links stand in for an install, so this needs no index. tests/release installs for real."""
    folder = tmp_path_factory.mktemp("plain")
    venv.create(folder / "venv", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder / "venv"}))
    for name in {"fleethealth", *map(name_of, with_dependencies(PLAIN))}:
        (package,) = distributions(name=name, path=[sysconfig.get_path("purelib")])
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(package.locate_file(top))

    def run(*arguments):
        argv, environ = [folder / "venv/bin/python", "-c", *arguments], {"PATH": str(folder), "HOME": str(folder)}
        done = subprocess.run(argv, cwd=folder, env=environ, capture_output=True, text=True, timeout=120, check=False)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    return run


def results_of(python, commands):
    return [*map(json.loads, python(COMMANDS, json.dumps(commands, default=str)))]


def test_the_libraries_and_every_part_of_the_agent_load(python):
    assert python(LIBRARIES) == ["[]"]


def test_the_commands_of_hosts_and_those_that_read_files_work(python, tmp_path):
    (german := tmp_path / "kern.log").write_text(
        "Mär 11 07:56:00 gpu-2 kernel: NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.\n", "utf-8"
    )
    (settings := tmp_path / "load.toml").write_text('[burn_in]\ncommand = ["/bin/sh", "-c", "exit 0"]\n')
    nobody = f"127.0.0.1:{free_port()}"
    kubeconfig = {
        "current-context": "test",
        "clusters": [{"name": "test", "cluster": {"server": f"https://{nobody}"}}],
        "users": [{"name": "test", "user": {"token": "none"}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
    }
    (tmp_path / "kubeconfig").write_text(json.dumps(kubeconfig))
    replay = ["replay", SCENARIO / "signals.jsonl", "--inventory", SCENARIO / "inventory.csv"]
    cases = [
        ([*replay, "--html", tmp_path / "report.html"], 0, "8 hosts"),
        (["replay", german], 0, "-03-11 07:56"),
        (["parse", RECORDINGS / "h200/dmesg.txt"], 0, "2 events"),
        (["check", "--nvidia-smi", RECORDINGS / "h200/nvidia-smi.xml"], 0, "No fault found; 1 GPU seen"),
        (["diagnose", RECORDINGS / "gloo/hang"], 0, "rank 2"),
        (["load", "--config", settings], 0, "passed"),
        (["token", "issue", "gpu-1", "--key-file", tmp_path / "keys.json"], 0, "."),
        # These get as far as the scheduler or the API, which is not there.
        (["mark", "kubernetes", "gpu-1", "Xid 79", "--kubeconfig", tmp_path / "kubeconfig"], 1, "refused"),
        (["mark", "slurm", "gpu-1", "Xid 79"], 1, "scontrol"),
        (["explain", "gpu-1", "--url", f"http://{nobody}"], 1, nobody),
    ]
    results = results_of(python, [arguments for arguments, _, _ in cases])
    for (arguments, expected, words), (status, output) in zip(cases, results, strict=True):
        assert (status, words in output, "Traceback" in output) == (expected, True, False), (arguments, output)


def test_a_command_that_lacks_its_extra_says_in_one_line_what_to_install(python):
    commands = [[name] for name in ("demo", "up", "gateway", "triage", "controller", "api", "metrics")]
    for status, output in results_of(python, commands):
        assert (status, output.count("\n"), "pip install '.[server]'" in output) == (1, 1, True), output
