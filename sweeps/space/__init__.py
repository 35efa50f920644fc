"""Search spaces: parameters, their distributions, and the objective."""
