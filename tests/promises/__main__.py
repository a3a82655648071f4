import json
import tempfile
from pathlib import Path

from tests.promises import (
    CASES,
    FORMAT,
    INTERFACE,
    WHOLE_MANIFEST,
    convert,
    format_digests,
    interface,
)

pinned = json.loads(FORMAT.read_text())
with tempfile.TemporaryDirectory() as scratch:
    for case in CASES:
        _, out = convert(case, Path(scratch, case))
        pinned["digests"].setdefault(case, format_digests(out))
        if case == WHOLE_MANIFEST:
            pinned.setdefault("manifest", json.loads((out / "moeconv.json").read_text()))
    promised = json.loads(INTERFACE.read_text())
    for owner, lines in interface(Path(scratch)).items():
        promised[owner] = list(dict.fromkeys([*promised.get(owner, []), *lines]))
for path, document in ((FORMAT, pinned), (INTERFACE, promised)):
    path.write_text(json.dumps(document, indent=1) + "\n")
