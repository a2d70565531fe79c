"""Creates git repositories in which each commit builds a patched copy of the installed TVM."""

import subprocess
import sys

from support import ROOT

BUILD = f"PYTHONPATH={ROOT} {sys.executable} -m studies.altered patch.py"
UNCHANGED = "# nothing\n"
UNBUILDABLE = None
UNIMPORTABLE = "raise ImportError('incomplete refactoring')\n"


def _make_relu_patch(body):
    return f"""
from tvm import te, topi
from tvm.ir import register_op_attr
@register_op_attr("relax.nn.relu", "FLegalize", level=11)
def _(builder, call):
    x = call.args[0]
    return {body}
"""


WRONG_VALUES = _make_relu_patch("builder.call_te(topi.abs, x, primfunc_name_hint='relu')")
UNFUSED = _make_relu_patch(
    "builder.call_te(topi.nn.relu, x, primfunc_name_hint='relu', primfunc_attrs={'op_pattern': 8})"
)
# The sine term costs time, but is too small to change the values.
SLOW = _make_relu_patch(
    "builder.call_te(lambda t: te.compute(t.shape, lambda *i: te.max(t[i], 0.0)"
    " * (1.0 + 1e-20 * te.sin(t[i]))), x, primfunc_name_hint='relu')"
)


def run_git(directory, *arguments):
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    command = ["git", "-C", directory, *identity, *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def make_history(directory, patches):
    """Create a repository with a commit for each of `patches`, and return the commit hashes."""
    directory.mkdir()
    run_git(directory, "init")
    commits = []
    for number, patch in enumerate(patches):
        (directory / "patch.py").unlink(missing_ok=True)
        if patch is not UNBUILDABLE:
            (directory / "patch.py").write_text(patch)
        run_git(directory, "add", "--all")
        run_git(directory, "commit", "--allow-empty", "-m", f"Step {number}")
        commits.append(run_git(directory, "rev-parse", "HEAD"))
    return commits


def make_repeat_patch(repeat_count):
    """Return a patch that runs the body of every kernel `repeat_count` times."""
    return f"{(ROOT / 'studies/repeated_work.py').read_text()}\nTIMES = {repeat_count}\n"
