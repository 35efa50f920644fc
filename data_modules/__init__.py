"""The lab's data sources, one module each."""
