"""The commit, package versions and hardware that produced a result."""

import platform
import subprocess
from functools import cache
from importlib.metadata import version
from pathlib import Path
from shutil import which
from typing import Any

lazy import torch

PACKAGES = "hallucination-lens torch transformers transformer-lens sentence-transformers numpy"


def _describe_commit() -> str | None:
    root = Path(__file__).resolve().parents[3]
    if not (root / ".git").exists() or not which("git"):
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=12"]
    return subprocess.run(command, cwd=root, capture_output=True, text=True).stdout.strip() or None


def describe_hardware(device: str = "auto") -> str:
    """Return the name of the GPU that `device` selects, or else the CPU's name, features and threads."""
    if device.startswith(("auto", "cuda")) and torch.cuda.is_available():
        return torch.cuda.get_device_name(None if device == "auto" else device)
    if device.startswith(("auto", "mps")) and torch.backends.mps.is_available():
        return f"Apple MPS, {platform.machine()}"
    cpu = torch.cpu.get_capabilities()
    features = [flag for flag in ("avx2", "avx512_bf16", "amx_bf16") if cpu.get(flag)]
    return ", ".join(
        [cpu.get("cpu_name") or platform.machine(), *features, f"threads: {torch.get_num_threads()}"]
    )


@cache
def collect_provenance(device: str) -> dict[str, Any]:
    """Return the `commit`, `packages` and `hardware` fields of a chunk's record."""
    packages = " ".join(f"{name}=={version(name)}" for name in PACKAGES.split())
    return {"commit": _describe_commit(), "packages": packages, "hardware": describe_hardware(device)}
