"""One frozen, typed object for each command. The command line, the API and files all build these, without torch."""
