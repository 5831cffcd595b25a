"""A made-up host for the agent to look at: its /proc and /sys as folders, and its GPU driver as a stub library."""

from support.files import rewrite
from support.nvml import H100, MODES, build_stub, write_answers

XID_79 = "NVRM: Xid (PCI:0000:1b:00): 79, pid='<unknown>', name=<unknown>, GPU has fallen off the bus."


def nvml_environment(folder):
    """Variables under which a process loads the stub. Write a word of `MODES` to `folder / "gpu-mode"` to steer it."""
    build_stub(folder)
    write_answers(folder / "gpu-answers", [H100, H100], MODES)
    files = {"GPU_MODE_FILE": str(folder / "gpu-mode"), "GPU_ANSWERS_FILE": str(folder / "gpu-answers")}
    return files | {"LD_LIBRARY_PATH": str(folder)}


class FakeHost:
    def __init__(self, folder):
        self.root, self.log, self.state = folder / "root", folder / "kmsg", folder / "state"
        self.boot("boot-1")

    @property
    def settings(self):
        paths = {"host_root": str(self.root), "kernel_log": str(self.log), "state_dir": str(self.state)}
        return paths | {"host": "h1", "gpu_source": "none", "interval_seconds": 0.1}

    def write(self, folder, **files):
        for name, content in files.items():
            (self.root / folder).mkdir(parents=True, exist_ok=True)
            rewrite(self.root / folder / name, str(content))

    def boot(self, boot_id, uptime=1000):
        self.write("proc/sys/kernel/random", boot_id=boot_id)
        self.log.unlink(missing_ok=True)
        self.log.touch()
        self.sequence = 0
        self.set_uptime(uptime)

    def set_uptime(self, seconds):
        self.uptime = seconds
        self.write("proc", uptime=f"{seconds} 0")

    def say(self, *messages, uptime=None):
        with self.log.open("a") as log:
            for message in messages:
                log.write(f"4,{self.sequence},{round((self.uptime if uptime is None else uptime) * 1e6)},-;{message}\n")
                self.sequence += 1

    def port(self, name, *, up=True, speed=100_000, downs=0, flags="0x1003"):
        self.write(f"sys/class/net/{name}/device", vendor="0x15b3")
        self.write(
            f"sys/class/net/{name}",
            type=1,
            flags=flags,
            speed=speed if up else -1,
            carrier=int(up),
            carrier_down_count=downs,
        )

    def process(self, pid, name, cgroup="0::/user.slice", **environ):
        variables = "\0".join(f"{key}={value}" for key, value in environ.items())
        self.write(f"proc/{pid}", comm=name, cgroup=cgroup, environ=variables, status="Name:\tx\nUid:\t0\t0\t0\t0")
