"""The `hei` command. Its modules import the engine only inside a command, so that help is quick."""
