"""What the stub of NVML's library answers. A key is a call, or a call and its argument; the later key wins."""

import json
import subprocess
from pathlib import Path

import pynvml

from support.files import rewrite
from support.programs import need_program

H200 = Path(__file__).parents[1] / "recordings/h200"
_RECORDED_AS_ASKED = ("Name", "VbiosVersion", "RemappedRows", "MigMode", "RepairStatus")
H100 = {
    "DriverVersion": "580.65", "Name": "NVIDIA H100", ("TemperatureThreshold", 1): 89,
    "PowerUsage": 350_500, "UtilizationRates": 0, "ClockInfo": 1980, "CurrPcieLinkWidth": 16,
    "CurrentClocksThrottleReasons": 1, "NvLinkErrorCounter": 1, "RemappedRows": 0, "MemoryInfo": [0, 0, 5 << 30],
    "TotalEccErrors": 0, **{("NvLinkState", link): 1 for link in range(18)},
}  # fmt: skip
MODES = {  # of the last GPU
    "lost": {"Temperature": "! 15", "PowerUsage": "! 15"},
    "hung": {"Temperature": "hang"},
    "unified": {"MemoryInfo": "! 3", "TotalEccErrors": "! 3"},
    "ecc": {("TotalEccErrors", 1): 2},
}


def field(name):
    return f"Field{getattr(pynvml, f'NVML_FI_DEV_{name}')}"


def build_stub(folder):
    need_program("cc")
    library, source = folder / "libnvidia-ml.so.1", Path(__file__).with_name("fake_nvml.c")
    subprocess.run(["cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library, source], check=True)
    return library


def write_answers(path, gpus, modes=None, **of_driver):
    """A GPU is in slot 1b, 1c and so on, and at 61 °C, 62 °C and so on, unless its answers say otherwise."""

    def lines(mode, gpu, answers):
        for key, answer in reversed(answers.items()):
            call, argument = key if isinstance(key, tuple) else (key, "*")
            words = answer if isinstance(answer, list) else [answer]
            yield " ".join(map(str, (mode, gpu, call, argument, *words))) + "\n"

    table = list(lines("*", "*", {"Count": len(gpus)} | of_driver))
    for mode, answers in (modes or {}).items():
        table += lines(mode, len(gpus) - 1, answers)
    for n, answers in enumerate(gpus):
        own = {"Handle": 0, "UUID": f"GPU-{n + 1}", "PciInfo": f"00000000:{0x1B + n:X}:00.0", "Temperature": 61 + n}
        table += lines("*", n, own | answers)
    rewrite(path, "".join(table))


def recorded_h200():
    """The answers of a real, healthy H200. Calls that it did not support, or that were not recorded, are left out."""
    saved = json.loads((H200 / "nvml.json").read_text())
    answers = {call: answer for call, answer in saved.items() if isinstance(answer, int) or call in _RECORDED_AS_ASKED}
    fabric, sram = saved["GpuFabricInfoV"][1], saved["SramEccErrorStatus"][1]
    answers |= {
        "DriverVersion": "580.178.04",
        "PciInfo": saved["PciInfo"]["busId"],
        "MemoryInfo": list(saved["MemoryInfo"].values()),
        "UtilizationRates": list(saved["UtilizationRates"].values()),
        ("GpuFabricInfo", 2): [fabric["state"], fabric["status"], fabric["healthMask"]],
        "SramEccErrorStatus": sram["bThresholdExceeded"],
    }
    answers |= {("TemperatureThreshold", n): limit for n, limit in enumerate(saved["TemperatureThreshold"])}
    known = (name for name in saved["fields"] if hasattr(pynvml, name))
    return answers | {f"Field{getattr(pynvml, name)}": saved["fields"][name] for name in known}
