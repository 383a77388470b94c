"""Assembly of the PDF: a few experiments in full, or many studies in summary."""

import json
import re
import shlex
import statistics
from pathlib import Path

from seasonfl.report import Section, get_pdf_name
from seasonfl.report.arms import (
    get_evaluation_split,
    get_first_arm,
    group_by_scenario,
    has_forward_scores,
    select_candidates,
)
from seasonfl.report.duplicates import share_duplicate_runs
from seasonfl.report.figures.fonts import describe_missing_fonts
from seasonfl.report.figures.style import assign_styles, use_figure_style
from seasonfl.report.pdf.builder import PdfBuilder
from seasonfl.report.pdf.experiment import create_tables, write_experiment
from seasonfl.report.pdf.study_summary import write_study_summary
from seasonfl.report.scale import Scale
from seasonfl.report.studies import (
    MAX_DETAILED_EXPERIMENTS,
    Results,
    group_by_study,
    split_into_series,
)
from seasonfl.report.text.failures import list_failures, summarize_failures
from seasonfl.report.text.formatting import format_count, format_list
from seasonfl.report.text.labels import quote_label
from seasonfl.results.experiment_result import ExperimentResult
from seasonfl.results.store import read_all_results
from seasonfl.utils.errors import create_unknown_name_error
from seasonfl.utils.files import OutputDirectory

_FASHION_MNIST = (
    "Xiao, Rasul and Vollgraf 2017. Fashion-MNIST: a Novel Image Dataset for Benchmarking Machine "
    "Learning Algorithms. arXiv 1708.07747."
)
_ROLE = r"[A-Z][a-z ]+: "
_AUTHORS_YEAR_TITLE = r"[A-Z][\w, ]*?(?: et al\.)? \d{4}\. \S+ \S+ \S"
_REFERENCE_START = re.compile(rf"(?:^|(?<=[.;]) )(?:{_ROLE})?(?={_AUTHORS_YEAR_TITLE})")


def write_report(
    output_directory: OutputDirectory, section: Section | None, study: str | None
) -> Path:
    results = read_all_results(output_directory.path)
    for file in sorted(output_directory.path.glob("metrics/*.json")):
        if file.stem not in results:
            print(f"The report skips {file}, which is not a metrics file of seasonfl.")
    if study is None:
        results = share_duplicate_runs(results)
    finished = _select_finished(results)
    cases = {name: results[name] for name in results if section and name in section.experiments}
    finished_cases = _select_finished(cases)
    others = {name: result for name, result in finished.items() if name not in finished_cases}
    studies = group_by_study(others)
    case_arm_names = [name for result in finished_cases.values() for name in result.arms]
    builder = PdfBuilder(
        output_directory,
        assign_styles([case_arm_names, *(list(result.arms) for result in others.values())]),
    )
    all_text = json.dumps([result.model_dump() for result in results.values()], ensure_ascii=False)
    with use_figure_style(all_text):
        if study is not None:
            choices = {name: {name: result} for name, result in results.items()}
            choices |= group_by_study(results)
            if study not in choices:
                raise create_unknown_name_error("study", study, choices)
            results = choices[study]
            title = _write_full_report(builder, _select_finished(results))
        elif section and finished_cases:
            title = section.title
            builder.add_heading(title, 0)
            if others:
                section.write_overview(builder, finished)
                builder.add_contents()
            section.write_body(builder, cases, bool(others))
            _write_study_summaries(builder, studies, finished_cases)
        elif len(studies) == 1 or len(others) <= MAX_DETAILED_EXPERIMENTS:
            title = _write_full_report(builder, others)
        else:
            title = "Experiments"
            builder.add_heading(title, 0)
            builder.add_contents()
            _write_study_summaries(builder, studies, finished_cases)
        warnings = summarize_failures(results.values()) + describe_missing_fonts(all_text)
        builder.add_title_notice(warnings, list_failures(results.values()))
        if references := _collect_references(results):
            builder.add_heading("References", 2, min_height=50)
            builder.add_small_print(references)
        return builder.save_pdf(title, get_pdf_name(study), prune=study is None)


def _select_finished(results: Results) -> Results:
    """Select the experiments in which at least one arm finished."""
    return {name: result for name, result in results.items() if result.arms}


def _write_full_report(builder: PdfBuilder, results: Results) -> str:
    """Write the full report on each of `results`, and return the document's title."""
    if not results:
        title = "No method finished"
        builder.add_heading(title, 0)
        return title
    if len(results) == 1:
        [(name, result)] = results.items()
        write_experiment(builder, name, result, level=0)
        return result.title
    study, *others = group_by_study(results)
    title = "Experiments" if others else f"The study “{study}”"
    builder.add_heading(title, 0)
    for name in sorted(results):
        write_experiment(builder, name, results[name], level=1)
    return title


def _write_study_summaries(
    builder: PdfBuilder, studies: dict[str, Results], cases: Results
) -> None:
    """Write a summary of each study.

    Studies that resemble `cases` come first, ordered by their number of seeds and methods.
    """
    case_configs = [get_first_arm(result.arms).config for result in cases.values()]

    def get_sort_key(name: str) -> list[int]:
        arms = studies[name][split_into_series(name, studies[name])[0].primary_name].arms
        config = get_first_arm(arms).config
        return [
            has_forward_scores(arms),
            all(config.data.source != case_config.data.source for case_config in case_configs),
            len(group_by_scenario(select_candidates(arms))) > 1,
            -statistics.median_low(len(arm.runs) for arm in arms.values()),
            -len({arm.config.method.name for arm in arms.values()}),
            all(config.model.name != case_config.model.name for case_config in case_configs),
        ]

    command = f"seasonfl report {_format_relative_path(builder.output_directory.path)}"
    lines = []
    for name in sorted(studies, key=get_sort_key):
        for experiment, result in studies[name].items():
            for table in create_tables(result).values():
                builder.export_table(table, f"{experiment}_")
        if all(_is_auxiliary(result, cases) for result in studies[name].values()):
            lines += [_summarize_in_one_line(*pair) for pair in studies[name].items()]
        else:
            write_study_summary(
                builder, name, studies[name], f"{command} --study {shlex.quote(name)}"
            )
    if studies:
        builder.start_page()
    if lines:
        builder.add_heading("Tuning and checks", 2)
        builder.add_bullets(lines)
        builder.add_commands(
            "For a full report, give the name in parentheses:", [f"{command} --study NAME"]
        )


def _format_relative_path(directory: Path) -> str:
    """Format `directory` relative to the working directory, so the PDF has no absolute path."""
    directory = directory.resolve()
    working_directory = Path.cwd().resolve()
    if not directory.is_relative_to(working_directory):
        return "DIR"
    return shlex.quote(directory.relative_to(working_directory).as_posix())


def _is_auxiliary(result: ExperimentResult, cases: Results) -> bool:
    """Return True if `result` is a tuning experiment or a variant of one of `cases`."""
    return get_evaluation_split(result.arms) == "validation" or result.study in cases


def _summarize_in_one_line(name: str, result: ExperimentResult) -> str:
    arms = result.arms.values()
    scale = Scale.from_arms(result.arms)
    if get_evaluation_split(result.arms) == "validation":
        trials = format_count(sum(len(arm.sweep) or 1 for arm in arms), "trial")
        return f"{result.title} ({name}): {trials}, evaluated on validation data."
    finals = [
        f"{quote_label(arm.label)} reaches {scale.format_value(arm.summary.final)}" for arm in arms
    ]
    return f"{result.title} ({name}): {format_list(finals)}."


def _collect_references(results: Results) -> list[str]:
    arms = [arm for result in results.values() for arm in result.arms.values()]
    citations = {
        reference for arm in arms for text in arm.citations for reference in split_citation(text)
    }
    if any(arm.config.data.source == "fashion-mnist" for arm in arms):
        citations.add(_FASHION_MNIST)
    return sorted(citations)


def split_citation(citation: str) -> list[str]:
    """Split `citation` into references of the form "Authors Year. Title.", dropping role prefixes.

    A citation in any other form is returned whole.
    """
    if not _REFERENCE_START.match(citation):
        return [citation]
    return [
        re.sub(";$", ".", reference) for reference in _REFERENCE_START.split(citation) if reference
    ]
