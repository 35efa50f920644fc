"""Read-only presentations of a sweep's journal: the summary, the terminal output, the report and Optuna's study."""
