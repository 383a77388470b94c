"""The paper's case definitions, and the comparison of published with measured accuracies."""

import json
from pathlib import Path
from typing import Any

from seasonfl.report.arms import Arms
from seasonfl.report.figures.curves import get_score_curves
from seasonfl.report.pdf.builder import PdfBuilder
from seasonfl.report.tables import Cell, NumericCell, Table
from seasonfl.results.arm_config import ArmConfig
from seasonfl.results.experiment_result import ArmResult, ExperimentResult
from seasonfl.settings.layers import unflatten
from seasonfl.settings.schema import Settings

CENTRALIZED = "case1_centralized_baseline"
NO_DRIFT = "case6_fedavg_iid"
FEDAVG = "case2_fedavg"
REPLAY = "case3_fedavg_replay"
ABLATION = "case5_replay_ablation"
CASES: dict[str, dict[str, Any]] = {
    CENTRALIZED: {
        "control": "centralized",
        "rounds": 10,
        "drift.first_phase_only": True,
        "training": {"optimizer": "adam", "lr": 0.001, "batch_size": 64},
    },
    NO_DRIFT: {"drift.first_phase_only": True},
    FEDAVG: {},
    REPLAY: {"method.name": "replay", "buffer.per_class": 50},
    ABLATION: {"method.name": "replay"},
}
"""The settings of each case, as the paper defines them."""
_PUBLISHED = json.loads(Path(__file__).with_name("published.json").read_text(encoding="utf-8"))


def has_paper_settings(case: str, arm: ArmResult) -> bool:
    """Return True if `arm` has the settings that the paper specifies for `case`."""
    buffer_size = arm.config.buffer.per_class if case == ABLATION else 0
    settings = Settings.model_validate(unflatten({"buffer.per_class": buffer_size} | CASES[case]))
    paper_config = ArmConfig.model_validate(settings.model_dump(mode="json"))
    expected = paper_config.to_flat_settings() | {"server.lr": 1.0}
    return get_phase_names(arm.config) == get_phase_names(paper_config) and all(
        value == expected.get(key) for key, value in arm.config.to_flat_settings().items()
    )


def get_phase_names(config: ArmConfig) -> list[str]:
    return [phase.name for phase in config.phases]


def write_comparison(builder: PdfBuilder, cases: dict[str, ExperimentResult]) -> None:
    rows: list[list[Cell]] = []
    matching_arms: Arms = {}
    for case, result in cases.items():
        for arm in result.arms.values():
            buffer_size = str(arm.config.buffer.per_class)
            published = (
                _PUBLISHED["ablation"].get(buffer_size)
                if case == ABLATION
                else _PUBLISHED["cases"][case]
            )
            if published and has_paper_settings(case, arm):
                matching_arms[case] = arm
                final = NumericCell(arm.summary.final)
                rows.append(
                    [arm.label, final, str(published["printed"]), f"{published['logged']:.1f}"]
                )
    if not rows:
        builder.add_text(
            "These settings differ from the paper's, so its results are not comparable."
        )
        return
    caption = "Final test accuracy in percent: measured here, published, and in the authors' logs."
    builder.add_table(
        Table("published", caption, ["Method", "Measured", "Published", "Authors' logs"], rows),
        "paper_",
    )
    notes = []
    if FEDAVG in matching_arms and len(matching_arms[FEDAVG].first_run.phase) >= 20:
        summer_accuracy = get_score_curves(matching_arms[FEDAVG])[:, 19].mean()
        notes.append(
            f"The {_PUBLISHED['cases'][FEDAVG]['printed']}% published for FedAvg matches round 20, "
            f"the end of Summer (logged {_PUBLISHED['fedavg_logged_at_round_20']:.1f}%, measured "
            f"{summer_accuracy:.1f}%). Fall has four classes instead of three, "
            "which raises the final accuracy."
        )
    if NO_DRIFT in matching_arms:
        published = _PUBLISHED["cases"][NO_DRIFT]
        notes.append(
            f"Without drift, the published {published['printed']}% is below the final accuracy in "
            f"the authors' logs ({published['logged']:.1f}%)."
        )
    if ABLATION in matching_arms:
        notes.append(
            "The published ablation differs from the logged one, which has one run per size."
        )
    notes.append(
        "Here, Init is class-balanced and the buffer is filled after training, as the paper "
        "describes. The authors' runs drew Init at random and filled the buffer first."
    )
    builder.add_bullets(notes)
