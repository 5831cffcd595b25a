"""A guest's disks: Debian, which is built once, and the checkout's code, which is built for each run."""

import hashlib
import shutil
import sys
import tempfile
from pathlib import Path

from support.debian import debian_mirror, proxy_options
from support.programs import need_program, output_of

CHECKOUT = Path(__file__).parents[2]
_CACHE = Path.home() / ".cache" / "fleethealth"
_PACKAGES = "linux-image-amd64,systemd-sysv,udev,kmod,dbus,python3,qemu-guest-agent,iproute2,procps,e2fsprogs"
# Only what finds the root disk and the network goes into the initramfs, which makes each boot shorter.
_INITRAMFS = {
    "etc/initramfs-tools/conf.d/small": "MODULES=list\nRESUME=none\n",
    "usr/share/initramfs-tools/modules.d/root": "virtio_pci\nvirtio_blk\nvirtio_net\next4\ncrc32c_generic\n",
}
_FILES = {
    "etc/hostname": "guest\n",
    "etc/fstab": "/dev/vdb /opt/fleethealth ext4 defaults\n",
    "etc/systemd/system/network.service": """[Unit]
Before=network-online.target
[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=ip address add 10.0.2.15/24 dev eth0
ExecStart=ip link set eth0 up
ExecStart=ip link set eth1 up
[Install]
WantedBy=network-online.target
""",
}
_UNITS = [
    "enable network.service",
    # Under emulation each of these adds seconds to a boot.
    "mask getty.target timers.target e2scrub_reap.service modprobe@.service systemd-binfmt.service dev-hugepages.mount"
    " dev-mqueue.mount sys-kernel-debug.mount sys-kernel-tracing.mount sys-kernel-config.mount systemd-pstore.service"
    " systemd-sysusers.service systemd-update-utmp.service systemd-update-utmp-runlevel.service ldconfig.service",
]


def _writing(files):
    """Shell commands that write them under the folder $1."""
    return [f'printf %s "{text}" | install -D -m 644 /dev/stdin "$1/{path}"' for path, text in files.items()]


def debian():
    """The folder that holds `root.img`, `vmlinuz`, `initrd.img` and `python`, the version of the guest's."""
    release, mirror = debian_mirror()
    options = ["--variant=minbase", "--architectures=amd64", f"--include={_PACKAGES}"]
    options += proxy_options()
    options += [f"--essential-hook={command}" for command in _writing(_INITRAMFS)]
    options += [f"--customize-hook={command}" for command in _writing(_FILES)]
    options += [f'--customize-hook=chroot "$1" systemctl {command}' for command in _UNITS]
    recipe = hashlib.sha256(repr((_PACKAGES, _INITRAMFS, _FILES, _UNITS)).encode()).hexdigest()[:8]
    folder = _CACHE / f"vm-{release}-{recipe}"
    if not folder.exists():
        _CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_CACHE) as work:
            root, made = Path(work, "root"), Path(work, "made")
            root.mkdir()
            made.mkdir()
            output_of("mmdebstrap", *options, release, f"{root}.tar", f"deb {mirror} {release} main")
            unpack = 'tar -C "$0" -xf "$0.tar" && "$1" -q -t ext4 -d "$0" "$2" 1500M'
            output_of("fakeroot", "sh", "-c", unpack, root, need_program("mke2fs"), made / "root.img")
            for name in ("vmlinuz", "initrd.img"):
                shutil.copy(root / name, made)
            (made / "python").write_text((root / "usr/bin/python3").readlink().name.removeprefix("python"))
            made.rename(folder)
    return folder


def code_disk(folder, python):
    """An image of /opt/fleethealth: an environment with the checkout's wheel, and none of the server's libraries."""
    venv = folder / "fleethealth"
    packages = venv / f"lib/python{python}/site-packages"
    output_of("uv", "build", "--out-dir", folder, CHECKOUT)
    guest = ["--python", sys.executable, "--python-version", python, "--python-platform", "x86_64-manylinux_2_34"]
    output_of("uv", "pip", "install", *guest, "--compile-bytecode", "--target", packages, *folder.glob("*.whl"))
    (venv / "pyvenv.cfg").write_text("home = /usr/bin\ninclude-system-site-packages = false\n")
    (venv / "bin").mkdir()
    (venv / "bin/python").symlink_to("/usr/bin/python3")
    script = (packages / "bin/fleethealth").rename(venv / "bin/fleethealth")
    script.write_text("#!/opt/fleethealth/bin/python\n" + script.read_text().partition("\n")[2])
    output_of("mke2fs", "-q", "-t", "ext4", "-d", venv, folder / "code.img", "300M")
    return folder / "code.img"


def data_disk(path):
    output_of("mke2fs", "-q", "-t", "ext4", path, "64M")
