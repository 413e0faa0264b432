"""The layers of statically quantised models, from bytes to bytes."""
