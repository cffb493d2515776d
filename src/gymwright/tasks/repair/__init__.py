"""Tasks in which an agent repairs a repository: from a commit, or from a row of a data set."""
