"""Time zones and botocore's models, for a broker that has no files: the supervisor reads them."""

import sys

from fumehood.broker.supervisor import Supervisor
from fumehood.ipc.gateway import control
from fumehood.policy import hours


class Models:
    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor = supervisor

    def is_installed(self) -> bool:
        return True

    def list_folders(self, path: str) -> list[str]:
        names: list[str] = self.supervisor.call(control.ListModels(path), list[str])
        return names

    def read_data(self, path: str, most: int) -> bytes:
        data: bytes = self.supervisor.call(control.ReadModel(path, most), bytes)
        return data


def read_through(supervisor: Supervisor) -> None:
    hours.read_zone = lambda name: supervisor.call(control.ReadZone(name), bytes)
    if models := sys.modules.get("fumehood.policy.protocols.aws.models"):
        models.files = Models(supervisor)  # type: ignore[attr-defined]
