"""The `flower` command, which writes deployment bundles and may run them on this machine."""

import argparse
from importlib.util import find_spec
from pathlib import Path

from seasonfl.cli import scripts
from seasonfl.cli.flags import parse_overrides
from seasonfl.flower.hosts import add_timeout_flag
from seasonfl.settings.experiment import Experiment
from seasonfl.utils.errors import InputError


def add_flower_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--arm", help="which arm (default: the first)")
    parser.add_argument(
        "--secure",
        action=argparse.BooleanOptionalAction,
        help="mask everything with secure aggregation (SecAgg+), or nothing (default: with "
        "--sites, mask the sums, but not the per-site scores)",
    )
    parser.add_argument("--prepare", action="store_true", help="only write each host's directory")
    parser.add_argument(
        "--sites", metavar="A,B,C", help="with --prepare: the sites, which bring their own data"
    )
    parser.add_argument("--host", help="with --prepare: the server's name or IPv4 address")
    parser.add_argument("--precision", choices=["auto", "bf16", "fp32"], default="auto")
    add_timeout_flag(parser)


def run_flower_command(
    flags: argparse.Namespace, experiment: Experiment, output_directory: Path
) -> None:
    if not find_spec("flwr"):
        raise InputError('this command needs Flower: pip install ".[flower]"')
    for name in ("host", "sites"):
        if getattr(flags, name) is not None and not flags.prepare:
            raise InputError(
                f"--{name} needs --prepare; without it, every host runs on this machine"
            )
    from seasonfl.flower.bundles.manifest import ServerManifest
    from seasonfl.flower.bundles.writer import write_bundles
    from seasonfl.flower.loopback import run_on_loopback
    from seasonfl.flower.processes import LOOPBACK
    from seasonfl.report import check_report_paths
    from seasonfl.report.paper.section import PAPER_SECTION
    from seasonfl.utils.files import lock_output_directory

    sites = [] if flags.sites is None else [site.strip() for site in flags.sites.split(",")]
    with lock_output_directory(output_directory) as output:
        bundle_root = write_bundles(
            experiment,
            flags.arm,
            parse_overrides(flags),
            output_directory,
            flags.secure,
            flags.precision,
            flags.quick,
            flags.host or LOOPBACK,
            sites,
        )
        manifest = ServerManifest.from_bundle(bundle_root / "server")
        print(f"Arm {manifest.arm}, seed {manifest.seed}")
        print(f"Bundles for the server and the clients, each with its start.py: {bundle_root}")
        if sites:
            print("Give each site its own bundle. It starts with: python start.py --data PATH")
        if flags.prepare:
            return
        check_report_paths(output, [manifest.name], PAPER_SECTION)
        run_on_loopback(bundle_root, output_directory, flags.timeout)
    scripts.rebuild_report(output_directory)
