"""Options and sweep files, and their resolution into the configuration of a sweep."""
