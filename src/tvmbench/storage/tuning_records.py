"""Stores tuning records, separately for each machine, target and version of the rules."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from tvmbench.machine.description import describe_machine
from tvmbench.model.errors import UsageError
from tvmbench.model.messages import Settings
from tvmbench.model.variant import Target
from tvmbench.storage.cache import get_cache_directory, lock_entry, write_entry
from tvmbench.storage.files import write_text
from tvmbench.storage.rules_version import get_rules_version

_FORMAT_1_RULES = "e86e60e9b099909c"
"""The rules version in the file key of legacy (format 1) records, shared by all targets."""
_FORMAT_1_SUCCESSORS = {Target.CPU: "28fa51e6d355ac78", Target.CUDA: "6fa39a6a54e784be"}
"""For each target, the only rules version to which format 1 records are migrated."""


def compute_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def get_records_path(settings: Settings, target: Target, gpu: str | None) -> Path:
    """Return the path of this machine's records, after migrating any valid ones of format 1."""
    machine, rpc = describe_machine(), settings.rpc and str(settings.rpc)
    processor = machine["cpu"], machine["arch"], machine["cores"]

    def get_path(rules: str) -> Path:
        key = [*processor, settings.target, rules, rpc, gpu or target]
        return get_cache_directory() / f"tuning-{compute_digest(key)}.json"

    version = get_rules_version(target)
    file, format_1_file = get_path(version), get_path(_FORMAT_1_RULES)
    if version == _FORMAT_1_SUCCESSORS[target] and format_1_file.exists() and not file.exists():
        write_entry(file, format_1_file.read_text("utf-8"))  # does nothing in a read-only cache
        return file if file.exists() else format_1_file
    return file


def load_records(file: Path) -> Mapping[str, Mapping[str, str]]:
    if not file.exists():
        raise UsageError(
            "no tuning records for this machine, target and rules version: run tvmbench tune"
        )
    return dict(json.loads(file.read_bytes()))


def save_records(file: Path, case: str, choices: Mapping[str, str]) -> None:
    """Save `choices`, the best option of each tuning decision, under the case digest `case`."""
    with lock_entry(file):
        records = json.loads(file.read_bytes()) if file.exists() else {}
        write_text(file, json.dumps({**records, case: choices}, indent=1) + "\n")
