"""The files that Gerund writes."""

from gerund.format.gem import FORMAT_VERSION, is_gem, read_gem, write_gem
from gerund.format.model import CompiledModel

__all__ = ["FORMAT_VERSION", "CompiledModel", "is_gem", "read_gem", "write_gem"]
