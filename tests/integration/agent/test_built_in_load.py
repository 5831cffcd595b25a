"""The built-in load, on real PyTorch for the CPU that pretends to have three GPUs."""

import ast
import json
import os
import subprocess
import sys
import types
from pathlib import Path

import numpy
import pytest

from fleethealth.infra.programs import Ran
from fleethealth.producers.agent.burn_in.gpu_load import products, transfers
from fleethealth.producers.agent.burn_in.gpu_load.matrices import EXACT, LARGEST_SIDE, Matrices
from fleethealth.producers.agent.burn_in.known_answer import SCRIPT, read_known_answer
from support.programs import need_torch

PRECISIONS = ("fp64", "fp32", "tf32", "fp16", "bf16", "fp8", "int8")
FOLDER = Path(SCRIPT).parent


def fault(place, precision="fp32", **more):
    """By default, the lowest bit of one value on GPU 1. Other precisions are left out, to save time."""
    return {"gpu": 1, "place": place, "precisions": list(dict.fromkeys(["fp32", precision]))} | more


def flips():
    for each in PRECISIONS:
        yield fault(f"known {each}", each, nth=2), f"GPU 1: 1 wrong in the known answers of {each}"
        yield fault(f"random {each}", each, nth=6), f"GPU 1: 1 wrong in the repeats of {each}"
        yield fault(f"random {each}", each), f"GPU 1: differs from 2 similar GPUs in {each}"
    yield fault("known fp8", "fp8", nth=1), "GPU 1: 1 wrong in the known answers of fp8"
    yield fault("random fp32", nth=1, bit=30), "wrong in the repeats of fp32"
    yield fault("random fp32", models="HH"), "GPU 0, 1: differ from each other in fp32"
    yield fault("random sustained", "bf16", nth=5), "GPU 1: 1 wrong in the repeats of the sustained load"
    yield fault("random sustained", "bf16"), "GPU 1: differs from 2 similar GPUs in the sustained load"
    yield fault("known sustained", "bf16", nth=1), "GPU 1: 1 wrong in the known answers of the sustained load"
    yield fault("random sustained", "bf16", nth=3, hip="7.0"), "GPU 1: 1 wrong in the repeats of the sustained load"
    yield fault("memory", nth=4), "GPU 1: 1 wrong in memory block 3"
    for nth in (1, 2):
        yield fault("copy to 1", nth=nth), "GPU 1: 1 wrong in the memory copy"
        yield fault("to host", nth=nth), "GPU 1: 1 wrong in the copy to the host"
        yield fault("from host", nth=nth), "GPU 1: 1 wrong in the copy from the host"
        yield fault("copy to 2", nth=nth), "GPU 2: 1 wrong in the copy from GPU 1"
        yield fault("all-reduce", nth=nth), "GPU 1: 1 wrong in the all-reduce"


ECC, UNSUPPORTED = "CUDA error: uncorrectable ECC error encountered", "CUDA error: CUBLAS_STATUS_NOT_SUPPORTED"
FAULTS = [
    *((trial, "failed", words) for trial, words in flips()),
    (fault("known fp8", "fp8", raises=ECC, is_lasting=True), "failed", f"GPU 1 in fp8: RuntimeError: {ECC}"),
    (fault("known fp8", "fp8", raises=UNSUPPORTED), "passed", "unobserved fp8"),
    (fault("known int8", "int8", garbles=True), "passed", "unobserved int8"),
    (fault("known bf16", "bf16", garbles=True), "failed", "known answers of bf16"),
    (fault("random fp32", models="HAH"), "passed", "3 GPUs"),
    (fault("all-reduce", raises="NCCL Error 2: unhandled system error"), "passed", "unobserved all-reduce"),
    (fault("all-reduce", hangs=True), "no_test", "NCCL may need"),
]
HEALTHY = {
    "hopper": {},
    "volta": {"capability": (7, 0), "models": "V"},
    "amd": {"hip": "7.0", "models": "M"},
    "short of memory": {"free_bytes": 400_000, "models": "H", "precisions": ["fp32"]},
    "short of time": {"limit_seconds": 0, "models": "H"},
}


def test_healthy_gpus_pass_with_their_figures_and_a_flipped_bit_in_any_stage_is_named():
    """One test, since PyTorch takes seconds to import."""
    trials = [*HEALTHY.values(), *(trial for trial, _, _ in FAULTS)]
    argv = [need_torch(), "-B", str(Path(__file__).parents[2] / "support/pretended_gpus.py"), str(FOLDER)]
    environ = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    ran = subprocess.run(argv, input=json.dumps(trials), stdout=subprocess.PIPE, text=True, env=environ, check=True)
    results = json.loads(ran.stdout)
    readings = [read_known_answer(Ran(each["status"], each["output"]), 0) for each in results]

    for (trial, outcome, words), result, reading in zip(
        FAULTS, results[len(HEALTHY) :], readings[len(HEALTHY) :], strict=True
    ):
        assert result["struck"], trial
        assert (reading.outcome, words in reading.detail) == (outcome, True), (trial, reading.detail)

    healthy = dict(zip(HEALTHY, readings, strict=False))
    assert {reading.outcome for reading in healthy.values()} == {"passed"}, healthy
    assert [name for name, reading in healthy.items() if "unobserved" in reading.detail] == ["short of time"]
    of_each_gpu = [f"matmul_{each}_{'tops' if each == 'int8' else 'tflops'}" for each in PRECISIONS]
    of_each_gpu += ["sustained_bf16_tflops", "memory_gb_per_s", "host_to_gpu_gb_per_s", "gpu_to_host_gb_per_s"]
    assert {(each.name, each.part) for each in healthy["hopper"].measurements if each.value > 0} == {
        *((f"load/{name}", f"GPU {gpu}") for name in of_each_gpu for gpu in range(3)),
        *(("load/gpu_to_gpu_gb_per_s", f"GPU {a}>{b}") for a in range(3) for b in range(3) if a != b),
        ("load/all_reduce_3gpus_gb_per_s", ""),
    }

    def multiplied(name):
        names = (each.name for each in healthy[name].measurements if "matmul" in each.name)
        return {each.removeprefix("load/matmul_").removesuffix("_tflops") for each in names}

    assert multiplied("volta") == {"fp64", "fp32", "fp16"}
    assert multiplied("amd") == {"fp64", "fp32", "fp16", "bf16"}
    assert multiplied("short of memory") == {"fp32_side64"}
    assert multiplied("short of time") == {"fp32"}


@pytest.mark.parametrize(
    ("precision", "input_bits", "product_bits"),
    [
        ("fp64", 53, 53),
        ("fp32", 11, 24),
        ("tf32", 11, 24),
        ("fp16", 11, 11),
        ("bf16", 8, 8),
        ("fp8", 4, 8),
        ("int8", 7, 31),
    ],
)
def test_no_order_of_adding_can_round_a_known_answer(precision, input_bits, product_bits):
    largest, terms, _ = EXACT[precision]
    assert largest < 2**input_bits
    assert largest * largest * terms <= 2**product_bits
    on_cpu = types.SimpleNamespace(upload=numpy.asarray, cast=lambda array, _: array)
    (lefts, right), _, _ = Matrices(1).exact(on_cpu, precision, 512)
    assert max(abs(lefts[0]).max(), abs(right).max()) <= largest
    assert (lefts[0] != 0).sum(axis=1).max() <= terms


def test_a_slow_gpu_gets_smaller_products_and_one_slow_try_does_not_count(monkeypatch):
    matrices = types.SimpleNamespace(random=lambda gpu, precision, side: side)
    delays = [9.0]

    def side_at(tflops):
        def seconds(gpu, side, precision):
            return 2 * side**3 / tflops / 1e12 + (delays.pop() if delays else 0)

        monkeypatch.setattr(products, "_product_seconds", seconds)
        return products.fitting_side(None, matrices, "fp64", LARGEST_SIDE)

    assert [side_at(tflops) for tflops in (60, 0.25, 0.007)] == [8192, 2048, 1024]


def test_a_buffer_is_asked_for_on_each_numa_node_that_may_be_used(tmp_path, monkeypatch):
    allowed = os.sched_getaffinity(0)
    for node, cpu in enumerate([*sorted(allowed)[:2], 9999]):
        (tmp_path / f"node{node}/cpu{cpu}").mkdir(parents=True)
    monkeypatch.setattr(transfers, "NODES", tmp_path)
    assert sorted(cpu for _ in transfers._on_each_node() for cpu in os.sched_getaffinity(0)) == sorted(allowed)[:2]
    assert os.sched_getaffinity(0) == allowed


def test_a_crash_in_the_all_reduce_blames_no_host():
    said = "known-answer using: PyTorch\nknown-answer gpus: 2\nknown-answer began: the "
    assert read_known_answer(Ran(-11, said + "all-reduce"), 2).outcome == "no_test"
    assert read_known_answer(Ran(-11, said + "sustained load"), 2).outcome == "failed"


@pytest.mark.parametrize("path", [Path(SCRIPT), *sorted(FOLDER.glob("gpu_load/*.py"))], ids=lambda path: path.name)
def test_it_stands_alone_in_the_grammar_of_python_3_8(path):
    nodes = list(ast.walk(ast.parse(path.read_text(), feature_version=(3, 8))))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert {module.split(".")[0] for module in modules} <= {*sys.stdlib_module_names, "numpy"}
