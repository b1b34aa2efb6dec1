"""The `counterpoint` command and its subcommands."""
