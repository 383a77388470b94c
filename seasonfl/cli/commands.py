"""Federated learning when clients' data changes over time."""

import argparse
import runpy
import shlex
import sys
from importlib.util import find_spec
from pathlib import Path

from seasonfl import __version__
from seasonfl.cli import flower_command, scripts
from seasonfl.cli.flags import (
    Parser,
    add_set_flag,
    add_settings_flags,
    add_training_flags,
    exit_on_error,
    parse_overrides,
)
from seasonfl.settings.experiment import Experiment
from seasonfl.utils.errors import InputError


def main() -> None:
    if sys.argv[1:2] == ["paper"]:
        _run_paper_command()
        return
    flags = _create_parser().parse_args()
    with exit_on_error():
        flags.action(flags)


def _create_parser() -> Parser:
    parser = Parser(prog="seasonfl", description=__doc__)
    parser.add_argument("--version", action="version", version=f"seasonfl {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(name: str, action: object, description: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=description, description=description)
        subparser.set_defaults(action=action)
        return subparser

    add_command("paper", None, "reproduce the paper, as main.py does")

    init = add_command("init", _run_init_command, "infer an experiment.toml from a data source")
    init.add_argument(
        "data", nargs="?", default="fashion-mnist", help="a built-in data set or a path"
    )
    for column in ("label", "time", "client"):
        init.add_argument(f"--{column}", metavar="COLUMN", help=f"a table's {column} column")
    add_set_flag(init)

    inspect = add_command(
        "inspect", _run_inspect_command, "show the data split by client and phase, without training"
    )
    inspect.add_argument("file", type=Path, metavar="FILE.toml")
    add_settings_flags(inspect)

    run = add_command(
        "run",
        _run_training_command,
        "train every arm (configuration) and seed; write metrics, figures and a PDF",
    )
    run.add_argument("file", type=Path, metavar="FILE.toml")
    add_training_flags(run)

    flower = add_command(
        "flower",
        _run_flower_command,
        "run one arm as a Flower federation, locally or at remote sites",
    )
    flower.add_argument("file", type=Path, metavar="FILE.toml")
    flower_command.add_flower_flags(flower)
    add_settings_flags(flower)

    predict = add_command("predict", _run_predict_command, "write a model's predictions as CSV")
    _add_model_flags(predict, "FILE.csv")
    predict.add_argument(
        "data", type=Path, nargs="+", metavar="DATA", help="tables, images, a directory or an .npz"
    )
    predict.add_argument("--future", type=Path, metavar="TABLE", help="the future covariates")
    predict.add_argument(
        "--level",
        type=float,
        default=0.9,
        help="nominal coverage of the prediction intervals (default: 0.9)",
    )
    add_set_flag(predict)

    export = add_command("export", _run_export_command, "write a model as ONNX")
    _add_model_flags(export, "FILE.onnx")

    report = add_command(
        "report", _run_report_command, "regenerate the figures and the PDF from the metrics"
    )
    report.add_argument("directory", type=Path, nargs="?", default=Path("results"), metavar="DIR")
    scripts.add_study_flag(report)
    return parser


def _add_model_flags(parser: argparse.ArgumentParser, output_name: str) -> None:
    add = parser.add_argument
    add("file", type=Path, metavar="MODEL", help="a .safetensors file from the models directory")
    add("--out", type=Path, metavar=output_name, required=True)
    add(
        "--client", metavar="NAME", help="the client whose weights to use, if they are personalized"
    )
    add("--model", metavar="FILE.py:CLASS", help="the custom network class, if the model has one")
    add(
        "--method",
        metavar="FILE.py:CLASS",
        help="the custom method class, if it has a predict hook",
    )
    add("--features", metavar="PATH", help="the pretrained extractor, if it has moved")


def _run_paper_command() -> None:
    """Run main.py, from the installed package or from the checkout."""
    package = Path(__file__).parents[1]
    script_directory = package / "scripts" if (package / "scripts").is_dir() else package.parent
    sys.path.insert(0, str(script_directory))
    sys.argv[:2] = ["seasonfl paper"]
    script = runpy.run_path(str(script_directory / "main.py"))
    sys.modules["__main__"].__doc__ = script["__doc__"]
    script["main"]()


def _run_init_command(flags: argparse.Namespace) -> None:
    from seasonfl.cli.init_command import write_experiment_file

    columns = {
        f"data.{role}": column
        for role in ("label", "time", "client")
        if (column := getattr(flags, role))
    }
    write_experiment_file(flags.data, parse_overrides(flags) | columns, Path("experiment.toml"))


def _run_inspect_command(flags: argparse.Namespace) -> None:
    from seasonfl.cli.inspection import inspect_experiment

    experiment, output_directory = _load_experiment(flags)
    inspect_experiment(
        experiment, parse_overrides(flags), flags.quick, output_directory, estimate=True
    )


def _run_training_command(flags: argparse.Namespace) -> None:
    experiment, output_directory = _load_experiment(flags)
    scripts.train_and_report(
        [experiment], flags, output_directory, f"seasonfl run {shlex.quote(flags.file.name)}"
    )


def _run_flower_command(flags: argparse.Namespace) -> None:
    flower_command.run_flower_command(flags, *_load_experiment(flags))


def _run_predict_command(flags: argparse.Namespace) -> None:
    from seasonfl.cli.model_commands import write_predictions

    write_predictions(flags)


def _run_export_command(flags: argparse.Namespace) -> None:
    if not find_spec("onnxscript"):
        raise InputError('this command needs ONNX: pip install ".[onnx]"')
    from seasonfl.cli.model_commands import write_onnx_file

    write_onnx_file(flags)


def _run_report_command(flags: argparse.Namespace) -> None:
    scripts.rebuild_report(flags.directory, flags.study)


def _load_experiment(flags: argparse.Namespace) -> tuple[Experiment, Path]:
    """Load the experiment file in `flags`, and return it with its output directory."""
    from seasonfl.results.default_directories import get_default_output_directory

    experiment = Experiment.from_file(flags.file)
    return experiment, flags.out or get_default_output_directory(
        experiment, parse_overrides(flags), flags.quick
    )
