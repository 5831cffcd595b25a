"""What the agent may assume of every maker's GPUs. Each source has a driver here, which breaks a synthetic host's GPU.

nvidia-smi and dcgm-exporter are held to NVML's results in unit/agent/test_nvidia_sources.py.
"""

import shutil

import pytest

from fleethealth.producers.agent.checks.baseline import Bus
from fleethealth.producers.agent.checks.health import Health
from fleethealth.producers.agent.checks.memory import Memory
from fleethealth.producers.agent.vendors.gpus import NoDriver, unobserved
from fleethealth.producers.agent.vendors.reader import vendor_of_host
from support import build
from support.amd import BLANK, AmdHost, use_stub_library
from support.host import FakeHost
from support.jetson import JetsonHost
from support.nvml import H100, build_stub, write_answers

# The kind of signal that each fault must give, and the reading that a source lists as unobserved if it cannot see it.
FAULTS = {
    "overheat": ("thermal", "temperature"),
    "corrupt_memory": ("memory_ecc", "ECC errors"),
    "wear_out_memory": ("gpu_hardware", "row remaps"),
    "narrow_pcie": ("degraded", "PCIe width"),
    "cut_a_link": ("nvlink", "NVLink"),
}


class Nvml:
    source = "nvml"

    def __init__(self, host, folders, monkeypatch):
        self.host, self.file = host, host.root / "answers"
        (libraries := host.root / "usr/lib64").mkdir(parents=True)
        build_stub(libraries)
        monkeypatch.setenv("GPU_ANSWERS_FILE", str(self.file))
        host.write("proc/driver/nvidia", version="NVRM version: 580.65")
        for slot in ("1b", "1c"):
            host.write(f"sys/bus/pci/devices/0000:{slot}:00.0", vendor="0x10de", **{"class": "0x030200"})
        self._answer({})

    def _answer(self, changes):
        busy = H100 | {"UtilizationRates": [90, 90]}
        write_answers(self.file, [busy, busy | changes])

    def overheat(self):
        self._answer({"Temperature": 95})

    def corrupt_memory(self):
        self._answer({("TotalEccErrors", 1): 2})

    def wear_out_memory(self):
        self._answer({"RemappedRows": [0, 8, 0, 1]})

    def narrow_pcie(self):
        self._answer({"CurrPcieLinkWidth": 8})

    def cut_a_link(self):
        self._answer({("NvLinkState", 3): 0})

    def unload_driver(self):
        shutil.rmtree(self.host.root / "proc/driver/nvidia")


class AmdSysfs:
    source = "amd-sysfs"

    def __init__(self, host, folders, monkeypatch):
        self.amd = AmdHost(host)
        self.gpu = self.amd.gpus[-1]

    def overheat(self):
        self.gpu.set(celsius=101)

    def corrupt_memory(self):
        self.gpu.set(errors={"umc": (1, 0, 0)})

    def wear_out_memory(self):
        self.gpu.set(pages="RRRR", page_limit=4)

    def narrow_pcie(self):
        self.gpu.set({"pcie_link_width": 8})

    def cut_a_link(self):
        self.gpu.set({"xgmi_link_status": (BLANK, 0, *[1] * 6)})

    def unload_driver(self):
        for gpu in self.amd.gpus:
            gpu.bind(None)
        shutil.rmtree(self.amd.host.root / "sys/module/amdgpu")


class AmdSmi(AmdSysfs):
    source = "amdsmi"

    def __init__(self, host, folders, monkeypatch):
        super().__init__(host, folders, monkeypatch)
        use_stub_library(self.amd, folders, monkeypatch)


class JetsonZones:
    source = "auto"

    def __init__(self, host, folders, monkeypatch):
        self.jetson = JetsonHost(host)
        monkeypatch.setenv("PATH", str(host.root))  # so that no nvidia-smi is found

    def overheat(self):
        self.jetson.heat(gpu=100)

    def unload_driver(self):
        shutil.rmtree(self.jetson.host.root / "sys/module/nvgpu")


@pytest.fixture(params=[Nvml, AmdSysfs, AmdSmi, JetsonZones])
def driver(request, tmp_path, tmp_path_factory, monkeypatch):
    host = FakeHost(tmp_path)
    driver = request.param(host, tmp_path_factory, monkeypatch)
    driver.settings = build.settings(agent=host.settings | {"gpu_source": driver.source}).agent
    driver.vendor = vendor_of_host(driver.settings)
    yield driver
    driver.vendor.close()


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_seen_on_its_own_gpu_or_listed_as_unobserved(driver, fault):
    (kind, reading), health = FAULTS[fault], Health(driver.settings, Memory(), "boot")

    def found_over_ten_minutes(since):
        looks = (health.on_gpus(driver.vendor.read(), Bus(), since + seconds) for seconds in (0, 300, 600))
        found = {(each.kind, each.gpu) for look in looks for each in look.faults}
        # A rise in uncorrectable errors goes in the heartbeat, and the scanner makes the signal.
        return found | {("memory_ecc", name) for name, part in health.memory.parts.items() if part.ecc_held}

    gpu = driver.vendor.read().gpus[-1]
    assert found_over_ten_minutes(1000) == set()
    if reading not in unobserved(gpu):
        getattr(driver, fault)()
        assert found_over_ten_minutes(2000) == {(kind, gpu.name)}
    else:
        assert not hasattr(driver, fault), f"its {reading} can be broken, and is no longer read"


def test_the_gpus_that_are_read_are_those_on_the_bus_and_a_close_changes_nothing(driver):
    before = driver.vendor.read().gpus
    driver.vendor.close()
    assert before == driver.vendor.read().gpus != []
    assert [gpu.slot for gpu in before if gpu.slot] == driver.vendor.slots()


def test_with_its_driver_gone_it_says_so_and_lists_no_gpu_as_lost(driver):
    driver.vendor.read()
    driver.unload_driver()
    with pytest.raises(NoDriver):
        driver.vendor.read()
