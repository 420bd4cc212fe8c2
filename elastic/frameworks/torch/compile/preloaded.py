"""What the first `torch.compile` imports, for the fork server to import ahead of its workers."""

import elastic.frameworks.torch.compile.cache  # noqa: F401
from elastic.frameworks.torch import _compat

_compat.import_compiler()
