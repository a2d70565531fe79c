"""Search for false alarms: check random graphs, and print each one that does not pass.

    python -m studies.false_alarms [NUMBER OF GRAPHS [FIRST SEED]]

Of every ten graphs, six come from the fuzzer, two are deep chains, and two are long reductions.
Each is compiled with fusion under `stock` and under `tuned`, and run on two threads.
"""

import math
import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tabulate import tabulate

from tvmbench.authoring.case_serializer import format_toml, serialize_case
from tvmbench.authoring.fuzz.random_graphs import generate_case
from tvmbench.case.load import load_table
from tvmbench.checking.case_run import CaseRun
from tvmbench.environments.installs import find_environment
from tvmbench.environments.tvm_worker import Worker
from tvmbench.machine.description import count_cores
from tvmbench.model.case import Case
from tvmbench.model.result import Status
from tvmbench.model.variant import select_variants
from tvmbench.report.terminal import format_failure

# x and y have the shape [rows, n]. g and b have the shape [n].
_REDUCTIONS = (
    "sum(x)",
    "sum(x, 1)",
    "sum(permute_dims(x), 0)",
    "mean(x, 1)",
    "mean(square(subtract(x, y)))",
    "sqrt(sum(multiply(x, x), 1))",
    "variance(add(x, y), 1)",
    "cumsum(x, 1)",
    "matmul(x, permute_dims(y))",
    "einsum([x, y], 'ij,ij->i')",
    "nn.softmax(x)",
    "nn.log_softmax(x)",
    "nn.rms_norm(x, g)",
    "nn.layer_norm(x, g, b, -1)",
    "nn.adaptive_avg_pool2d(reshape(x, [1, rows, 8, -1]), 1)",
    "nn.conv2d(reshape(x, [rows, -1, 2, 2]), reshape(g, [1, -1, 2, 2]))",
)
_EPILOGUES = "{}", "{}", "negative({})", "log(add(abs({}), const(1, 'float32')))"
_STEPS = (
    *(f"{name}({{h}})" for name in ("tanh", "sigmoid", "erf", "sin", "atan", "nn.gelu", "nn.silu")),
    "tanh(add({h}, x))",
    "add({h}, sin({previous}))",
    "multiply({h}, sigmoid({previous}))",
    "subtract({h}, mean({h}, 1, True))",
    "multiply(nn.softmax({h}), const(4, 'float32'))",
    "nn.layer_norm(add({h}, x), g, b, -1)",
    "add(x, nn.relu(matmul({h}, w)))",
    "maximum({h}, negative({previous}))",
)


def _load_case(seed: int, body: dict[str, Any]) -> Case:
    return load_table(Path("study.toml"), f"seed{seed}", body | {"expect": {"copy_kernels": ">=0"}})


def generate_long_reduction(seed: int) -> Case:
    """Generate a reduction of 1e3 to 4e6 terms, which may all have one sign or be equal."""
    rng = random.Random(seed)
    rows = rng.randint(1, 4)
    n = 8 * round(math.exp(rng.uniform(math.log(1e3), math.log(4e6 / rows))) / 8)

    def generate_tensor(shape: list[int]) -> dict[str, Any]:
        level = round(rng.uniform(0.05, 1), 2)
        bounds = rng.choice([None, [0, level], [level, level], [level, 2 * level]])
        return {"type": f"float32{shape}"} | ({"range": bounds} if bounds else {})

    graph = rng.choice(_EPILOGUES).format(rng.choice(_REDUCTIONS).replace("rows", str(rows)))
    inputs = {"x": generate_tensor([rows, n]), "y": generate_tensor([rows, n])}
    weights = {"g": generate_tensor([n]), "b": generate_tensor([n])}
    return _load_case(seed, {"inputs": inputs, "weights": weights, "graph": graph})


def generate_deep_chain(seed: int) -> Case:
    """Generate a chain of 10 to 40 steps, each of which uses the previous step's result."""
    rng, names, lines = random.Random(seed), ["x"], []
    rows, n = rng.choice([1, 3, 8]), rng.choice([16, 37, 64, 256])
    for step_index in range(rng.randint(10, 40)):
        step = rng.choice(_STEPS).format(h=names[-1], previous=rng.choice(names))
        lines.append(f"h{step_index} = {step}")
        names.append(f"h{step_index}")
    weight_bound = n**-0.5
    weights = {
        "g": f"float32[{n}]",
        "b": f"float32[{n}]",
        "w": {"type": f"float32[{n}, {n}]", "range": [-weight_bound, weight_bound]},
    }
    graph = "\n".join([*lines, names[-1]])
    return _load_case(
        seed, {"inputs": {"x": f"float32[{rows}, {n}]"}, "weights": weights, "graph": graph}
    )


def generate_fuzzer_graph(seed: int) -> Case:
    return generate_case(seed, max_operators=12)


_FAMILIES = (
    *[generate_fuzzer_graph] * 6,
    generate_deep_chain,
    generate_deep_chain,
    generate_long_reduction,
    generate_long_reduction,
)


def run_study(seeds: range) -> Counter[tuple[str, Status]]:
    """Count the graphs by family and status, using the first variant that does not pass."""
    threads = [min(count_cores(), 2)]
    variants = select_variants(fusion=["on"], schedule=["stock", "tuned"], threads=threads)

    def check(seed: int) -> tuple[str, Status]:
        family = _FAMILIES[seed % len(_FAMILIES)]
        with CaseRun(worker, case := family(seed)) as run:
            for result in map(run.check, variants):
                if result.status is not Status.PASS:
                    text = format_toml({f"seed{seed}": serialize_case(case)})
                    print(format_failure(result, None), text, sep="\n", flush=True)
                    break
        return family.__name__, result.status

    with Worker(find_environment(None)) as worker, ThreadPoolExecutor(count_cores() + 1) as pool:
        return Counter(pool.map(check, seeds))


if __name__ == "__main__":
    count, first = (*map(int, sys.argv[1:]), *(3000, 0)[len(sys.argv) - 1 :])
    counts = run_study(range(first, first + count))
    rows = [(family, status, number) for (family, status), number in sorted(counts.items())]
    print(tabulate(rows, ["family", "status", "graphs"]))
