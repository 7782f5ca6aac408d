"""The table of each agent's performance that the command line and the HTML report show."""

import numpy as np
import pandas as pd

from pcmeta.utils.intervals import estimate_statistic

_SCORE_FORMAT = "z.4f"
_RETURN_FORMAT = "z.4g"  # significant digits, because the scale of rewards depends on the task
_RAW_METRIC_COLUMNS = {
    "discounted return": "return",
    "total return": "total_return",
    "episode length": "episode_length",
}


def format_behaviour_table(summary: pd.DataFrame) -> pd.DataFrame:
    """Format each condition's medians over seeds, with 95% confidence intervals.

    Args:
        summary: The last evaluation of each seed, as from `Run.summary()` or `Grid.summary()`.

    Returns:
        A table of strings, with a row per task, agent and grid setting. Columns that apply to no
        row of `summary` are omitted.
    """
    has_reference = (summary.reference != "none").any()
    has_bounds = (summary.reference == "bounded").any()
    ends_early = (summary.episode_length < summary.horizon).any()
    needs_raw_metrics = ends_early or (summary.reference == "none").any()
    has_stuck_seeds = "stuck" in summary and summary.stuck.any()

    rows = []
    condition_columns = _get_condition_columns(summary)
    for condition, seeds in summary.groupby(condition_columns, sort=False):
        row = {
            **dict(zip(condition_columns, condition, strict=True)),
            "horizon": str(seeds.horizon.iloc[0]),
            "discount": f"{seeds.gamma.iloc[0]:g}",
            "seeds": str(seeds["return"].count()),
            "steps": f"{seeds.env_steps.median():,.0f}",
        }
        if has_reference:
            row["score"] = _format_median(seeds.score, _SCORE_FORMAT)
            row["worst score"] = _format_number(seeds.score.min(), _SCORE_FORMAT)
            row["regret"] = _format_median(seeds.regret, _RETURN_FORMAT)
        if has_bounds:
            row["score, at least"] = _format_number(seeds.score_lower.median(), _SCORE_FORMAT)
            row["regret, at most"] = _format_number(seeds.regret_upper.median(), _RETURN_FORMAT)
        if needs_raw_metrics:
            for title, column in _RAW_METRIC_COLUMNS.items():
                row[title] = _format_median(seeds[column], _RETURN_FORMAT)
        if has_stuck_seeds:
            row["no better than blind"] = _format_stuck_seeds(seeds)
        rows.append(row)
    table = pd.DataFrame(rows)
    return table.sort_values(["task", "agent"], kind="stable") if "setting" in table else table


def format_episode_table(episode_returns: pd.DataFrame) -> pd.DataFrame:
    """Format the medians over seeds of `episode_returns`, with a column for each episode."""
    rows = []
    for (task, agent), agent_rows in episode_returns.groupby(["task", "agent"], sort=False):
        cells = {
            f"episode {episode}": _format_median(seeds.total_return, _RETURN_FORMAT)
            for episode, seeds in agent_rows.groupby("episode")
        }
        rows.append({"task": task, "agent": agent} | cells)
    return pd.DataFrame(rows)


def list_behaviour_caveats(summary: pd.DataFrame) -> list[str]:
    """Describe what the table of `summary` omits, in phrases that can follow "Left out:"."""
    diverged = summary[summary.status == "diverged"]
    diverged_seeds = diverged.groupby(_get_condition_columns(summary), sort=False).seed
    divergence_notes = [
        f"seeds {seeds.tolist()} of {agent} on {' with '.join([task, *setting])}, which diverged."
        for (task, agent, *setting), seeds in diverged_seeds
    ]
    reference_notes = [
        f"the Bayes-optimal return of {task}: it is measured against a policy that is not optimal."
        for task in summary.task[summary.reference == "not optimal"].unique()
    ]
    return divergence_notes + reference_notes


def _get_condition_columns(summary: pd.DataFrame) -> list[str]:
    return [name for name in ("task", "agent", "setting") if name in summary]


def _format_median(values: pd.Series, format_spec: str) -> str:
    return estimate_statistic(values, np.median).format_with_interval(format_spec)


def _format_number(value: float, format_spec: str) -> str:
    return "–" if pd.isna(value) else format(value, format_spec)


def _format_stuck_seeds(seeds: pd.DataFrame) -> str:
    """List the seeds that are no better than the best open-loop policy, and give its score."""
    stuck_seeds = seeds.seed[seeds.stuck].dropna()  # a Bayes agent's row has no seed
    if stuck_seeds.empty:
        return "–"
    numbers = ", ".join(str(int(seed)) for seed in stuck_seeds)
    noun = "seed" if len(stuck_seeds) == 1 else "seeds"
    return f"{noun} {numbers} (blind scores {seeds.blind_score.max():{_SCORE_FORMAT}})"
