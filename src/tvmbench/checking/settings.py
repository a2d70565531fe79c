"""Parses the options for the compilation target, the pipeline and the RPC device."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tvmbench.model.errors import UsageError
from tvmbench.model.messages import DEFAULT_TIMEOUT, Rpc, Settings
from tvmbench.model.variant import Target, Variant

_KINDS = {"llvm": Target.CPU, "cuda": Target.CUDA}
_ADDRESS = re.compile(r"([^\s:/]+):(\d{1,5})(?:/([^\s/]+))?")


def read_settings(
    variants: Sequence[Variant],
    target_config: str | None,
    pipeline: str | None = None,
    rpc: str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    compile_only: bool = False,
) -> Settings:
    targets = {variant.target for variant in variants}
    target = _parse_target_config(target_config, targets) if target_config else None
    settings = Settings(target, pipeline, str(Path.cwd()), compile_only=compile_only)
    if not rpc:
        return settings
    if compile_only:
        raise UsageError("--compile-only runs no program, so it can't be combined with --rpc")
    if not (address := _ADDRESS.fullmatch(rpc)) or int(address[2]) >= 2**16:
        raise UsageError(f"--rpc must be HOST:PORT or a tracker's HOST:PORT/KEY, not {rpc!r}")
    # Expire the session before the client's timeout, since killing a client can crash the server.
    seconds = math.ceil(0.8 * timeout)
    return replace(settings, rpc=Rpc(address[1], int(address[2]), address[3], seconds))


def _parse_target_config(text: str, targets: set[Target]) -> dict[str, Any]:
    try:
        config = json.loads(text if text.lstrip().startswith("{") else Path(text).read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"--target-config must be a JSON object or a JSON file: {error}") from None
    if not isinstance(config, dict):
        raise UsageError('--target-config must be a JSON object, such as {"mcpu": "haswell"}')
    target = {"kind": "cuda" if targets == {Target.CUDA} else "llvm", **config}
    if _KINDS.get(str(target["kind"])) not in targets:
        kinds = "llvm for --target cpu, or cuda for --target cuda"
        raise UsageError(f"--target-config: its kind must be {kinds}")
    return target
