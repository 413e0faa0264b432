"""Devices. Each driver is imported on first use."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gerund.errors import Code, GerundError
from gerund.wire.devices import parse_devices

if TYPE_CHECKING:
    from gerund.drivers.contract import Driver, DriverOptions


def usable_precision(device: str, wanted: str) -> str:
    """`wanted`, or "fp32" if the device has no instructions for it."""
    if wanted == "fp32" or parse_devices(device)[0] != "cpu":
        return "fp32"
    from gerund.drivers.cpu.machine import Machine

    return wanted if Machine.host().multiplies_bfloat16 else "fp32"


def open_driver(device: str, options: DriverOptions) -> Driver:
    kind, _ = parse_devices(device)
    if options.threads is not None and options.threads < 1:
        raise GerundError(
            Code.INVALID_ARGUMENT, f"threads must be at least 1, got {options.threads}"
        )
    if kind == "cpu":
        from gerund.drivers.cpu.driver import CpuDriver

        return CpuDriver(options)
    if kind == "emulator":
        from gerund.drivers.emulator.driver import EmulatorDriver

        return EmulatorDriver(options)
    from gerund.drivers.cuda.driver import CudaDriver

    return CudaDriver(int(device.partition(":")[2] or 0), options)
