"""Find the bundled cases that are slower under `tuned` than `stock`, or slower on two threads."""

import sys
from dataclasses import replace
from pathlib import Path

from tvmbench.analysis.sequential_test import confirm_ratio_above
from tvmbench.case.load import load_cases
from tvmbench.checking.case_run import CaseRun
from tvmbench.environments.installs import find_environment
from tvmbench.environments.tvm_worker import Worker
from tvmbench.measuring.paired_timing import ProgramPair, Side
from tvmbench.model.variant import Schedule, select_variants

LIMIT = 1.05


def main(id_filters: list[str]) -> None:
    """Compare the cases whose id contains one of `id_filters`, or all if it is empty."""
    one_thread, two_threads = select_variants(fusion=["on"], schedule=["tuned"], threads=[1, 2])
    stock = replace(one_thread, schedule=Schedule.STOCK)
    comparison_count = 0
    with Worker(find_environment(None)) as worker:
        for case in load_cases([Path("cases")]):
            if "large" in case.tags or (
                id_filters and not any(id_filter in case.id for id_filter in id_filters)
            ):
                continue
            with CaseRun(worker, case) as run:
                variants = case.filter_variants([stock, one_thread, two_threads])
                passing_variants = {
                    variant for variant in variants if run.check(variant).status == "pass"
                }
                for base, new in ((stock, one_thread), (one_thread, two_threads)):
                    if {base, new} <= passing_variants:
                        comparison_count += 1
                        if ratio := confirm_ratio_above(
                            ProgramPair(Side(run, base), Side(run, new)).sample, LIMIT
                        ):
                            before, after = (1e6 * seconds for seconds in ratio.pairs[0])
                            print(f"{case.id}: {base} {before:.2f} us, {new} {after:.2f} us")
    print(f"{comparison_count} comparisons")


if __name__ == "__main__":
    main(sys.argv[1:])
