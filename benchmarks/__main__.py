"""Run the benchmarks in sequence, on JAX's default device: `python -m benchmarks [name ...]`."""

import subprocess
import sys

# `regression` is not listed, because it needs the path of a second checkout.
BENCHMARK_NAMES = (
    "sweeps",
    "calls",
    "startup",
    "sequential",
    "daisy",
    "automatic",
    "plant_tests",
    "prediction",
    "scale",
    "gaps",
    "accuracy",
    "structural",
    "rates",
    "nonlinear",
)


def main() -> None:
    failed_names = []
    for name in sys.argv[1:] or BENCHMARK_NAMES:
        print(f"\n## {name}", flush=True)
        if subprocess.call([sys.executable, "-m", f"benchmarks.{name}"]) != 0:
            failed_names.append(name)
    if failed_names:
        sys.exit(f"failed: {', '.join(failed_names)}")


if __name__ == "__main__":
    main()
