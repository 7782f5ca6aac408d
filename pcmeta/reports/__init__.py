"""The tables, figures and HTML report of a run: gather the data, and pass it to `plotting`."""
