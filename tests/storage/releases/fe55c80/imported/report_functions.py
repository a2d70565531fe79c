"""The functions that the cases in report.toml name. They run report_code.py under each TVM.

An event is a line of that file, and the number of calls of TVM that the line had made before.
"""

from pathlib import Path

from tvmbench.worker.capture import replay

CODE = Path(__file__).with_name('report_code.py')


def main_passes():
    return replay.passes_at(CODE, (26, 1))


def main():
    return replay.module_at(CODE, (26, 1), 'main')
