"""The versions of this project's passes, which key ASV histories and tuning records.

`rules_versions.json` stores each version with fingerprints of the IR that it generates, and
`tests/tuned/test_rules_version.py` checks those fingerprints. See docs/contributing.md.
"""

import json
from pathlib import Path

VERSIONS_FILE = Path(__file__).with_name("rules_versions.json")
PASS_LISTS = "pass_lists"
"""The key of the pass lists in `VERSIONS_FILE`. The other keys are targets."""


def get_rules_version(target: str) -> str:
    """Return the version of the `tuned` pipeline for `target`."""
    return str(json.loads(VERSIONS_FILE.read_bytes())[target]["version"])


def get_pass_lists_version() -> str:
    """Return the version of the pass lists that define fusion `off` and the schedule `dlight`."""
    return get_rules_version(PASS_LISTS)
