"""The assignment of clients to models over time, for methods that keep several models."""

import math
from collections import Counter

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

from seasonfl.report.arms import Arms, has_forward_scores
from seasonfl.report.figures.style import FIGURE_WIDTH, label_columns, label_rows, wrap_text

_MAX_COLUMNS = 2
_MAX_ANNOTATED_SHAPE = (16, 16)
_COLORS = np.array(
    [
        *map(to_rgb, ["#56B4E9", "#E69F00", "#009E73", "#CC79A7", "#F0E442", "#0072B2", "#D55E00"]),
        *(colormaps[name](n)[:3] for n in range(20) for name in ("tab20b", "tab20c")),
    ]
)
_UNASSIGNED = -1
ASSIGNMENTS_CAPTION = (
    "The assignment of clients to models at the end of each phase or period (first seed; white is "
    "unassigned). If the true concepts are known, each model has the color of its closest one."
)


def select_multi_model_arms(arms: Arms) -> Arms:
    return {name: arm for name, arm in arms.items() if arm.first_run.models_in_use}


def plot_assignments(arms: Arms) -> Figure:
    """Plot one panel for each arm, preceded by a panel of its true concepts if they are known."""
    panels = []
    plotted_concepts: dict[str, list[int | None]] | None = None
    for arm in arms.values():
        run = arm.first_run
        assignments = arm.first_run.models_in_use or {}
        clients = list(assignments)
        phase_names = [span.phase for span in run.phase_spans]
        models = _to_grid(assignments, clients)
        concepts = _to_grid(run.concepts or {}, clients, models.shape[1])
        grid = match_models_to_concepts(models, concepts)
        if len(clients) > _MAX_ANNOTATED_SHAPE[0]:  # group clients with the same history
            order = np.lexsort((concepts if run.concepts else grid).T[::-1])
            clients = [clients[row] for row in order]
            concepts = concepts[order]
            grid = grid[order]
        if run.concepts and run.concepts != plotted_concepts:
            plotted_concepts = run.concepts
            panels.append(("True concepts", concepts, clients, phase_names))
        panels.append((arm.label, grid, clients, phase_names))

    column_count = 3 if len(panels) == 3 else min(len(panels), _MAX_COLUMNS)
    row_count = math.ceil(len(panels) / column_count)
    figure = Figure((FIGURE_WIDTH, 0.3 + row_count * min(3.0, 1.0 + 0.12 * len(panels[0][2]))))
    for index, (title, grid, clients, phase_names) in enumerate(panels):
        axes = figure.add_subplot(row_count, column_count, index + 1)
        _draw_grid(axes, grid)
        label_columns(
            axes,
            phase_names,
            range(min(len(phase_names), grid.shape[1])),
            max_characters=66 // column_count,
        )
        label_rows(axes, clients, 12)
        if index % column_count and clients == panels[index - 1][2]:
            axes.set_yticks([])
        else:
            axes.set_ylabel("Client")
        axes.set_title(wrap_text(title, 70 // column_count))
    figure.supxlabel("Period" if has_forward_scores(arms) else "Phase", size=9)
    return figure


def match_models_to_concepts(models: np.ndarray, concepts: np.ndarray) -> np.ndarray:
    """Relabel `models` by greedy one-to-one matching with `concepts`, largest overlap first."""
    is_assigned = (models != _UNASSIGNED) & (concepts != _UNASSIGNED)
    new_ids = {_UNASSIGNED: _UNASSIGNED}
    for (model, concept), _ in Counter(
        zip(models[is_assigned], concepts[is_assigned], strict=True)
    ).most_common():
        if model not in new_ids and concept not in new_ids.values():
            new_ids[model] = concept
    unmatched = [model for model, _ in Counter(models.flat).most_common() if model not in new_ids]
    new_ids |= {model: new_id for new_id, model in enumerate(unmatched, concepts.max() + 1)}
    return np.vectorize(new_ids.get)(models)


def _to_grid(
    by_client: dict[str, list[int | None]], clients: list[str], phase_count: int = 0
) -> np.ndarray:
    """Convert `by_client` to an array of shape (clients, phases)."""
    grid = np.full((len(clients), phase_count or max(map(len, by_client.values()))), _UNASSIGNED)
    for row, client in zip(grid, clients, strict=True):
        ids = by_client.get(client, [])[: len(row)]
        row[: len(ids)] = [_UNASSIGNED if model_id is None else model_id for model_id in ids]
    return grid


def _draw_grid(axes: Axes, grid: np.ndarray) -> None:
    """Draw `grid` as colored cells, annotated with model numbers if it is small enough."""
    colors = np.where((grid == _UNASSIGNED)[..., None], 1.0, _COLORS[grid % len(_COLORS)])
    axes.imshow(colors, aspect="auto", interpolation="none")
    if all(np.less_equal(grid.shape, _MAX_ANNOTATED_SHAPE)):
        for row, column in np.argwhere(grid != _UNASSIGNED):
            text_color = "black" if colors[row, column].mean() > 0.42 else "white"
            label = str(grid[row, column] + 1)
            axes.text(
                column, row, label, ha="center", va="center_baseline", size=6.5, color=text_color
            )
