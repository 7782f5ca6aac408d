"""`pcmeta evaluate`: evaluate a run's agents on other tasks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import tyro

from pcmeta.cli.parsing import RepeatedOption, TrustCode, flatten_values, parse_options
from pcmeta.cli.printing import open_progress_bar, print_dataframe, print_omissions
from pcmeta.config.specs import TaskSpec
from pcmeta.errors import check_input

if TYPE_CHECKING:
    import pandas as pd

    from pcmeta.storage.runs import Run


@dataclass(frozen=True)
class EvaluateOptions:
    """Evaluate a run's agents on test tasks, with the Bayes agents of the test and training tasks
    as baselines."""

    run: tyro.conf.Positional[Path]
    """An output directory of pcmeta sweep. It is only read."""
    task: Annotated[RepeatedOption, tyro.conf.arg(metavar="SPEC [SPEC ...]")]
    """The test tasks, such as bernoulli:alpha=4,horizon=80. Each must have the action and
    observation spaces of a training task."""
    trained_on: str | None = None
    """The training task whose agents are evaluated. By default, every task of the run with the
    same family and spaces, or else with the same spaces."""
    eval_steps: int | None = None
    """Environment steps per seed. By default, as many as in the run's final evaluation."""
    out: Path | None = None
    """A CSV file to write, with one row for each seed and one for each Bayes agent."""
    trust_code: TrustCode = False


def run_command(args: Sequence[str]) -> None:
    """Run `pcmeta evaluate` with the command-line arguments `args`."""
    options = parse_options(EvaluateOptions, args, "pcmeta evaluate")
    specs = [TaskSpec.from_string(spec).name for spec in flatten_values(options.task)]
    check_input(specs, "--task needs at least one spec (see pcmeta evaluate --help)")

    with open_progress_bar("loading the run") as update_progress:
        from pcmeta.evaluation.generalization import evaluate_run
        from pcmeta.storage.outputs import resolve_output_path
        from pcmeta.storage.runs import Run
        from pcmeta.utils.csv_files import write_csv

        run = Run(options.run, trust_code=options.trust_code)
        output_path = options.out and resolve_output_path(options.out, run=run, task_specs=specs)
        update_progress(0, "evaluating agents")
        results = evaluate_run(
            run,
            specs,
            trained_on=options.trained_on,
            eval_steps=options.eval_steps,
            on_progress=lambda fraction: update_progress(fraction, "evaluating agents"),
        )
    _print_results(run, results)
    if output_path:
        write_csv(results, output_path)
        print(f"The rows are in {options.out}")


def _print_results(run: Run, results: pd.DataFrame) -> None:
    from pcmeta.reports.behaviour import format_behaviour_table, list_behaviour_caveats
    from pcmeta.utils.intervals import MEDIANS_CAPTION

    for trained_on in results.trained_on.unique():
        rows = results[results.trained_on == trained_on]
        table = format_behaviour_table(rows.assign(env_steps=0)).drop(columns="steps")
        is_bayes_agent = ~table.agent.isin(run.config.agents)
        table.loc[is_bayes_agent, table.columns.intersection(["seeds", "worst score"])] = "–"
        print(f"Trained on {trained_on}:")
        print_dataframe(table)
        print_omissions([*list_behaviour_caveats(rows), *_list_omissions(run, trained_on, rows)])
    print(MEDIANS_CAPTION)


def _list_omissions(run: Run, trained_on: str, rows: pd.DataFrame) -> Iterator[str]:
    """Yield a note on each result that is missing from `rows`, the results of `trained_on`."""
    for task in rows.task[rows.reference == "none"].unique():
        yield f"score, regret and the Bayes agent of {task}, which has no Bayes reference."
    if not run.task(trained_on).has_reference:
        yield f"the old Bayes agent, because {trained_on} has no Bayes reference."
    for condition in run.unfinished_conditions:
        if condition.task == trained_on:
            saved_updates = rows.updates[rows.agent == condition.agent].min()
            yield (
                f"the rest of the unfinished training of {condition.agent}: "
                f"{saved_updates:,} of {condition.update_count:,} updates were evaluated."
            )
