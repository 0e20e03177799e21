"""A W&B workspace with its sections in the order of a user's four questions. Only saving needs the server."""

from typing import TypeAlias

import wandb
import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as workspaces

from ..monitor.text import printable
from . import wandb_tracker as keys
from .charts import QUESTIONS, SECTIONS, Curve, key_pattern

Panel: TypeAlias = panels.LinePlot | panels.BarPlot | panels.MediaBrowser | panels.WeavePanelSummaryTable


def build_workspace(entity: str | None, project: str) -> workspaces.Workspace:
    """With no `entity`, saving takes the default one of the user who is logged in."""
    if not project.strip() or any(mark in project for mark in "/\\#?%:"):
        raise ValueError(
            f"{project!r} cannot name a W&B project. Give the name alone, with none of / \\ # ? % :, "
            "and the entity apart."
        )
    evidence: dict[str, list[Panel]] = {
        "Progress": [panels.LinePlot(title="Reward through rollbacks", x=keys.STEPS_RUN, y=["train/reward"])],
        "Hacking": [_table(keys.LEARNED)],
        "Path": [_table(keys.LEDGER)],
        "Signal": [_table(keys.ROUTES)],
        "Sampler": [
            panels.LinePlot(title="Trainer / sampler", x=keys.STEP, y=[keys.RATIO_HISTOGRAM]),
            panels.LinePlot(title="Gap of each token, log10", x=keys.STEP, y=[keys.GAP_HISTOGRAM]),
            _table(keys.WORST_TOKENS),
            panels.MediaBrowser(title="Token heat map", media_keys=[keys.HEAT_MAP], num_columns=1),
        ],
    }
    drawn = {each.name: [*map(_plot, each.curves), *evidence.get(each.name, [])] for each in SECTIONS}
    learning = drawn.pop("Progress")
    meant = drawn.pop("Hacking")
    held_out = "^(train/guard/shadow/score|eval/([^/]+_)?reward)$"  # TRL names each set of a dict.
    shipping: list[Panel] = [
        panels.BarPlot(title="Score at the best step", metrics=[keys.BEST_SCORE]),
        panels.BarPlot(title="Best step", metrics=[keys.BEST_STEP]),
        panels.LinePlot(title="Held-out scores", x=keys.STEP, metric_regex=held_out),
    ]
    first, second, third, fourth = (f"{number}. {question}" for number, question in enumerate(QUESTIONS, start=1))
    sections = [
        _section(first, [_table(keys.LINKS), *learning]),
        _section(second, [*meant, _table("completions")]),
        _section(third, [_table(keys.FINDINGS)], columns=1),
        *(_section(f"3. {s.name}: {s.question}", drawn[s.name], is_open=False) for s in SECTIONS if s.name in drawn),
        _section(fourth, shipping),
    ]
    return workspaces.Workspace(
        entity=entity or "",
        project=project,
        name="GRPO guard",
        sections=sections,
        settings=workspaces.WorkspaceSettings(x_axis=keys.STEP),
        runset_settings=workspaces.RunsetSettings(
            pinned_columns=[f"summary:{key}" for key in (keys.STATUS, keys.VERDICT, keys.BEST_CHECKPOINT)]
        ),
    )


def describe(workspace: workspaces.Workspace) -> str:
    """The sections and panels, with the keys that each reads."""
    place = "/".join(filter(None, [workspace.entity, workspace.project]))
    lines = [f'Workspace "{workspace.name}" for {printable(place)}']
    for section in workspace.sections:
        lines += ["", section.name]
        for panel in section.panels:
            title = "Table" if isinstance(panel, panels.WeavePanelSummaryTable) else panel.title
            lines.append(f"  {title}: {', '.join(_keys(panel))}")
    return "\n".join(lines)


def save_workspace(workspace: workspaces.Workspace) -> str:
    """Add the workspace to the project as a new saved view, and return its URL."""
    try:
        workspace.entity = workspace.entity or wandb.Api().default_entity or ""
        if not workspace.entity:
            raise ValueError("the account has no default entity")
        return workspace.save().url
    # W&B's client has no one class for a missing login, a refusal and a server out of reach.
    except Exception as error:
        raise ValueError(
            f"Could not save the workspace to the W&B project {workspace.project!r}: "
            f"{printable(str(error)).rstrip('.')}. Check `wandb login`, the entity, and that the project exists."
        ) from error


def _section(name: str, shown: list[Panel], columns: int = 3, is_open: bool = True) -> workspaces.Section:
    layout = workspaces.SectionLayoutSettings(columns=columns, rows=-(-len(shown) // columns))
    axis = workspaces.SectionPanelSettings(x_axis=keys.STEP)
    return workspaces.Section(name=name, panels=shown, is_open=is_open, layout_settings=layout, panel_settings=axis)


def _plot(curve: Curve) -> panels.LinePlot:
    lines = [f"eval/{key.removeprefix('eval_')}" if key.startswith("eval_") else f"train/{key}" for key in curve.lines]
    by_pattern = "*" in lines[0]
    return panels.LinePlot(
        title=curve.title,
        x=keys.STEP,
        y=[] if by_pattern else lines,
        metric_regex=f"^{key_pattern(lines[0])}$" if by_pattern else None,
        log_y=curve.scale == "log",
        range_y=(0, 1) if curve.scale == "share" else (None, None),
        plot_type="stacked-area" if curve.stacked else "line",
    )


def _table(key: str) -> panels.WeavePanelSummaryTable:
    return panels.WeavePanelSummaryTable(table_name=key)


def _keys(panel: Panel) -> list[str]:
    if isinstance(panel, panels.WeavePanelSummaryTable):
        return [panel.table_name]
    if isinstance(panel, panels.MediaBrowser):
        return panel.media_keys
    if isinstance(panel, panels.BarPlot):
        return panel.metrics
    return [panel.metric_regex] if panel.metric_regex else panel.y
