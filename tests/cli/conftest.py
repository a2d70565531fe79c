import contextlib

import pytest
from support.cli import InProcessCli


@pytest.fixture(scope="module")
def run_cli(worker, faulty_tvm):
    with contextlib.closing(InProcessCli(worker, faulty_tvm)) as cli:
        yield cli
