"""`tvmbench init`."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer

from tvmbench.cli.command_registry import print_lines, register_command
from tvmbench.model.errors import Exit, UsageError
from tvmbench.storage import files

_EXAMPLE_CASE = """\
[dense_softmax]
about = "A classifier's last layer. Its bias must be fused into its product."
params = [{ batch = 1 }, { batch = 16 }]
inputs.x = "float32[batch, 64]"
weights.w = "float32[64, 10]"
weights.bias = "float32[10]"
graph = "nn.softmax(add(matmul(x, w), bias))"
expect = [{ fusion = "on", kernels = 2 }]
"""
_CLONE_SUITE = '''\
"""The bundled cases and those in `cases/`, as ASV benchmarks."""

from pathlib import Path

from tvmbench.asv.tracking import benchmarks_for
from tvmbench.case.load import bundled_cases

globals().update(benchmarks_for([bundled_cases(), Path(__file__).parents[1] / "cases"]))
'''
_PYTEST_FILES = (
    "pytest.ini",
    ".pytest.ini",
    "pytest.toml",
    "pyproject.toml",
    "tox.ini",
    "setup.cfg",
)


def _find_clone(directory: Path, repo: Path | None, build: str | None) -> Path | None:
    """Return the clone of TVM whose commits ASV benchmarks, or None for the releases."""
    clone = repo or directory
    if (clone / ".git").exists() and (clone / "python/tvm/__init__.py").is_file():
        return clone
    if repo:
        raise UsageError(f"--repo {repo} is not a git clone of TVM: it needs .git and python/tvm")
    if build:
        raise UsageError("--build needs --repo")
    return None


@register_command("init")
def init(
    directory: Annotated[Path, typer.Argument(help="Your repository.", file_okay=False)] = Path(),
    repo: Annotated[
        Path | None,
        typer.Option(
            help="A clone of TVM, whose commits ASV benchmarks with the bundled cases. "
            "Default: the repository itself, if it is a clone of TVM.",
            exists=True,
            file_okay=False,
        ),
    ] = None,
    build: Annotated[
        str | None, typer.Option(help="A shell command that builds a checkout of a commit.")
    ] = None,
) -> Exit:
    """Add an example case and the configuration for pytest and ASV to a repository."""
    from tvmbench.case.load import bundled_cases

    # Use other names if the repository already has benchmarks or an ASV configuration.
    benchmarks = "tvm_benchmarks" if (directory / "benchmarks").exists() else "benchmarks"
    asv_file = "asv.tvm.json" if (directory / "asv.conf.json").exists() else "asv.conf.json"
    template_directory, clone = bundled_cases().parent, _find_clone(directory, repo, build)
    template = template_directory / ("asv.clone.json" if clone else "asv.conf.json")
    configuration = json.loads(template.read_bytes()) | {
        "benchmark_dir": benchmarks,
        "results_dir": ".asv/tvm-results",
    }
    if clone:
        configuration["repo"] = os.path.relpath(clone.resolve(), directory.resolve())
        configuration["tvmbench"]["build"] = build
    texts = {
        "cases/example.toml": _EXAMPLE_CASE,
        f"{benchmarks}/__init__.py": "",
        f"{benchmarks}/suite.py": _CLONE_SUITE
        if clone
        else (template_directory / "benchmarks/suite.py").read_text(),
        asv_file: json.dumps(configuration, indent=4) + "\n",
    }
    # A new pytest.ini would take precedence over the repository's pytest configuration.
    if not any(
        file.exists() and ("pytest" in file.name or b"pytest" in file.read_bytes())
        for file in map(directory.joinpath, _PYTEST_FILES)
    ):
        texts["pytest.ini"] = "[pytest]\ntvmbench_cases = cases\n"
    files.check_new_paths(*(directory / file for file in texts), remedy="init overwrites nothing")
    for file, text in texts.items():
        files.write_text(directory / file, text)
        print(f"wrote {directory / file}")
    asv_command = "asv run NEW" if clone else "asv run"
    if asv_file != "asv.conf.json":
        asv_command += f" --config {asv_file}"
    print_lines("next:", "  tvmbench run cases", "  pytest cases", f"  {asv_command}")
    if clone and not build:
        print(
            f"For commits that are not releases, set tvmbench.build or tvmbench.wheels "
            f"in {asv_file}."
        )
    return Exit.OK
