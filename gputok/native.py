"""The compiled extension, or the reason why it is missing."""

import importlib
import os
from pathlib import Path
from typing import Any

from gputok.errors import DeviceError


def _import() -> tuple[Any, str | None]:
    try:
        return importlib.import_module("gputok._native"), None
    except ModuleNotFoundError:
        root = Path(__file__).parent.parent
        if (root / "pyproject.toml").exists():
            return None, (
                f"gputok was imported from its source folder {root}, where the extension is not "
                "built; start Python in another folder, or run `pip install -e .`"
            )
        return None, "gputok was installed without a C++ compiler; install one, then reinstall"
    except ImportError as error:
        return None, f"gputok's extension does not load ({error}); reinstall gputok"


_module, missing_reason = _import()


def available() -> bool:
    return _module is not None


def extension() -> Any:
    """The module that kernels/cpu builds."""
    if _module is None:
        raise DeviceError(f"The native CPU backend is missing: {missing_reason}.")
    return _module


def default_threads() -> int:
    """The cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
