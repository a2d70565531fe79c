"""Measures the false-alarm rate and the detection rate of `tvmbench compare`.

python -m studies.sensitivity equal compiling curve validation slow model asv [--busy]
"""

import argparse
import contextlib
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Generator, Sequence
from pathlib import Path

from studies import peer_tools, subjects
from studies.altered import create_patched_tvm
from tvmbench.checking import suite
from tvmbench.environments.installs import find_environment
from tvmbench.environments.tvm_worker import Worker
from tvmbench.measuring.case_comparison import ComparisonPlan, Scope
from tvmbench.measuring.comparison import Comparison
from tvmbench.model.case import Case
from tvmbench.model.change import MEASURES, Change, Verdict
from tvmbench.model.variant import Schedule, select_variants

type Tvms = tuple[str | None, str | None]
_BACKGROUND_LOAD = "import numpy\nx = numpy.ones(2**22)\nwhile True: numpy.sqrt(x, out=x)"
# Maps a slowdown in percent to the rounds on the base, and the extra rounds on the new side.
_ROUNDS = {0.5: (200, 1), 1: (100, 1), 2: (100, 2), 3: (100, 3)}


@contextlib.contextmanager
def open_comparison(
    tvms: Tvms, cases: Sequence[Case], measures: Sequence[str]
) -> Generator[Comparison]:
    """Start both TVMs, and yield a comparison of `cases` with `--time-all`."""
    plan = ComparisonPlan(measures=measures, scope=Scope.ALL, explain=False, anomalies=False)
    with Worker(find_environment(tvms[0])) as base, Worker(find_environment(tvms[1])) as new:
        suite.validate_setup([], base, new)
        yield Comparison((base, new), cases, select_variants(), plan)


def compare_times(tvms: Tvms, cases: Sequence[Case]) -> list[Change]:
    with open_comparison(tvms, cases, ["time"]) as comparison:
        return comparison.list_changes()


def print_verdict_counts(
    label: str, changes: Sequence[Change], expected: Verdict, name: str = "time"
) -> None:
    ratios = [change.measures[name] for change in changes]
    counts = Counter(ratio.verdict for ratio in ratios)
    verdicts = ", ".join(f"{counts[verdict]} {verdict}" for verdict in Verdict)
    measured = statistics.median([ratio.value for ratio in ratios if ratio.value] or [1])
    seconds = [ratio.seconds_spent for ratio in ratios]
    spent = f"mean {statistics.fmean(seconds):.1f} s, median {statistics.median(seconds):.1f} s"
    print(f"{label}: {verdicts}; median ratio {measured:.4f}; {spent}", flush=True)
    for change, ratio in zip(changes, ratios, strict=True):
        if ratio.verdict is not expected and ratio.value:
            print(f"  {change.case} {change.variant.id}: {ratio.verdict} at {ratio.value:.4f}")


def measure_false_alarms(repeat: int) -> None:
    cases = [case for case, _ in subjects.load_fast_subjects()]
    changes = [change for _ in range(repeat) for change in compare_times((None, None), cases)]
    for threads in (1, 2):
        selected = [change for change in changes if change.variant.threads == threads]
        print_verdict_counts(f"equal programs on {threads} thread(s)", selected, Verdict.SAME)


def measure_compile_false_alarms(repeat: int) -> None:
    cases, changes = [case for case, _ in subjects.load_fast_subjects()], list[Change]()
    for _ in range(repeat):
        with open_comparison((None, None), cases, MEASURES[1:]) as comparison:
            outcomes = [compared for _, compared in comparison.iter_outcomes()]
            changes += [change for compared in outcomes for change in compared.changes]
            if overall := comparison.summarize_compile_costs(outcomes):
                pass_names = [slower_pass.name for slower_pass in overall.slower_passes]
                verdicts = f"{overall.time.verdict}, {overall.memory.verdict}"
                print(f"overall: {verdicts}; passes: {pass_names}")
    for name in MEASURES[1:]:
        print_verdict_counts(name, changes, Verdict.SAME, name)


def measure_detection_rate(
    tvms: Tvms, selected: Sequence[subjects.Subject], rounds: tuple[int, int], repeat: int
) -> None:
    cases = [subjects.add_repeat_pass(case, *rounds) for case, _ in selected]
    changes = [change for _ in range(repeat) for change in compare_times(tvms, cases)]
    times = [change.measures["time"].base or 0 for change in changes]
    label = f"{rounds[1] / rounds[0]:.1%} on {min(times) * 1e3:.2f} to {max(times) * 1e3:.0f} ms"
    print_verdict_counts(label, changes, Verdict.SLOWER)


def run_study(study: str, tvms: Tvms, repeat: int | None, directory: Path) -> None:
    match study:
        case "equal":
            measure_false_alarms(repeat or 10)
        case "compiling":
            measure_compile_false_alarms(repeat or 2)
        case "curve":
            for percent, rounds in _ROUNDS.items():
                measure_detection_rate(
                    tvms,
                    subjects.load_repeatable_subjects(),
                    rounds,
                    repeat or (2 if percent == 1 else 1),
                )
        case "validation":
            selected = subjects.load_validation_subjects()
            measure_detection_rate(tvms, selected, _ROUNDS[1], repeat or 1)
        case "slow":
            measure_detection_rate(tvms, subjects.load_slow_subjects(), _ROUNDS[3], repeat or 2)
        case "model":
            measure_detection_rate(
                tvms, [subjects.build_resnet18(Schedule.TUNED)], (33, 1), repeat or 2
            )
        case "asv":
            peer_tools.measure_asv_sensitivity(str(tvms[1]), directory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = "equal", "compiling", "curve", "validation", "slow", "model", "asv"
    parser.add_argument("studies", nargs="+", choices=names)
    parser.add_argument("--repeat", type=int, help="how many comparisons to make")
    parser.add_argument("--busy", action="store_true", help="keep one core and the memory busy")
    options = parser.parse_args()
    patch = Path(__file__).with_name("repeated_work.py").read_text()
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        base, new = (
            create_patched_tvm(Path(name, str(n)), f"{patch}\nPOSITION = {n}") for n in range(2)
        )
        if options.busy:
            stack.callback(subprocess.Popen([sys.executable, "-c", _BACKGROUND_LOAD]).kill)
        for study in options.studies:
            run_study(study, (str(base), str(new)), options.repeat, Path(name))


if __name__ == "__main__":
    main()
