"""Compare seasonfl's speed with other tools. docs/performance.md describes each benchmark."""

import argparse
from pathlib import Path

from benchmarks import cnn, commands, small
from seasonfl.utils.hardware import detect_hardware

BENCHMARKS = {
    "mlp": small.benchmark_mlp,
    "replay": small.benchmark_replay,
    "own": small.benchmark_user_code,
    "periods": commands.benchmark_period_scaling,
    "start": commands.benchmark_small_run,
    "cnn": cnn.benchmark_cnn,
    "networks": cnn.benchmark_networks,
    "table": commands.benchmark_large_table,
    "clients": commands.benchmark_client_scaling,
    "memory": commands.benchmark_closed_form_memory,
    "accounting": commands.benchmark_accounting,
}
GPU_BENCHMARKS = ["cnn", "networks"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rows", nargs="+", choices=BENCHMARKS, help="default: all; with a GPU, cnn and networks"
    )
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--paper", type=Path, metavar="DIR", help="for cnn: time main.py into DIR")
    parser.add_argument("--before", type=Path, metavar="DIR", help="for own: an older checkout")
    parser.add_argument("--no-torch-compile", action="store_true", help="for mlp: saves minutes")
    flags = parser.parse_args()
    print(detect_hardware(flags.device).name)
    for name in flags.rows or (BENCHMARKS if flags.device == "cpu" else GPU_BENCHMARKS):
        print(f"\n{name}: {BENCHMARKS[name].__doc__}", flush=True)
        BENCHMARKS[name](flags)


if __name__ == "__main__":
    main()
