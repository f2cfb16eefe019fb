"""A chat model in this process, as a DSPy engine. Only `engine` and `plan` may be imported without torch."""
