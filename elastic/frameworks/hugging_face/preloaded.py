"""What `elastic.attach` imports on first use, for the fork server to import ahead of workers."""

import elastic.frameworks.hugging_face.attach
import elastic.frameworks.hugging_face.attached  # noqa: F401
