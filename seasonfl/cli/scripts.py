"""Entry points of the top-level scripts and the studies."""

import argparse
import atexit
import gc
import sys
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from seasonfl.cli.flags import (
    Parser,
    add_settings_flags,
    add_training_flags,
    exit_on_error,
    format_rerun_command,
    parse_overrides,
)
from seasonfl.settings.experiment import Experiment
from seasonfl.settings.layers import flatten


def run_script(*experiments: Experiment, studies: Sequence[Experiment] = ()) -> None:
    """Run `experiments` with the common command-line flags. `--all` adds `studies`."""
    parser = Parser(prog=_get_program_name(), description=sys.modules["__main__"].__doc__)
    add_training_flags(parser)
    if studies:
        parser.add_argument("--all", action="store_true", help="also run every study")
    needing_data = {
        experiment.name: experiment
        for experiment in [*experiments, *studies]
        if experiment.data_hint
    }
    for name, experiment in needing_data.items():
        parser.add_argument(
            f"--{name}", type=Path, metavar="PATH", help=f"data for: {experiment.title}"
        )
    flags = parser.parse_args()
    with exit_on_error():
        for name, experiment in needing_data.items():
            if path := getattr(flags, name):
                # A callable source generates its data from the file at `path`.
                source = flatten(experiment.settings).get("data.source")
                experiment.settings["data.source"] = (
                    partial(source, path=path) if callable(source) else path
                )
                experiment.directory = Path()
        selected = [*experiments, *(studies if getattr(flags, "all", False) else [])]
        has_several_sources = sum(bool(experiment.data_hint) for experiment in selected) > 1
        optional = [
            experiment
            for name, experiment in needing_data.items()
            if has_several_sources and not getattr(flags, name)
        ]
        path_arguments = "".join(f" --{name} PATH" for name in needing_data if getattr(flags, name))
        train_and_report(
            selected,
            flags,
            _resolve_output_directory(flags),
            parser.prog + path_arguments,
            optional,
            prints_estimate=not flags.scheduler,
        )


def split_script(experiment: Experiment) -> None:
    """Write the shards of `experiment`, and print its split by client and phase."""
    parser = Parser(prog=_get_program_name(), description=sys.modules["__main__"].__doc__)
    add_training_flags(parser)  # so that one command line serves the splitter and the cases
    flags = parser.parse_args()
    with exit_on_error():
        from seasonfl.cli.inspection import inspect_experiment

        inspect_experiment(
            experiment,
            parse_overrides(flags),
            flags.quick,
            _resolve_output_directory(flags),
            estimate=False,
            plot=not flags.no_report,
        )


def report_script() -> None:
    """Generate the figures and the PDF from the existing metrics files."""
    parser = Parser(prog=_get_program_name(), description=sys.modules["__main__"].__doc__)
    add_settings_flags(parser)
    add_study_flag(parser)
    flags = parser.parse_args()
    with exit_on_error():
        rebuild_report(_resolve_output_directory(flags), flags.study)


def add_study_flag(parser: argparse.ArgumentParser) -> None:
    help_text = "write the full report on one study or experiment, as report-NAME.pdf"
    parser.add_argument("--study", metavar="NAME", help=help_text)


def train_and_report(
    experiments: list[Experiment],
    flags: argparse.Namespace,
    output_directory: Path,
    program: str,
    optional: Collection[Experiment] = (),
    prints_estimate: bool = False,
) -> None:
    """Run `experiments`, print their results and write the report, then raise any run's error."""
    _reduce_gc_frequency()
    from seasonfl.report import check_report_paths
    from seasonfl.report.tables.metrics import format_result
    from seasonfl.runner.pipeline import RunOptions, run_experiments
    from seasonfl.utils.errors import MissingData

    options = RunOptions(
        output_directory,
        parse_overrides(flags),
        flags.workers,
        flags.device,
        flags.precision,
        flags.quick,
        flags.fresh,
        flags.scheduler,
        format_rerun_command(program, flags),
        tensorboard=flags.tensorboard,
    )
    if prints_estimate:
        from seasonfl.cli.estimate import print_estimate

        options = replace(options, on_start=print_estimate)
    if not flags.no_report:
        from seasonfl.report.paper.section import PAPER_SECTION

        options = replace(options, check_outputs=partial(check_report_paths, section=PAPER_SECTION))
    results, error = run_experiments(experiments, options, optional)
    if not results:
        raise MissingData("no experiment ran, because no data was found")
    for saved in results.values():
        print(f"\n{format_result(saved.result)}")
    if skipped := [experiment.name for experiment in experiments if experiment not in results]:
        print(f"\nSkipped for lack of data: {', '.join(skipped)}")
    print(f"\nMetrics: {output_directory / 'metrics'}")
    if not flags.no_report:
        rebuild_report(output_directory)
    if error:
        raise error


def rebuild_report(output_directory: Path, study: str | None = None) -> None:
    """Write the figures and the PDF for `output_directory`, or for one `study` in it."""
    _reduce_gc_frequency()
    from seasonfl.report import make_report
    from seasonfl.report.paper.section import PAPER_SECTION
    from seasonfl.results.store import read_all_results
    from seasonfl.utils.files import lock_output_directory

    read_all_results(output_directory)  # before the lock, which would create the directory
    with lock_output_directory(output_directory):
        print(f"Report: {make_report(output_directory, PAPER_SECTION, study)}")


def _reduce_gc_frequency() -> None:
    """Raise the GC threshold. Scanning torch and matplotlib objects is a fifth of a small run."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


def _resolve_output_directory(flags: argparse.Namespace) -> Path:
    from seasonfl.results.default_directories import RESULTS_DIRECTORY, get_variant_subdirectory

    return flags.out or RESULTS_DIRECTORY / get_variant_subdirectory(
        parse_overrides(flags), flags.quick
    )


def _get_program_name() -> str:
    """Return the command that started this script, for usage text and the report."""
    if sys.argv[0] == "seasonfl paper":
        return sys.argv[0]
    module_spec = sys.modules["__main__"].__spec__
    return f"python -m {module_spec.name}" if module_spec else f"python {Path(sys.argv[0]).name}"
