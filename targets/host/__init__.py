"""The host code of a library, as far as it is the same for every backend."""
