"""The files that Gerund writes."""

from gerund.format.gem import FORMAT_VERSION, read_gem, write_gem
from gerund.format.model import CompiledModel
from gerund.wire.magic import is_gem

__all__ = ["FORMAT_VERSION", "CompiledModel", "is_gem", "read_gem", "write_gem"]
