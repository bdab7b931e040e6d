"""A corpus that every Python has: its language reference and the standard library's source."""

import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

from fleetx.common.hashing import key_of


def builtin_documents() -> list[str]:
    named = dict(topics)
    for path in Path(sysconfig.get_path("stdlib")).glob("*.py"):
        if not path.name.startswith(("_sysconfigdata", "sitecustomize")):  # these vary by machine
            named[path.name] = path.read_text("utf-8", errors="replace")
    # Mixed, so that any split has both prose and code. Some topics repeat under two names.
    return list(dict.fromkeys(named[name] for name in sorted(named, key=key_of)))
