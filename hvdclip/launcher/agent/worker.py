"""Turns a fork of the agent into a worker, which finds its libraries imported already."""

from __future__ import annotations

import ctypes
import gc
import importlib
import os
import runpy
import sys
from collections.abc import Sequence
from typing import Any

from hvdclip.cgroups import usable_cores
from hvdclip.distributed.network import interface_towards
from hvdclip.elastic.environment import CORES, OWN_THREADS, shorten_spinning

_THREADS = "OMP_NUM_THREADS"
_CUDA_ERROR_NOT_INITIALIZED = 3


class WorkerStarter:
    def __init__(self, modules: Sequence[str]) -> None:
        """Without `modules` to import, each worker is a new interpreter."""
        self._modules, self._environment = modules, dict(os.environ)
        self._is_warm = False

    def warm_up(self, order: dict[str, Any]) -> None:
        """In the agent. Libraries read the first worker's settings as they are imported."""
        if not self._modules:
            return
        # Then `torch.cuda.is_available()` does not start CUDA.
        os.environ.update(self._settings(order), PYTORCH_NVML_BASED_CUDA_CHECK="1")
        os.environ.setdefault("USE_HUB_KERNELS", "NO")  # See `models.remote_code`.
        shorten_spinning()
        gc.disable()
        try:
            for module in self._modules:
                importlib.import_module(module)
            self._is_warm = not cuda_has_started()
        except Exception:  # If it matters, the worker meets it again, and reports it.
            self._is_warm = False
        if "PYTORCH_NVML_BASED_CUDA_CHECK" not in self._environment:
            del os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"]
        gc.freeze()  # Or each worker's first collection would copy every page.
        gc.enable()

    def run(self, order: dict[str, Any]) -> None:
        """In the fork. The order's arguments are Python's."""
        settings, arguments = self._settings(order), order["arguments"]
        if not self._is_warm:
            if self._modules:
                print("This host cannot fork warm workers, so each imports anew.", file=sys.stderr)
            os.execve(sys.executable, [sys.executable, *arguments], self._environment | settings)
        import numpy
        import torch

        if settings[_THREADS] != os.environ[_THREADS]:
            torch.set_num_threads(int(settings[_THREADS]))
        os.environ.update(settings)
        numpy.random.seed()
        torch.default_generator.seed()
        gc.unfreeze()
        sys.orig_argv, sys.argv = (
            [sys.executable, *arguments],
            arguments[arguments.index("-m") + 1 :],
        )
        run_module()

    def _settings(self, order: dict[str, Any]) -> dict[str, str]:
        address = self._environment["HOROVOD_GLOO_RENDEZVOUS_ADDR"]
        interface = order["interface"] or interface_towards(address)
        threads = max(1, int(usable_cores() * order["share_of_cores"] + 1e-6))
        defaults = {"NCCL_SOCKET_IFNAME": interface, _THREADS: str(threads)}
        chosen = {name: self._environment.get(name, x) for name, x in defaults.items()}
        chosen[OWN_THREADS] = str(int(_THREADS in self._environment))
        return chosen | {"HOROVOD_GLOO_IFACE": interface, CORES: str(threads)} | order["env"]


def run_module() -> None:
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


def cuda_has_started() -> bool:
    """A fork of such a process cannot use a GPU. Asking the driver does not start it."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_ERROR_NOT_INITIALIZED
