"""Runs commands in Linux namespaces of their own. Needs `unshare`, and for Ray also `ip`."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest


def _unshare(*namespaces: str) -> list[str]:
    command = ["unshare", *(["--map-root-user"] if os.geteuid() else []), *namespaces]
    if not shutil.which("unshare") or subprocess.run([*command, "true"]).returncode:
        pytest.skip("needs `unshare` from util-linux, and the right to make namespaces")
    return command


def run_with_local_ray(command: list[str], timeout: float) -> subprocess.CompletedProcess:
    """Runs a command that starts a Ray cluster, and keeps that cluster on loopback.

    Even with usage statistics off, a Ray head node sends one report, and asks cloud metadata
    addresses which cloud it is on unless ~/ray_bootstrap_config.yaml exists. So the command gets a
    scratch HOME holding that file, a loopback report address, and a loopback-only network.
    """
    if not shutil.which("ip"):
        pytest.skip("needs `ip`, from iproute2")
    # With process ids of its own, whatever the command started ends when it does.
    unshare = _unshare("--net", "--mount", "--pid", "--kill-child", "--mount-proc")
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        Path(home, "resolv.conf").write_text("nameserver 127.0.0.1\n")
        environment = os.environ | {
            "HOME": home,
            "HF_HUB_OFFLINE": "1",
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        script = 'ip link set lo up && mount --bind "$HOME/resolv.conf" /etc/resolv.conf && "$@"'
        return subprocess.run(
            [*unshare, "sh", "-c", script, "local-ray", *command],
            env=environment,
            capture_output=True,
            text=True,
            timeout=timeout,
        )


def run_on_small_disk(folder: Path, size: int, script: str, *arguments: str):
    """Runs a shell script that sees a file system of `size` bytes at `folder`, which is its $0."""
    mount = f'mount -t tmpfs -o size={size} tmpfs "$0" && '
    command = [*_unshare("--mount"), "sh", "-c", mount + script, str(folder), *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)
