"""Sends each batch to a backend, has it verified, and falls back to the CPU under "auto"."""

import os
import threading
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

from gputok import native
from gputok.backends import settings
from gputok.backends.base import WHY_CPU_ONLY, Backend, DeviceLostError, DeviceMemoryError
from gputok.backends.checking import Check, Sample, choose_sample
from gputok.backends.cpu import CpuBackend
from gputok.batch import TextBatch, TokenBatch
from gputok.compiler import compile_definition
from gputok.definition import Definition, EncodeOptions
from gputok.errors import DeviceError, GputokWarning, MismatchError
from gputok.lazy import lazy

if TYPE_CHECKING:
    from gputok.backends.gpu.pipeline import GpuBackend

# What "auto" opens, and when. Both sizes are estimates, in characters. The CPU is through a smaller
# batch before the launches and waits of a GPU are. Starting a GPU (importing torch, compiling, the
# probe) takes seconds, so it waits until the CPU has spent a like time on large batches.
AUTO_GPU = "cuda"
LEAST_GPU_BATCH = 1 << 20
GPU_START_WORK = 512 << 20


class Engine:
    """`cpu` is a backend for the same Definition, whose tables and cache are then shared."""

    def __init__(
        self, definition: Definition, chosen: settings.Settings, cpu: CpuBackend | None = None
    ) -> None:
        self.definition = definition
        self.settings = chosen
        self.device = settings.resolve_device(chosen.device)
        if self.device == "auto" and not native.available():
            warnings.warn(
                f"Using the slow reference backend: {native.missing_reason}.",
                GputokWarning,
                stacklevel=4,
            )
            self.device = "reference"
        self._shared_cpu = cpu
        self._gpus: dict[int, GpuBackend] = {}  # by process: a device does not survive a fork
        self._locks: dict[int, threading.Lock] = {}
        self._gpu_failure: str | None = None
        self._large_work = 0
        # This compiles the tables, so that what cannot be compiled is refused at load.
        self._kept_off_gpu = (
            self.device != "reference" and self.cpu.tables.cpu_only and self.device != "cpu"
        )
        if self._kept_off_gpu:
            self.device = "cpu"

    @lazy
    def cpu(self) -> CpuBackend:
        if self._shared_cpu is not None:
            return self._shared_cpu.with_threads(self.settings.threads)
        tables = compile_definition(self.definition)
        return CpuBackend(self.definition, tables, self.settings.threads)

    @lazy
    def reference(self) -> Backend:
        from gputok.backends.reference import ReferenceBackend

        return ReferenceBackend(self.definition)

    def changed(self, chosen: settings.Settings) -> "Engine":
        return Engine(self.definition, chosen, vars(self).get("cpu", self._shared_cpu))

    def choice(self) -> tuple[str, str]:
        """The backend that a large job runs on, and why."""
        if self._kept_off_gpu:
            return "cpu", WHY_CPU_ONLY
        if self.device == "auto":
            reason = self._gpu_failure or settings.why_auto_avoids_gpu()
            return ("cpu", reason) if reason else (AUTO_GPU, "there is a GPU, for large batches")
        if self.settings.device != "auto":
            return self.device, "it was asked for"
        if self.device == "reference" and native.missing_reason:
            return self.device, native.missing_reason
        return self.device, "GPUTOK_DEVICE names it"

    def short_encoder(self, options: EncodeOptions) -> Callable[[str], list[int]] | None:
        """A quick way to encode one short str, if the settings allow one."""
        if self.device in ("auto", "cpu") and self.settings.verify != "full":
            encode: Callable[[str], list[int]] = self.cpu.short_encoder(options)
            return encode
        return None

    def encode(
        self, texts: TextBatch, options: EncodeOptions, *, prefer_gpu: bool = False
    ) -> TokenBatch:
        """With `prefer_gpu`, "auto" does not ask whether the work repays a GPU."""
        if self.device == "reference":
            return self.reference.encode(texts, options)
        if self.device not in ("auto", "cpu"):
            return self._encode_on_gpu(self.device, texts, options)
        if self.device == "auto" and self._takes_gpu(texts, prefer_gpu):
            try:
                return self._encode_on_gpu(AUTO_GPU, texts, options)
            except DeviceLostError:
                raise
            except DeviceMemoryError:
                pass
            except (DeviceError, MismatchError) as error:
                self._give_up_gpu(error)
        batch = self.cpu.encode(texts, options)
        if self.settings.verify == "full":
            Check(self.reference, Sample(0, texts), options).compare(texts, batch)
        return batch

    def _takes_gpu(self, texts: TextBatch, prefer_gpu: bool) -> bool:
        if self._gpu_failure:
            return False
        if not prefer_gpu:
            size = texts.view.units()
            if size < LEAST_GPU_BATCH:
                return False
            self._large_work += size
            if self._large_work < GPU_START_WORK and os.getpid() not in self._gpus:
                return False
        return settings.why_auto_avoids_gpu() is None

    def _give_up_gpu(self, error: Exception) -> None:
        with self._lock():
            first, self._gpu_failure = self._gpu_failure is None, f"the GPU failed: {error}"
            self._gpus.clear()
        if first:
            warnings.warn(
                f"The CPU encodes this batch and all later ones, since the GPU failed: {error}",
                GputokWarning,
                stacklevel=5,
            )

    def _lock(self) -> threading.Lock:
        return self._locks.setdefault(os.getpid(), threading.Lock())

    def gpu(self, device: str) -> "GpuBackend":
        """The GPU backend, which has passed its probe."""
        with self._lock():
            if os.getpid() not in self._gpus:
                from gputok.backends.gpu import open_backend

                self._gpus[os.getpid()] = open_backend(device, self.cpu.tables, self.cpu)
            return self._gpus[os.getpid()]

    def _encode_on_gpu(self, device: str, texts: TextBatch, options: EncodeOptions) -> TokenBatch:
        if self.settings.verify == "off":
            return self.gpu(device).encode(texts, options)
        full = self.settings.verify == "full"
        check = Check(
            self.cpu, Sample(0, texts) if full else choose_sample(texts, self.cpu), options
        )
        batch = self.gpu(device).encode(texts, options, meanwhile=check.start)
        check.compare(texts, batch)
        return batch
