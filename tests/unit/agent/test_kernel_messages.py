"""What kernel messages mean. The lines are made up, from the formats in the drivers' and the kernel's source."""

import pytest

from fleethealth.producers.agent.kernel.attribution import signal_fields
from fleethealth.producers.agent.kernel.events import Codes
from fleethealth.producers.agent.kernel.incidents import HostLog, settled
from fleethealth.producers.agent.kernel.lines import Line
from fleethealth.schemas.agent_settings import Agent, SiteCheck
from fleethealth.schemas.symptoms import remedy_of

AMD = "amdgpu 0000:46:00.0: amdgpu: "
MLX = "mlx5_core 0000:9a:00.0: "
PORT = "pcieport 0000:00:04.0: "
SLOT = PORT + "pciehp: Slot(5): "
NVGPU = "nvgpu: 17000000.gpu nvgpu_finalize_poweron:1095 [ERR]  "
FIRMWARE = "{1}[Hardware Error]: "
FATAL = "nvme 0000:03:00.0: PCIe Bus Error: severity=Uncorrectable (Fatal), type=Inaccessible, (Unregistered Agent ID)"
NON_FATAL = PORT + "AER: Multiple Uncorrected (Non-Fatal) error received: 0000:03:00.0"
PAGE_FAULT = AMD + "[gfxhub0] no-retry page fault (src_id:0 ring:24 vmid:9 pasid:32770)"
SOFT_LOCKUP = "watchdog: BUG: soft lockup - CPU#12 stuck for 26s! [kworker/12:1:88]"
SMU_SILENT = AMD + "SMU: response:0xFFFFFFFF for index:18 param:0x00000005 message:TransferTableSmu2Dram?"
NFS_STALL = "nfs: server 192.0.2.9 not responding, still trying"
USUAL_CODES = Codes(Agent())


def xid(code, rest="", pci="0000:1b:00"):
    return f"NVRM: Xid (PCI:{pci}): {code}, {rest}"


def sxid(code, rest):
    return f"nvidia-nvswitch2: SXid (PCI:0000:07:00.0): {code}, {rest}"


def action(number):
    return xid(154, f"GPU recovery action changed from 0x0 (None) to 0x{number} (x)")


def link_down(word):
    return xid(149, f"NETIR_LINK_EVT  Fatal   XC0 i0 Link 08 (0x{word:08x} 0x00000000 0x00000000)")


def status(name):
    return f"NVRM: nvCheckOkFailedNoLog: Check failed: text [NV_ERR_{name}] (0x00000062) @ x.c:1"


def io_error(device):
    return f"I/O error, dev {device}, sector 8 op 0x0:(READ) flags 0x0 phys_seg 1 prio class 2"


def signalled(*lines, **settings):
    """A number among the lines is that many seconds passing. Lines without a keyword are skipped, as in use."""
    agent = Agent(**settings)
    codes = Codes(agent) if settings else USUAL_CODES
    log, at, found = HostLog(agent, codes), 1000, []
    for line in lines:
        if not isinstance(line, str):
            at += line
        elif any(word in line.encode() for word in codes.keywords) and (sighted := log.read(Line(line, uptime=at), at)):
            found.append((at, sighted))
    return [sighted for _, sighted in settled(found) if sighted.event.signal]


def signals(*lines, **settings):
    """As a kind, and the remedy that the controller will read from its code."""
    fields = (signal_fields(sighted, Agent()) for sighted in signalled(*lines, **settings))
    return [f"{each['kind']} {remedy_of(each.get('code')) or ''}".strip() for each in fields]


MEANINGS = {
    "off_bus reboot": [
        xid(79),
        "NVRM: GPU 0000:91:00.0: GPU has fallen off the bus.",
        AMD + "device lost from bus!",
        "ena 0000:00:05.0: Reset attempt failed. Can not reset the device",
        MLX + "mlx5_health_try_recover:350:(pid 9): health recovery flow aborted, PCI reads still not working",
        MLX + "mlx5_health_try_recover:356:(pid 9): health recovery failed",
    ],
    "memory_ecc restart_job": [xid(94, "pid=7, Contained: SM (0x1). RST: No, D-RST: Yes")],
    "memory_ecc reset_gpu": [xid(94, "pid=7, Contained: SM (0x1). RST: Yes, D-RST: No")],
    "memory_ecc replace": [AMD + "Saved bad pages 130 reaches threshold value 128"],
    "memory_ecc": [
        xid(95),
        AMD + "{5}socket: 0, die: 1, 2 new uncorrectable hardware errors detected in umc block",
        AMD + "{4}poison is consumed by client 12, kick off gpu reset flow",
        AMD + "RAS poison consumption, fall back to gpu reset flow: client id 10",
    ],
    "gpu_hardware": [
        *map(xid, (74, 136, 155)),
        *map(action, (1, 3)),
        *map(link_down, (0x021001C6, 0x025001C6, 0x00200011, 0x02600006)),
        xid(145, "RLW_REMAP Fatal XC0 i0 Link 02 (0x02600011 0x00000040)"),
        AMD + "{1}Uncorrectable hardware error(ERREVENT_ATHUB_INTERRUPT) detected!",
        AMD + "10 uncorrectable hardware errors detected in gfx block",
    ],
    "gpu_hardware reset_when_idle": [action(4)],
    "gpu_hardware replace": [xid(54)],
    "gpu_hardware reboot": [
        action(2),
        xid(151),
        sxid(22010, "Fatal, Link 00 x"),
        sxid(10006, "TSENSE OVERT Threshold reached. Shutting Down"),
        "NVRM: nvGpuOpsReportFatalError: uvm encountered global fatal error 0x60, requiring os reboot to recover.",
        AMD + "Fatal error during GPU init",
        AMD + "GPU reset end with ret = -62",
        AMD + "GPU reset(2) failed",
        "[drm:amdgpu_job_timedout [amdgpu]] *ERROR* GPU Recovery Failed: -110",
        NVGPU + "Failed initialization for: g->ops.acr.acr_construct_execute",
        NVGPU + "ACR bootstrap failed",
    ],
    "nvlink": [
        *(sxid(code, "Fatal, Link 46 x") for code in (19004, 20038, 25009, 19055)),
        sxid(26006, "SOE HALTED"),
        status("FABRIC_STATE_OUT_OF_SYNC"),
        status("NVLINK_FABRIC_FAILURE"),
        "NVRM: knvlinkDiscoverPostRxDetLinks_GH100: Getting peer1's postRxDetLinkMask failed!",
    ],
    "nvlink reboot": [action(5)],
    "thermal": [
        sxid(10004, "Thermal Slowdown Engaged | Temp higher than WARN Threshold"),
        AMD + "WARN: GPU is throttled, expect performance decrease. PPT and HBM.",
        AMD + "ERROR: GPU over temperature range(SW CTF) detected!",
    ],
    "degraded": [status("RESET_REQUIRED"), "NVRM: GPU2 x: Memory Subsystem Error detected. kgmmuInvalidateTlb failed."],
    "degraded reset_when_idle": [AMD + "{3}Poison is created", AMD + "1 new deferred hardware errors detected in umc"],
    "degraded reboot": [
        "NVRM: GPU 0000:5e:00.0: RmInitAdapter failed! (0x62:0x40:2168)",
        "NVRM: RmInitAdapter failed! (0x26:0xffff:1123)",
        "NVRM: The NVIDIA probe routine failed for 1 device(s).",
        status("GPU_IS_LOST"),
        MLX + "poll_health:825:(pid 0): Fatal error 1 detected",
        MLX + "print_health_info:431:(pid 0): Health issue observed, firmware internal error, severity(3) ERROR:",
        MLX + "wait_func:1180:(pid 7): CREATE_MKEY(0x200) timeout. Will cause a leak of a command resource",
        MLX + "probe_one:1952:(pid 7): mlx5_init_one failed with error code -110",
        "mlx4_core 0000:05:00.0: Internal error detected:",
        "efa 0000:10:1b.0 rdmap16s27: Wait for completion (polling) timeout",
        "bnxt_en 0000:41:00.0 eth2: Detected firmware fatal condition, initiating reset",
        "bnxt_en 0000:41:00.0: bnxt_re_is_fw_stalled: FW STALL Detected. cmdq[0xe]=0x3 waited (101 > 100) msec",
        "ena 0000:00:05.0 eth0: Keep alive watchdog timeout.",
        "ionic 0000:24:00.0: FW heartbeat stalled at 1342169688",
        "i40e 0000:02:00.0: Firmware recovery mode detected. Limiting functionality.",
        "ice 0000:b1:00.0: Rebuild failed, unload and reload driver",
        "infiniband irdma0: Requesting a reset",
        FATAL,
        PORT + "DPC: containment event, status:0x1f01: unmasked uncorrectable error detected",
        SLOT + "Card not present",
        SLOT + "Power fault",
        "vfio-pci 0000:41:00.0: not ready 65535ms after FLR; giving up",
        "nvidia 0000:41:00.0: Unable to change power state from D3cold to D0, device inaccessible",
        SMU_SILENT,
        MLX + "print_health_info:423:(pid 0): PCI slot 1 is unavailable",
        "infiniband rdmap16s27: Admin queue is closed",
        "Kernel panic - not syncing: Fatal exception in interrupt",
        "Oops: Oops: 0002 [#1] PREEMPT SMP NOPTI",
        "general protection fault, probably for non-canonical address 0xdead000000000122: 0000 [#2] SMP",
        "Internal error: Oops: 0000000096000004 [#1] SMP",
        "LustreError: 88:0:(osc_page.c:182:osc_page_delete()) LBUG",
        SOFT_LOCKUP,
        "NMI watchdog: Watchdog detected hard LOCKUP on cpu 3",
        "rcu: INFO: rcu_preempt detected stalls on CPUs/tasks:",
        "INFO: rcu_sched self-detected stall on CPU",
    ],
    "host_memory reboot": [
        "mce: [Hardware Error]: CPU 3: Machine Check: 0 Bank 7: bd80000000100134",
        "mce: [Hardware Error]: CPU 5: Machine Check: 0 Bank 5: bea0000000000108",
        "mce: [Hardware Error]: CPU 5: Machine Check: 0 Bank 13: ac00000000a000c1",
        "mce: Uncorrected hardware memory error in user-access at 3f2a1c000",
        "[Hardware Error]: Uncorrected, software restartable error.",
        "Memory failure: 0x3f2a1c: recovery action for dirty LRU page: Recovered",
        FIRMWARE + "event severity: recoverable",
    ],
    "disk reboot": [
        "EXT4-fs (nvme0n1p2): Remounting filesystem read-only",
        "BTRFS info (device sda2 state EA): forced readonly",
        "XFS (md0): Filesystem has been shut down due to log error (0x2).",
        "block nvme0n1: no available path - failing I/O",
        "nvme0n1: Read(0x2) @ LBA 8, 8 blocks, Unrecovered Read Error (sct 0x2 / sc 0x81) DNR",
        "device offline error, dev sdb, sector 0 op 0x1:(WRITE)",
    ],
    "app_fault": [
        PAGE_FAULT,
        AMD + "ring comp_1.0.0 timeout, but soft recovered",
        "[drm:amdgpu_job_timedout [amdgpu]] *ERROR* ring sdma0 timeout, signaled seq=1, emitted seq=3",
    ],
    "notice": [
        *map(xid, (63, 176)),
        action(0),
        *map(link_down, (0x026001C6, 0x028001C6, 0x02600011, 0x02800011)),
        sxid(12020, "Non-fatal, Link 04 egress sequence ID error"),
        sxid(23001, "Correctable, Link 04 x"),
        sxid(10005, "Thermal slowdown Disengaged"),
        "NVRM: API mismatch: the client has the version 570.86, but",
        AMD + "WARN: GPU is throttled, expect performance decrease. PPT.",
        AMD + "RAS records:120 exceeds 90% of threshold:128",
        MLX + "mlx5_pcie_event:299:(pid 7): Detected insufficient power on the PCIe slot (27W).",
        MLX + "print_health_info:431:(pid 0): Health issue observed, High temperature, severity(4) WARNING:",
        "mlx5_core 0000:9a:00.0 ens7np0: TX timeout detected",
        "mce: [Hardware Error]: CPU 3: Machine Check: 0 Bank 7: 9c00004001010090",
        "mce: [Hardware Error]: Machine check events logged",
        FIRMWARE + "event severity: corrected",
        "mce: [Hardware Error]: CPU 0: Machine Check: 0 Bank 4: a600000000020408",
        "mce: [Hardware Error]: CPU 0: Machine Check: 0 Bank 6: ee0000000040110a",
        "x86/amd: Previous system reset reason [0x08000800]: an uncorrected error caused a data fabric sync flood",
        AMD + "MES might be in unrecoverable state, issue a GPU reset",
        AMD + "The cp might be in an unrecoverable state due to an unsuccessful queues preemption",
        "NETDEV WATCHDOG: eth0 (tg3): transmit queue 3 timed out",
        "xhci_hcd 0000:3a:00.0: Unable to change power state from D3cold to D0, device inaccessible",
        "sd 0:0:1:0: Device offlined - not ready after error recovery",
        "ata3.00: disable device",
        NON_FATAL,
        NFS_STALL,
        "LustreError: 167-0: fs-OST0000-osc-ffff88: This client was evicted by fs-OST0000; in progress operations",
    ],
    "": [
        sxid(12020, "Severity 0 Engine instance 46 Sub-engine instance 00"),
        sxid(20034, "Data {0x00000008, 0x00000000}"),
        status("NVLINK_FABRIC_NOT_READY"),
        status("NO_MEMORY"),
        "NVRM: The NVIDIA probe routine was not called for 8 device(s).",
        AMD + "{2}socket: 3, die: 0, 0 deferred hardware errors detected in total in umc block",
        AMD + "GPU reset(1) succeeded!",
        AMD + "client 9 does not support poison consumption",
        AMD + "Poison setting is inconsistent in DF/UMC(0:1)!",
        MLX + "mlx5_cmd_out_err:838:(pid 7): ACCESS_REG(0x805) op_mod(0x1) failed, status bad resource(0x5)",
        MLX + "poll_health:825:(pid 0): Fatal error 4 detected",
        MLX + "mlx5_health_try_recover:360:(pid 9): health recovery succeeded",
        MLX + "probe_one:1952:(pid 7): mlx5_init_one failed with error code -517",
        PORT + "AER: Correctable error message received from 0000:03:00.0",
        PORT + "DPC: error containment capabilities: Int Msg #0, RPExt+ PoisonedTLP+ SwTrigger+ RP PIO Log 4",
        PORT + "DPC: containment event, status:0x1f27: software trigger detected",
        "nvme 0000:03:00.0: not ready 1023ms after FLR; waiting",
        "nvme0: Admin Cmd(0x6), I/O Error (sct 0x0 / sc 0x2) DNR",
        "block nvme0n1: no usable path - requeuing I/O",
        "EXT4-fs (rbd3): Remounting filesystem read-only",
        "EXT4-fs (sda2): re-mounted 0000 ro. Quota mode: none.",
        "rcu: INFO: rcu_preempt detected expedited stalls on CPUs/tasks: { 3-.... } 21 jiffies",
        "XFS (md0): Metadata I/O Error (0x4) detected at xfs_fs_goingdown+0x6b/0xa0 [xfs].  Shutting down filesystem.",
        "Kernel panic - not syncing: sysrq triggered crash",
        "x86/amd: Previous system reset reason [0x00080800]: software wrote 0x6 to reset control register 0xCF9",
        io_error("gpd0n1"),
        "Out of memory: Killed process 4411 (python) total-vm:1234kB",
        "soft lockup[4411]: segfault at 0 ip 0000 sp 0000 error 4 in x[400000+1000]",
    ],
}


@pytest.mark.parametrize("meaning", MEANINGS)
def test_what_a_line_means_alone(meaning):
    assert {line: " and ".join(signals(line)) for line in MEANINGS[meaning]} == dict.fromkeys(
        MEANINGS[meaning], meaning
    )


ISCSI = ["scsi host7: iSCSI Initiator over TCP/IP", "sd 7:0:0:1: [sdd] Attached SCSI disk", 900]
LOCAL = ["scsi host0: ahci", "sd 0:0:0:0: [sda] Attached SCSI disk", 900]
FABRIC = ['nvme nvme3: new ctrl: NQN "nqn.2024-01.example:a", addr 192.0.2.9:4420', 900]
LAST_BOOT = "[Hardware Error]: event severity: fatal"
UNKNOWN_SECTION = "[Hardware Error]:   section_type: Firmware Error Record Reference"
REFUSAL = "operation not supported error, dev nvme0n1, sector 0 op 0x0:(READ)"
FULL_SNAPSHOT = "device-mapper: snapshots: Invalidating snapshot: Unable to allocate exception."


def buffer_error(device, what="async page read"):
    return f"Buffer I/O error on dev {device}, logical block 0, {what}"


def flap(function, name):
    return [f"mlx5_core 0000:3b:00.{function} {name}: Link {state}" for state in ("down", "up")]


SEQUENCES = {
    "a record left at every boot": ([LAST_BOOT, UNKNOWN_SECTION], ["notice"]),
    "memory ended the last boot": (
        [LAST_BOOT, UNKNOWN_SECTION, "[Hardware Error]:   section_type: memory error"],
        ["notice", "host_memory reboot"],
    ),
    "a processor ended it": (
        [LAST_BOOT, "[Hardware Error]:   section_type: IA32/X64 processor error"],
        ["notice", "host_memory reboot"],
    ),
    "AMD's controller during a reset": ([AMD + "GPU reset begin!", SMU_SILENT], ["notice"]),
    "a command that a disk does not know": ([REFUSAL, buffer_error("nvme0n1")], []),
    "a true error after it": ([REFUSAL, 9, buffer_error("nvme0n1")], ["disk reboot"]),
    "a full snapshot is read": ([FULL_SNAPSHOT, 900, buffer_error("dm-5")], []),
    "a volume's mapping is read": ([*ISCSI, buffer_error("dm-1")], []),
    "a mapping loses a write": ([*ISCSI, buffer_error("dm-1", "lost sync page write")], ["disk reboot"]),
    "a mapping on a host with no volumes": ([*LOCAL, buffer_error("dm-1")], ["disk reboot"]),
    "a pod's virtual function": (
        ["mlx5_core 0000:3b:00.2 net1: renamed from ens1f0v0", *flap(2, "net1"), *flap(0, "ens1f0np0")],
        ["link_flap"],
    ),
    "a port that was renamed": (["mlx5_core 0000:3b:00.0 net1: renamed from eth0", *flap(0, "net1")], ["link_flap"]),
    "contained, then not": ([xid(94, "pid=7,"), xid(95)], ["memory_ecc restart_job", "memory_ecc"]),
    "contained, with its advice": ([xid(94, "pid=7,"), action(4), xid(45)], ["memory_ecc restart_job"]),
    "contained, in two jobs": ([xid(94, f"pid={pid},") for pid in (7, 7, 8)], ["memory_ecc restart_job"] * 2),
    "contained, then a hang": ([xid(94), xid(119)], ["memory_ecc restart_job", "gpu_hardware"]),
    "contained, then the switch": ([xid(94), sxid(23001, "Fatal,")], ["memory_ecc restart_job", "gpu_hardware reboot"]),
    "advice that hardens": (
        [action(4), action(1), action(2), action(1)],
        ["gpu_hardware reset_when_idle", "gpu_hardware", "gpu_hardware reboot"],
    ),
    "a lost GPU": ([FATAL, xid(79), status("GPU_IS_LOST"), xid(74, pci="0000:2c:00")], ["off_bus reboot"]),
    "poison that is read": ([AMD + "Poison is created", AMD + "poison is consumed by client 12"], ["memory_ecc"]),
    "AMD's reset": ([PAGE_FAULT, AMD + "GPU reset begin!", 9, FATAL, PAGE_FAULT], ["app_fault", "notice", "notice"]),
    "after AMD's reset": ([AMD + "GPU reset begin!", AMD + "GPU reset(1) succeeded!", FATAL], ["degraded reboot"]),
    "fatal, not recovered": ([FATAL, 1, PORT + "AER: device recovery failed"], ["off_bus reboot"]),
    "fatal, recovered": ([FATAL, 1, PORT + "AER: device recovery successful"], ["degraded reboot"]),
    "non-fatal, not recovered": ([NON_FATAL, PORT + "AER: device recovery failed"], ["notice", "degraded reboot"]),
    "non-fatal, no handler": (
        [
            NON_FATAL,
            "nvidia 0000:03:00.0: AER: can't recover (no error_detected callback)",
            PORT + "AER: device recovery failed",
        ],
        ["notice"],
    ),
    "non-fatal, recovered": ([NON_FATAL, PORT + "AER: device recovery successful"], ["notice"]),
    "firmware tells of PCIe": (
        [FIRMWARE + "event severity: recoverable", FIRMWARE + "  section_type: PCIe error", NON_FATAL],
        ["notice"],
    ),
    "firmware tells of a fatal one": (
        [FIRMWARE + "event severity: fatal", FIRMWARE + "  section_type: PCIe error", FATAL],
        ["degraded reboot"],
    ),
    "a card is reset": ([SLOT + "Link Down", SLOT + "Card not present", 2, SLOT + "Card present"], ["notice"]),
    "a card is long away": ([SLOT + "Card not present", 60, SLOT + "Card present"], ["degraded reboot"]),
    "a card returns and goes": (
        [SLOT + "Card not present", SLOT + "Link Up", 2, SLOT + "Card not present"],
        ["notice", "degraded reboot"],
    ),
    "a card is ejected": ([SLOT + "Button press: will power off in 5 sec", SLOT + "Card not present"], []),
    "a lock-up that lasts": ([SOFT_LOCKUP, 28, SOFT_LOCKUP, 40, SOFT_LOCKUP], ["degraded reboot"] * 2),
    "a lock-up behind a server": (
        [NFS_STALL, 60, SOFT_LOCKUP, 900, SOFT_LOCKUP],
        ["notice", "notice", "degraded reboot"],
    ),
    "iSCSI": ([*ISCSI, io_error("sdd"), "EXT4-fs (sdd1): Remounting filesystem read-only"], []),
    "multipath over iSCSI": ([*ISCSI, io_error("sdd"), io_error("dm-3")], []),
    "iSCSI, from before the log": ([" connection1:0: detected conn error (1020)", 120, io_error("sdq")], []),
    "a local disk beside iSCSI": ([*ISCSI, *LOCAL, io_error("sdd"), io_error("sda")], ["disk reboot"]),
    "a volume's name reused": ([*ISCSI, "sd 0:0:1:0: [sdd] Attached SCSI disk", io_error("sdd")], ["disk reboot"]),
    "another boot": ([*ISCSI, "Linux version 6.12.0", io_error("sdd")], ["disk reboot"]),
    "virtual media": (
        ["scsi host9: usb-storage 1-1.2:1.0", "sd 9:0:0:0: [sdb] Write Protect is on", io_error("sdb")],
        [],
    ),
    "NVMe over fabrics": ([*FABRIC, "block nvme3n1: no available path - failing I/O", io_error("nvme1c3n1")], []),
    "local NVMe beside it": ([*FABRIC, io_error("nvme3n1"), io_error("nvme30n1p1")], ["disk reboot"]),
}


@pytest.mark.parametrize("name", SEQUENCES)
def test_what_lines_mean_together(name):
    lines, expected = SEQUENCES[name]
    assert signals(*lines) == expected


@pytest.mark.parametrize(
    "lines",
    [
        [PAGE_FAULT[:-1] + ", for process my train pid 52 thread t pid 53)"],
        [PAGE_FAULT, AMD + " for process my train pid 52 thread t pid 53)"] * 3,
        [PAGE_FAULT, AMD + " in process my train pid 52 thread t pid 53"],
        [AMD + "ring gfx timeout, signaled seq=1", AMD + " Process my train pid 52 thread t pid 53"],
        [AMD + "ring gfx timeout,", "[drm:x [amdgpu]] Process information: process my train pid 52 thread t pid 53"],
        [xid(94, "pid='<unknown>', name=<unknown>, Contained: SM (0x1)"), xid(94, "pid=52, name=my train, Ch 08")],
    ],
)
def test_a_fault_takes_its_process_from_the_lines_that_follow(lines):
    assert [(each.event.process, each.event.pid) for each in signalled(*lines)] == [("my train", 52)]


def test_processes_that_share_an_amd_gpu_each_have_their_fault():
    lines = [line for pid in (7, 8) for line in (PAGE_FAULT, f"{AMD} for process a pid {pid} thread a pid {pid})")]
    assert [each.event.pid for each in signalled(*lines)] == [7, 8]


def test_a_sites_pattern_has_its_weight_remedy_and_interval():
    checks = {
        "psu": SiteCheck(pattern=r"psu\d: input lost", weight="hard", remedy="replace", interval_seconds=300),
        "fan": SiteCheck(pattern=r"(?i)FAN \d stopped"),
        "xids": SiteCheck(pattern="Xid", weight="notice"),
    }
    lines = ["psu1: input lost", 200, "psu2: input lost", "fan 2 stopped", 100, "psu1: input lost", xid(79), xid(63)]
    found = [signal_fields(each, Agent()) for each in signalled(*lines, checks=checks)]
    assert [(each["kind"], each["code"]) for each in found] == [
        ("failed_check", "check:psu/replace"),
        ("degraded", "check:fan/reboot"),
        ("failed_check", "check:psu/replace"),
        ("off_bus", "79"),
        ("notice", "check:xids"),
    ]
    assert found[2]["detail"].endswith("(after 1 more like it)")
