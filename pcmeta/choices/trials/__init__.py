"""Read recorded trials from a file or a DataFrame, and validate them against a task.

`recording.Recording.from_source` is the entry point. It runs these stages in order:

1. `delimited` and `table` read the cells, under the names and codes of a `table_schema`.
2. `episodes` and `undeclared_labels` group the rows into episodes and order them.
3. `parsing` and `discrete_columns` convert the cells to actions, rewards and observations.
4. `belief_filter` computes the Bayes belief before each trial, by `teacher_forcing`.
5. `mismatch` tests whether the outcomes are plausible on the task.
"""
