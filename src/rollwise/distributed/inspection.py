"""What a rank can say about its device and its software, before it loads a model."""

import socket
from dataclasses import dataclass
from typing import Self

from rollwise.device import variables
from rollwise.device.accelerator import Accelerator
from rollwise.engines.vllm.standalone.rollwise_worker import Software, physical_device, software


@dataclass(frozen=True)
class DeviceReport:
    """One rank's device, as that rank sees it."""

    host: str
    identity: str  # equal for all processes on this device
    model: str
    memory: int  # in bytes
    driver: str  # the newest CUDA that it runs, or the version of Ascend's driver
    allocator: str | None  # the user's settings
    software: Software

    @classmethod
    def of(cls, accelerator: Accelerator) -> Self:
        """Describe the device of this process."""
        return cls(
            socket.gethostname(),
            physical_device(accelerator.device),
            accelerator.model_name(),
            accelerator.device_memory(),
            accelerator.driver_version(),
            variables.allocator_settings(accelerator.device.type),
            software(),
        )
