"""The levels of isolation. Each is one module that implements `Isolation`, and one entry here."""

from fumehood.supervisor.levels.isolation import Isolation
from fumehood.supervisor.levels.landlock import Landlock
from fumehood.supervisor.levels.namespaces import Namespaces

LEVELS: dict[str, type[Isolation]] = {"namespaces": Namespaces, "landlock": Landlock}
