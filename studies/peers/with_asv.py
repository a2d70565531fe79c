"""Benchmarks that run in two interleaved rounds, as in `asv continuous`."""

from studies.ordinary import compile_variant, make_callable
from studies.peer_tools import LEVELS, SECONDS_PER_SIDE
from studies.subjects import add_repeat_pass, load_repeatable_subjects

SUBJECTS = load_repeatable_subjects()


class Plain:
    params = [list(range(len(LEVELS))), list(range(len(SUBJECTS)))]  # noqa: RUF012
    rounds = 2
    warmup_time = 0.05
    repeat = (1, 1000, SECONDS_PER_SIDE / rounds)

    def setup(self, level: int, index: int) -> None:
        if not hasattr(self, "call"):  # ASV calls `setup` before each sample
            case, variant = SUBJECTS[index]
            program = compile_variant(add_repeat_pass(case, 100, LEVELS[level]), variant)
            self.call = make_callable(program, case, variant)

    def time_call(self, level: int, index: int) -> None:
        self.call()
