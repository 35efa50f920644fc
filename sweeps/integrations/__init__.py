"""Other services that follow a sweep."""
