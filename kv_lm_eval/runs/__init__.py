"""The sweep loop, the result store and statistics. Only `sweep` needs a model or torch."""
