"""The sweep: plans a run from a request, trains it in rounds, and writes its results."""
